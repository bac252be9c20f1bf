"""Running a batch: plan, skip the outputs that are up to date, and process the rest."""

import heapq
import os
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tsdehaze.core.errors import OptionError, ReadError
from tsdehaze.core.redaction import get_redacting_logger
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.jobs.batch.archive_records import ArchiveRecords, list_locations
from tsdehaze.jobs.batch.area_checks import check_mask_intersects, check_seamlines_intersect
from tsdehaze.jobs.batch.catalog import FailedInput, InputFile, create_catalog
from tsdehaze.jobs.batch.cluster_processor import ClusterTreeProcessor
from tsdehaze.jobs.batch.digests import DigestCache, fingerprint_job, fingerprint_sheets
from tsdehaze.jobs.batch.discovery import Entry, Inputs
from tsdehaze.jobs.batch.exposure import resolve_batch_exposure
from tsdehaze.jobs.batch.partitions import Partition
from tsdehaze.jobs.batch.planning import (
    BatchPlan,
    check_output_options,
    estimate_outputs,
    list_shard_context,
    plan_batch,
)
from tsdehaze.jobs.batch.processor import PartitionProcessor, is_resumable
from tsdehaze.jobs.batch.rebuild import (
    plan_store_batch,
)
from tsdehaze.jobs.batch.store_processor import prepare_store
from tsdehaze.jobs.batch.targets.base import BatchTarget
from tsdehaze.jobs.batch.targets.bucket import BucketTarget
from tsdehaze.jobs.batch.targets.selection import create_target
from tsdehaze.jobs.batch.targets.store import StoreTarget
from tsdehaze.jobs.batch.targets.tree import TreeTarget
from tsdehaze.jobs.batch.tile_directories import dehaze_tile_directory
from tsdehaze.jobs.batch.tree_processor import TreeProcessor
from tsdehaze.pipeline.context import Job
from tsdehaze.pipeline.inputs import check_auxiliary_inputs
from tsdehaze.pipeline.preflight import (
    check_free_space,
    check_job_paths,
    get_file_id,
    is_tile_store,
)
from tsdehaze.pipeline.provenance import compute_job_fingerprint
from tsdehaze.pipeline.report import Result
from tsdehaze.raster.tiles.tile_set import TileSet
from tsdehaze.settings.job import Settings

log = get_redacting_logger(__name__)

_SAMPLED_TILE_COUNT = 32


class _ResumableFailure(ReadError):
    """Makes `open_work_directory` keep the unfinished work of inputs that could not be read."""


@dataclass(frozen=True)
class Batch:
    """`url` is set if the sheets go directly to a bucket. `out` then holds only a replica of the state."""

    source: str
    inputs: Inputs
    out: Path
    job: Job
    record_job: Callable[[Job], None]  # receives the job once its automatic exposure is resolved
    url: str | None = None
    is_staged: bool = False  # whether `out` stands for a prefix in a bucket
    publish_state: Callable[[], None] = lambda: None  # called after planning, before any output is written
    restore_result: Callable[[Result], Result] = lambda result: result  # replaces staged paths by URLs

    def process_inputs(self) -> list[Result]:
        """Return the results, sorted by input."""
        job, settings, inputs = self.job, self.job.settings, self.inputs
        target = self._create_target()
        tile_sets = inputs.tile_sets if target.mirrors_tiles else {}
        if tile_sets and settings.shard:
            raise OptionError(
                "--shard divides files, and a tile directory is one mosaic; use --workers or --scheduler."
            )
        if (
            isinstance(target, TreeTarget)
            and inputs.root in tile_sets
            and tile_sets[inputs.root].layout == "cdb"
        ):
            target = replace(target, is_cdb=True)
        catalog = _run_preflight(
            self.source, target.name_outputs(inputs.entries), tile_sets, target, settings
        )
        sheets = [sheet for sheet in catalog if isinstance(sheet, InputFile)]
        dehazer = resolve_batch_exposure(job, sheets, list(tile_sets.values()), target.state_directory)
        self.record_job(job := replace(job, dehazer=dehazer))
        # A dry run of a new batch has nothing to compare the content with.
        needs_content = not settings.dry_run or target.out.exists()
        digests = DigestCache(target.state_directory, job, reads_content=needs_content)
        needed_paths = list_shard_context(sheets, dehazer, target) if settings.shard else None
        catalog = fingerprint_sheets(catalog, digests, needed_paths)
        records = self._match_records(catalog, needed_paths, tile_sets, target, digests)
        target = replace(target, archive=records.archive)
        plan = (
            plan_store_batch(catalog, dehazer, target, fingerprint_job(dehazer, digests))
            if isinstance(target, StoreTarget)
            else plan_batch(catalog, dehazer, target, fingerprint_job(dehazer, digests))
        )
        results = list(map(self._log_result, plan.results))
        if settings.dry_run:
            results += estimate_outputs(plan.partitions, dehazer, target)
        elif sheets or tile_sets:
            if not self.url:
                _check_disk_space(plan.partitions, dehazer, target)
            pending = {task.sheet.stem for partition in plan.partitions for task in partition.tasks}
            records.save_records(taken_stems=pending if isinstance(target, TreeTarget) else set())
            digests.save_digests()
            self.publish_state()
            results += map(self._log_result, _execute_plan(plan, target, job) if catalog else ())
        for path, tile_set in sorted(tile_sets.items()):
            directory = target.out / Path(path).relative_to(inputs.root)
            results.append(
                self._log_result(dehaze_tile_directory(path, tile_set, directory, target, job, digests))
            )
        if tile_sets and not settings.dry_run:
            digests.save_digests()
        results.sort(key=lambda result: self.restore_result(result).input)
        if settings.preview and not settings.dry_run:
            from tsdehaze.preview.gallery import write_gallery

            write_gallery(settings.preview, self.source, results, settings, job.runner)
        return list(map(self.restore_result, results))

    def _create_target(self) -> TreeTarget | StoreTarget:
        target = create_target(self.out, self.job.settings, self.inputs)
        if any(is_tile_store(target.out, tile_set.root) for tile_set in self.inputs.tile_sets.values()):
            raise OptionError(f"{target.out} holds the input tile directory; choose another --out.")
        return BucketTarget(**vars(target), url=self.url) if self.url else target

    def _match_records(
        self,
        catalog: Sequence[InputFile | FailedInput],
        needed_paths: Container[str] | None,
        tile_sets: dict[str, TileSet],
        target: BatchTarget,
        digests: DigestCache,
    ) -> ArchiveRecords:
        """A tile directory is represented by a sample of its tiles that most edits leave the same."""
        sheets = [sheet for sheet in catalog if isinstance(sheet, InputFile)]
        fingerprints = {
            sheet.stem: sheet.fingerprint if needed_paths is None or sheet.path in needed_paths else None
            for sheet in sheets
        }
        for tile_set in tile_sets.values():
            paths = {tile.path[len(self.inputs.root) :]: tile.path for tile in tile_set.tiles}
            names = heapq.nsmallest(_SAMPLED_TILE_COUNT, paths, key=compute_fingerprint)
            fingerprints |= zip(names, digests.digest_files([paths[name] for name in names]), strict=True)
        return ArchiveRecords(
            target.state_directory,
            self.job.settings.shard_name,
            list_locations(
                self.inputs, None if self.is_staged else self.out, isinstance(target, StoreTarget)
            ),
            fingerprints,
            [(sheet.stem.replace(os.sep, "/"), sheet.global_rect) for sheet in sheets]
            or sorted(fingerprints),
        )

    def _log_result(self, result: Result) -> Result:
        restored = self.restore_result(result)
        for warning in restored.warnings:
            log.warning("%s", warning)
        if restored.error:
            log.error("%s", restored.error)
        else:
            log.debug("%s: %s", restored.input, restored.status)
        return result


