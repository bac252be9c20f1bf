"""Processing partitions: estimate and balance the fields of their sheets, and write the pending ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.redaction import get_redacting_logger
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory, compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.jobs.batch.adjacency import Overlaps
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.jobs.batch.estimation import IdentityField, SheetEstimate, composite_sheets, estimate_sheets
from tsdehaze.jobs.batch.failures import Failure
from tsdehaze.jobs.batch.partitions import OutputTask, Partition
from tsdehaze.jobs.batch.statistics_cache import StatisticsCache, create_sheet_layer
from tsdehaze.jobs.batch.targets.base import BatchTarget
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.pipeline.provenance import create_result_profile, warn_if_dehazed
from tsdehaze.pipeline.report import Result
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.mosaic import merge_sources
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.settings.job import Settings

log = get_redacting_logger(__name__)


class WriteTask(NamedTuple):
    task: OutputTask
    estimate: SheetEstimate
    seconds: float
    pixels: Raster | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class PartitionProcessor[Target: BatchTarget](ABC):
    dehazer: Dehazer
    target: Target
    work: WorkDirectory

    @abstractmethod
    def _write_sheets(
        self,
        estimator: MosaicEstimator,
        write_tasks: Sequence[WriteTask],
        estimates: Sequence[SheetEstimate],
        runner: Runner,
    ) -> list[Result]:
        """`estimates` are those of the sheets in `_list_requested_rects`, in order of priority."""

    def _list_requested_rects(
        self, estimator: MosaicEstimator, sheets: Sequence[InputFile], overlaps: Overlaps
    ) -> list[Rect]:
        """Return the global rectangles over which fields are needed to write `sheets`."""
        return [sheet.global_rect for sheet in sheets]

    def process_partitions(self, partitions: Sequence[Partition], runner: Runner) -> Iterator[list[Result]]:
        """Process `partitions` sequentially, each with all the workers."""
        cache = StatisticsCache(self.statistics_settings, self._create_statistics_store())
        last_use = {sheet.path: partition for partition in partitions for sheet in partition.sheets}
        for number, partition in enumerate(partitions, 1):
            first_path, other_count = partition.tasks[0].sheet.path, len(partition.tasks) - 1
            others = f" and {other_count} more" if other_count else ""
            log.info("Partition %d of %d: %s%s", number, len(partitions), first_path, others)
            yield (results := self.process_partition(partition, cache, runner))
            for sheet in partition.sheets:
                if last_use[sheet.path] is partition and not is_resumable(results):
                    cache.evict_input(sheet)

    def process_partition(self, partition: Partition, cache: StatisticsCache, runner: Runner) -> list[Result]:
        try:
            return self._process_partition(partition, cache, runner)
        except Exception as error:
            return self._create_failure_results([task.sheet for task in partition.tasks], error)

    def _process_partition(
        self, partition: Partition, cache: StatisticsCache, runner: Runner
    ) -> list[Result]:
        entries, unreadable = cache.collect_statistics(partition, runner)
        unreadable_paths = {sheet.path for sheet in unreadable}
        missing_rects = [
            sheet.global_rect.pad(3) for sheet in partition.sheets if sheet.path in unreadable_paths
        ]
        # A sheet that is estimated without an adjacent one is not up to date once that can be read.
        pending_tasks = {
            sheet.path: OutputTask(
                sheet,
                compute_fingerprint(fingerprint, "incomplete")
                if any(missing_rect.intersect(sheet.global_rect).area for missing_rect in missing_rects)
                else fingerprint,
            )
            for sheet, fingerprint in partition.tasks
        }
        results = [
            self.target.create_failure_result(sheet, sheet.failure)
            for sheet in unreadable
            if sheet.path in pending_tasks
        ]
        if not (pending := [entry for entry in entries if entry.sheet.path in pending_tasks]):
            return results
        scratch_store = cache.array_store.create_substore(
            compute_fingerprint(
                [task.fingerprint for task in partition.tasks], [entry.sheet.fingerprint for entry in entries]
            )
        )
        profile = replace(entries[0].layer.raster.profile, value_range=partition.value_range)
        estimator = MosaicEstimator(
            self.dehazer, profile, partition.extent, partition.resolution, scratch_store
        )
        sheets = [entry.sheet for entry in pending]
        try:
            rects = self._list_requested_rects(estimator, sheets, partition.overlaps)
            estimates = estimate_sheets(estimator, entries, rects, runner)
        except Exception as error:
            results += self._create_failure_results(sheets, error)
        else:
            write_tasks = [
                WriteTask(
                    pending_tasks[entry.sheet.path],
                    estimates[entry.sheet.path],
                    entry.seconds,
                    entry.pixels,
                    entry.warnings,
                )
                for entry in pending
            ]
            results += self._write_sheets(estimator, write_tasks, list(estimates.values()), runner)
        if not is_resumable(results):
            scratch_store.delete_all()
        return results

    def _create_statistics_store(self) -> ArrayStore:
        return self.work.create_array_store("surveys")

    def _create_failure_results(self, sheets: Sequence[InputFile], error: Exception) -> list[Result]:
        return [
            self.target.create_failure_result(sheet, Failure.from_exception(sheet.path, error))
            for sheet in sheets
        ]

    @property
    def statistics_settings(self) -> Settings:
        """A pixel model has no fields to balance, so it has no use for seamlines."""
        settings = self.dehazer.settings
        return settings if self.dehazer.has_field else settings.replace_options(seamlines="none")

    def _open_input(self, path: str) -> FileSource:
        return open_input(path, self.dehazer.settings)

    def _create_profile(
        self, estimator: MosaicEstimator, write_task: WriteTask, profile: RasterProfile
    ) -> RasterProfile:
        """Return `profile` with the job's value range, and the tags of the output of `write_task`."""
        (sheet, fingerprint), value_range = write_task.task, estimator.profile.value_range
        return create_result_profile(
            profile, value_range, self.dehazer, fingerprint, write_task.estimate.haze, batch=sheet.origin
        )

    def _dehaze_sheet(
        self,
        estimator: MosaicEstimator,
        estimate: SheetEstimate,
        source: FileSource,
        pixels: Raster,
        profile: RasterProfile,
    ) -> Raster:
        """Return one sheet's own pixels, corrected with the fields of its acquisitions."""
        if (self.dehazer.settings.seamlines or estimate.detected_labels) and not estimate.is_clear:
            layer = create_sheet_layer(estimate.sheet, pixels, self.dehazer.settings)
            return composite_sheets(
                replace(estimator, profile=profile), pixels, [layer], [estimate], Runner()
            )[0]
        field = (
            next((field for _, _, field in estimate.regions), IdentityField())
            if self.dehazer.has_field
            else None
        )
        context = (
            merge_sources([*map(self._open_input, estimate.neighbour_paths), source])
            if estimate.neighbour_paths
            else None
        )
        dehazed = self.dehazer.create_dehazed_raster(pixels, profile, field, context)
        return replace(dehazed, strength=0) if estimate.is_clear else dehazed

    def _create_result(
        self, write_task: WriteTask, source: FileSource, seconds: float, details: Mapping[str, Any]
    ) -> Result:
        sheet, estimate = write_task.task.sheet, write_task.estimate
        return Result(
            sheet.path,
            self.target.get_output_path(sheet.stem),
            "clear" if estimate.is_clear else "done",
            round(write_task.seconds + seconds, 3),
            estimate.haze,
            None,
            source.warnings + write_task.warnings + warn_if_dehazed(source.name, source.profile),
            {**details, "acquisitions": estimate.acquisitions} if estimate.acquisitions else details,
        )


def is_resumable(results: Sequence[Result]) -> bool:
    """Return whether an input failed for a reason that may be transient, so that its work must be kept."""
    return any(result.details.get("resumable") for result in results)
