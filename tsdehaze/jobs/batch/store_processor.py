"""Merging all inputs into one store, which takes one writer at a time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tsdehaze.core.errors import OptionError, OutputError, add_input_name
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory, compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.jobs.batch.adjacency import Overlaps, find_overlapping
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.jobs.batch.clipping import ClippedRaster
from tsdehaze.jobs.batch.coverage import compute_coverage
from tsdehaze.jobs.batch.estimation import SheetEstimate, composite_sheets
from tsdehaze.jobs.batch.partitions import Partition, compute_composite_radius
from tsdehaze.jobs.batch.processor import PartitionProcessor, WriteTask
from tsdehaze.jobs.batch.rebuild import clear_for_rebuild
from tsdehaze.jobs.batch.signatures import check_signatures
from tsdehaze.jobs.batch.targets.store import StoreTarget
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.outputs.registry import plan_output, read_store_identity, read_store_manifest
from tsdehaze.outputs.storage.manifest import OWNER_TAG
from tsdehaze.pipeline.correction import add_product_cloud_masks
from tsdehaze.pipeline.layers import create_layers
from tsdehaze.pipeline.report import Result
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.mosaic import build_mosaic
from tsdehaze.raster.profile import Raster, RasterProfile


@dataclass(frozen=True)
class StoreProcessor(PartitionProcessor[StoreTarget]):
    claims_store: bool  # whether to tag this batch as the store's owner, which permits later rebuilds

    def process_partitions(self, partitions: Sequence[Partition], runner: Runner) -> Iterator[list[Result]]:
        # Mark every task as pending, so that a resumed run does not skip it.
        for sheet, _ in (task for partition in partitions for task in partition.tasks):
            self.target.write_state(sheet, None)
        return super().process_partitions(partitions, runner)

    def _list_requested_rects(
        self, estimator: MosaicEstimator, sheets: Sequence[InputFile], overlaps: Overlaps
    ) -> list[Rect]:
        radius = compute_composite_radius(estimator)
        return [sheet.global_rect.pad(radius if sheet.path in overlaps else 0) for sheet in sheets]

    def _write_sheets(
        self,
        estimator: MosaicEstimator,
        write_tasks: Sequence[WriteTask],
        estimates: Sequence[SheetEstimate],
        runner: Runner,
        *,
        is_retry: bool = False,
    ) -> list[Result]:
        """Merge adjacent sheets as one mosaic, so that shared tiles are encoded only once.

        If that fails, each half is retried to isolate the bad input. Those sheets stay pending, because only a
        merge of the entire mosaic removes it from the `unfinished` list of the store's manifest.
        """
        try:
            return self._merge_mosaic(estimator, write_tasks, estimates, runner, is_pending=is_retry)
        except Exception as error:
            if len(write_tasks) == 1 or isinstance(error, OutputError | OptionError):
                return self._create_failure_results([item.task.sheet for item in write_tasks], error)
        middle = len(write_tasks) // 2
        halves = write_tasks[:middle], write_tasks[middle:]
        return [
            result
            for half in halves
            for result in self._write_sheets(estimator, half, estimates, runner, is_retry=True)
        ]

    def _merge_mosaic(
        self,
        estimator: MosaicEstimator,
        write_tasks: Sequence[WriteTask],
        estimates: Sequence[SheetEstimate],
        runner: Runner,
        *,
        is_pending: bool,
    ) -> list[Result]:
        start_time, sheets = time.monotonic(), [item.task.sheet for item in write_tasks]
        fingerprint = compute_fingerprint([item.task.fingerprint for item in write_tasks])
        work, options = self.work.create_subdirectory(fingerprint, fingerprint), self.dehazer.settings.output
        members = _select_members(estimator, sheets, estimates)
        check_inputs = partial(
            check_signatures, tuple(item for member in members for item in member.sheet.signatures)
        )
        with add_input_name(sheets[0].path):
            sources = {member.sheet.path: self._open_input(member.sheet.path) for member in members}
            coverages = runner.map("coverage", compute_coverage, [sources[sheet.path] for sheet in sheets])
            check_inputs()
            mosaic, details = self._create_mosaic(
                estimator, write_tasks, members, list(sources.values()), runner
            )
            if not self.target.store_identity:  # another job may have created it since planning
                self.target.check_merge_allowed()
            # A CDB always merges; there, `merge` permits replacing foreign imagery.
            options = replace(options, merge=options.merge or not options.always_merges)
            output = plan_output(self.target.out, mosaic.profile, options)
            for sheet, coverage in zip(sheets, coverages, strict=True):
                self.target.write_state(sheet, None, coverage=coverage)
            output.write(mosaic, work, replace(runner, before_commit=check_inputs))
        work.delete_all()
        target = replace(self.target, store_identity=read_store_identity(self.target.out))
        for item, coverage in zip(write_tasks, coverages, strict=True):
            target.write_state(
                item.task.sheet, None if is_pending else item.task.fingerprint, item.estimate.haze, coverage
            )
        seconds_per_sheet = (time.monotonic() - start_time) / len(sheets)
        return [
            self._create_result(item, sources[item.task.sheet.path], seconds_per_sheet, details)
            for item in write_tasks
        ]

    def _create_mosaic(
        self,
        estimator: MosaicEstimator,
        write_tasks: Sequence[WriteTask],
        members: Sequence[SheetEstimate],
        sources: Sequence[FileSource],
        runner: Runner,
    ) -> tuple[Raster, dict[str, float]]:
        """Return the composite of `members` over the footprints of `write_tasks`, and its details for the report.

        It is the same whichever overlapping sheet is written, so their order of merging does not matter.
        """
        settings, details = self.dehazer.settings, {}

        def create_profile(profile: RasterProfile) -> RasterProfile:
            profile = self._create_profile(estimator, write_tasks[0], profile)
            owner_tags = {OWNER_TAG: self.target.source} if self.claims_store else {}
            return replace(profile, tags={**profile.tags, "": {**profile.tags[""], **owner_tags}})

        raster: Raster
        is_blended = (
            self.dehazer.has_field
            and settings.strength
            and find_overlapping([member.sheet for member in members])
        )
        if is_blended or settings.composite != "last":
            mosaic = build_mosaic(sources[0].name, sources)
            estimator, layers = (
                replace(estimator, profile=create_profile(mosaic.profile)),
                add_product_cloud_masks(create_layers(mosaic, [[source] for source in sources], settings)),
            )
            raster, cloud_fraction = composite_sheets(estimator, mosaic, layers, members, runner)
            if cloud_fraction is not None:
                details["unfilled_cloud_fraction"] = round(cloud_fraction, 6)
        else:
            dehazed = [
                self._dehaze_sheet(estimator, member, source, source, create_profile(source.profile))
                for member, source in zip(members, sources, strict=True)
            ]
            raster = mosaic = build_mosaic(sources[0].name, dehazed)
        if len(members) > len(write_tasks):
            rects = {
                member.sheet.path: rect for member, rect in zip(members, mosaic.index.rects, strict=True)
            }
            raster = ClippedRaster.from_rects(raster, [rects[item.task.sheet.path] for item in write_tasks])
        return raster, details


def _select_members(
    estimator: MosaicEstimator, sheets: Sequence[InputFile], estimates: Sequence[SheetEstimate]
) -> list[SheetEstimate]:
    """Return the `estimates` of `sheets`, and of those that affect their composite."""
    index, radius, selected = (
        RectIndex([item.sheet.global_rect for item in estimates]),
        compute_composite_radius(estimator),
        set(),
    )
    for rect in (sheet.global_rect for sheet in sheets):
        has_overlap = len(index.find_intersecting(rect)) > 1
        selected.update(index.find_intersecting(rect.pad(radius if has_overlap else 0)))
    return [estimates[position] for position in sorted(selected)]


def prepare_store(
    dehazer: Dehazer, target: StoreTarget, work: WorkDirectory, needs_rebuild: bool
) -> StoreProcessor:
    """Clear the store if `needs_rebuild`, and return its processor."""
    if needs_rebuild:
        clear_for_rebuild(target)
        target = replace(target, store_identity="")
    # With a manifest, the store itself tracks whether another job has written to it.
    claims_store = not target.options.merge and (
        needs_rebuild or not target.has_content() or read_store_manifest(target.out) is not None
    )
    return StoreProcessor(dehazer, target, work, claims_store)
