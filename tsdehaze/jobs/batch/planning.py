"""Planning what a batch writes, skips or refuses."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.object_storage import convert_to_gdal_path, is_object_url
from tsdehaze.core.union_find import UnionFind
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.jobs.batch.catalog import FailedInput, InputFile
from tsdehaze.jobs.batch.coverage import is_hidden
from tsdehaze.jobs.batch.failures import Failure
from tsdehaze.jobs.batch.partitions import InputMosaic, OutputTask, Partition
from tsdehaze.jobs.batch.targets.base import BatchTarget
from tsdehaze.jobs.batch.targets.state import OutputState
from tsdehaze.jobs.batch.targets.store import StoreTarget
from tsdehaze.jobs.batch.value_ranges import load_value_ranges
from tsdehaze.outputs.writer import SizeEstimate
from tsdehaze.pipeline.inputs import list_auxiliary_files, open_input
from tsdehaze.pipeline.plan import estimate_seconds
from tsdehaze.pipeline.preflight import get_file_id
from tsdehaze.pipeline.report import Result
from tsdehaze.raster.io.sidecars import SidecarIndex
from tsdehaze.raster.products.cloud_mask import mask_opaque_cloud
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.raster.value_range import ValueRange
from tsdehaze.settings.job import Settings


class BatchPlan(NamedTuple):
    results: list[Result]  # of the inputs that are skipped or have already failed
    partitions: list[Partition]
    needs_rebuild: bool = False


def check_output_options(target: BatchTarget, sheets: Sequence[InputFile]) -> None:
    """Raise one OptionError if the options fit no sheet, instead of failing every input."""
    errors = []
    for sheet in {
        (sheet.grid_signature.radiometry_key, sheet.grid_signature.grid_key is None): sheet
        for sheet in sheets
    }.values():
        try:
            target.plan_sample_output(sheet.grid_signature.profile)
        except OptionError as error:
            errors.append(error)
        except OutputError:
            raise
        except Exception:  # reported when the input is processed
            continue
        else:
            return
    if errors:
        raise errors[0]


def plan_batch(
    catalog: Sequence[InputFile | FailedInput], dehazer: Dehazer, target: BatchTarget, job_fingerprint: str
) -> BatchPlan:
    settings, sheets = dehazer.settings, [sheet for sheet in catalog if isinstance(sheet, InputFile)]
    value_ranges = load_value_ranges(sheets, dehazer, target.state_directory)
    auxiliary_files = SidecarIndex().add_sidecars(list_auxiliary_files(settings))
    layers, overlaps = target.group_layers(sheets, settings)
    mosaics = [
        InputMosaic(layer, value_ranges[layer[0].grid_signature.radiometry_key], dehazer, job_fingerprint)
        for layer in layers
    ]
    index, count = settings.shard or (1, 1)
    unreadable = [sheet for sheet in catalog if isinstance(sheet, FailedInput)][index - 1 :: count]
    plan = BatchPlan([target.create_failure_result(sheet, sheet.failure) for sheet in unreadable], [])
    shard_paths = _select_shard(
        [sheet for mosaic in mosaics for sheet in mosaic.sheets], overlaps, index, count
    )
    input_paths = chain(
        auxiliary_files,
        (sheet.path for sheet in catalog),
        (path for sheet in sheets for path, _ in sheet.signatures),
    )
    input_ids = set(map(_identify_file, input_paths)) - {None} if target.out.exists() else set()
    tasks_by_mosaic = [
        [mosaic.create_task(sheet) for sheet in mosaic.sheets if sheet.path in shard_paths]
        for mosaic in mosaics
    ]
    all_tasks = list(chain.from_iterable(tasks_by_mosaic))
    skip_results = {
        task.sheet.path: _find_skip_result(task, state, target, input_ids)
        for task, state in zip(all_tasks, target.read_states([task.sheet for task in all_tasks]), strict=True)
    }
    may_hide = isinstance(target, StoreTarget) and settings.composite == "last"  # within one layer
    dirty_paths: set[str] = set()  # sheets above a pending one, which must be merged again even if unchanged
    for mosaic, tasks in zip(mosaics, tasks_by_mosaic, strict=True):
        pending_tasks = []
        for task in tasks:
            result, upper_sheets = skip_results[task.sheet.path], overlaps.get(task.sheet.path, ())
            covering = [*mosaic.list_covering_sheets(task.sheet), *upper_sheets] if may_hide else upper_sheets
            if covering and not (result and all(skip_results.get(upper.path, True) for upper in covering)):
                result = _fail_if_hidden(task.sheet, covering, target, settings) or result
            if result and not (result.status == "skipped" and task.sheet.path in dirty_paths):
                plan.results.append(result)
            else:
                pending_tasks.append(task)
                dirty_paths.update(upper.path for upper in upper_sheets)
        plan.partitions.extend(mosaic.iter_partitions(pending_tasks))
    return plan


def list_shard_context(sheets: Sequence[InputFile], dehazer: Dehazer, target: BatchTarget) -> set[str]:
    """Return the paths of the sheets that this shard writes or reads."""
    layers, overlaps = target.group_layers(list(sheets), dehazer.settings)
    mosaics = [InputMosaic(layer, ValueRange(0, 1), dehazer, "") for layer in layers]
    ordered_sheets = [sheet for mosaic in mosaics for sheet in mosaic.sheets]
    paths = _select_shard(ordered_sheets, overlaps, *(dehazer.settings.shard or (1, 1)))
    return {
        sheet.path
        for mosaic in mosaics
        for partition in mosaic.iter_partitions(
            [OutputTask(sheet, "") for sheet in mosaic.sheets if sheet.path in paths]
        )
        for sheet in partition.sheets
    }


def _select_shard(
    sheets: Sequence[InputFile], overlaps: Mapping[str, Sequence[InputFile]], index: int, count: int
) -> set[str]:
    """Return the paths of shard `index` of `count`: consecutive sheets with about 1/`count` of the pixels.

    Neighbours stay together because each reads the others. Sheets that `overlaps` connects go to one shard,
    because shards finish in no particular order.
    """
    indices = {sheet.path: sheet_index for sheet_index, sheet in enumerate(sheets)}
    components = UnionFind(len(sheets))
    for path, upper_sheets in overlaps.items():
        for upper in upper_sheets:
            components.join(indices[path], indices[upper.path])
    members = components.list_groups()
    areas = [sum(sheets[member].global_rect.area for member in component) for component in members]
    ends = list(accumulate(areas))
    return {
        sheets[member].path
        for component, area, end in zip(members, areas, ends, strict=True)
        if (2 * end - area) * count // (2 * ends[-1]) == index - 1
        for member in component
    }


def _fail_if_hidden(
    sheet: InputFile, upper_sheets: Sequence[InputFile], target: BatchTarget, settings: Settings
) -> Result | None:
    try:
        if not is_hidden(
            open_input(sheet.path, settings),
            [
                mask_opaque_cloud(open_input(upper.path, settings))
                for upper in upper_sheets
                if upper.grid_signature.grid_key
            ],
        ):
            return None
    except Exception:  # reported when the input is processed
        return None
    others = f" and {len(upper_sheets) - 1} more" if len(upper_sheets) > 1 else ""
    message = (
        f"{sheet.path} would be completely hidden in {target.out} by {upper_sheets[-1].path}{others}; omit it from the "
        "batch or, if the files are bands of one scene, stack them with gdalbuildvrt -separate."
    )
    return target.create_failure_result(sheet, Failure(message))


def _identify_file(path: str) -> object:
    return convert_to_gdal_path(path) if is_object_url(path) else get_file_id(path)


def _find_skip_result(
    task: OutputTask, state: OutputState | None, target: BatchTarget, input_ids: set[Any]
) -> Result | None:
    """Return the result of a sheet that is up to date or must not be written, or None."""
    sheet, output = task.sheet, target.get_output_path(task.sheet.stem)
    if state is None:
        return None
    if _identify_file(output) in input_ids:
        return target.create_failure_result(
            sheet, Failure(f"{output} is an input of this batch; choose another --out.")
        )
    if target.options.overwrite:
        return None
    if state.fingerprint == task.fingerprint:
        return Result(sheet.path, output, "skipped", haze=state.haze)
    try:
        target.check_replaceable(sheet, state)
    except OutputError as error:
        return target.create_failure_result(sheet, Failure(str(error)))
    return None


def estimate_outputs(
    partitions: Sequence[Partition], dehazer: Dehazer, target: BatchTarget
) -> Iterator[Result]:
    """Yield a "planned" result per task, scaled by area from the first sheet with the same `radiometry_key`."""
    estimates: dict[str, tuple[RasterProfile, SizeEstimate]] = {}
    for partition in partitions:
        first, scales = (
            partition.tasks[0].sheet,
            dehazer.choose_scales(partition.extent, partition.resolution),
        )
        if first.grid_signature.radiometry_key not in estimates:
            try:
                size_estimate = target.plan_sample_output(first.grid_signature.profile).estimate_size()
            except OutputError:
                raise
            except Exception:  # reported when the input is processed
                size_estimate = SizeEstimate(0, 0, 0, 0)
            estimates[first.grid_signature.radiometry_key] = first.grid_signature.profile, size_estimate
        profile, size_estimate = estimates[first.grid_signature.radiometry_key]
        seconds = estimate_seconds(
            dehazer, profile.bounds.area, profile.pixel_bytes, scales, size_estimate.core_seconds
        )
        for sheet, _ in partition.tasks:
            area_ratio = sheet.global_rect.area / profile.bounds.area
            details = {
                "expected_bytes": int(size_estimate.size * area_ratio),
                "expected_seconds": seconds * area_ratio,
            }
            yield Result(sheet.path, target.get_output_path(sheet.stem), "planned", details=details)