def _run_preflight(
    source: str, entries: list[Entry], excluded_paths: Container[str], target: BatchTarget, settings: Settings
) -> list[InputFile | FailedInput]:
    """Run the checks whose failure stops the entire batch, and catalogue the `entries` that are not excluded."""
    target.check_output(entries)
    check_job_paths(settings, [source, *(entry.path for entry in entries)], output_directory=target.out)
    catalog = create_catalog(settings, [entry for entry in entries if entry.path not in excluded_paths])
    sheets = [sheet for sheet in catalog if isinstance(sheet, InputFile)]
    check_output_options(target, sheets)
    if sheet := next((sheet for sheet in sheets if sheet.grid_signature.grid_key), None):
        for warning in check_auxiliary_inputs(settings, sheet.grid_signature.profile, is_entire_job=False):
            log.warning("%s", warning)
    if settings.protect and not excluded_paths:
        check_mask_intersects(settings.protect, sheets)
    if settings.seamlines and not excluded_paths:
        check_seamlines_intersect(settings.seamlines, sheets)
    return catalog


def _check_disk_space(partitions: Sequence[Partition], dehazer: Dehazer, target: BatchTarget) -> None:
    """Count only outputs that replace no file. Small inputs indicate sparse imagery, and lower the estimate."""
    additions = [
        result
        for result in estimate_outputs(partitions, dehazer, target)
        if result.output == str(target.out) or not Path(result.output).exists()
    ]
    expected_bytes = sum(result.details["expected_bytes"] for result in additions)
    input_bytes = sum(Path(result.input).stat().st_size for result in additions if get_file_id(result.input))
    check_free_space(target.out, min(expected_bytes, input_bytes) // 2, min(expected_bytes, 20 * input_bytes))


def _execute_plan(plan: BatchPlan, target: TreeTarget | StoreTarget, job: Job) -> Iterator[Result]:
    dehazer = job.dehazer.select_device(sum(partition.area for partition in plan.partitions), job.runner)
    with (
        suppress(_ResumableFailure),
        job.open_work_directory(
            target.work_anchor, job.settings.shard_name, compute_job_fingerprint(dehazer)
        ) as work,
    ):
        processor: PartitionProcessor
        if isinstance(target, StoreTarget):
            processor = prepare_store(dehazer, target, work, plan.needs_rebuild)
        elif isinstance(target, BucketTarget) and job.settings.scheduler:
            processor = ClusterTreeProcessor(dehazer, target, work)
        else:
            processor = TreeProcessor(dehazer, target, work)
        keeps_work = False
        for results in processor.process_partitions(plan.partitions, job.runner):
            keeps_work |= is_resumable(results)
            yield from results
        if keeps_work:
            raise _ResumableFailure
