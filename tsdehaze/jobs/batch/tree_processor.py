"""Writing one output per input."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tsdehaze.core.array_store import MemoryArrayStore
from tsdehaze.core.errors import add_input_name
from tsdehaze.core.runner import Runner
from tsdehaze.core.scheduling import MAX_SMALL_AREA, schedule_by_size
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.jobs.batch.estimation import SheetEstimate
from tsdehaze.jobs.batch.partitions import Partition
from tsdehaze.jobs.batch.processor import PartitionProcessor, WriteTask, is_resumable
from tsdehaze.jobs.batch.signatures import check_signatures
from tsdehaze.jobs.batch.statistics_cache import StatisticsCache
from tsdehaze.jobs.batch.targets.tree import TreeTarget
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.outputs.registry import plan_output
from tsdehaze.pipeline.preflight import check_output_paths
from tsdehaze.pipeline.report import Result
from tsdehaze.raster.io.disk_cache import cache_source_on_disk


class TreeProcessor(PartitionProcessor[TreeTarget]):
    def process_partitions(self, partitions: Sequence[Partition], runner: Runner) -> Iterator[list[Result]]:
        """Process the small partitions concurrently, and then the large ones."""
        small = [partition for partition in partitions if partition.area <= MAX_SMALL_AREA]
        areas = [partition.area for partition in small]
        yield from schedule_by_size("files", self._process_small_partition, small, areas, runner)
        large = [partition for partition in partitions if partition.area > MAX_SMALL_AREA]
        yield from super().process_partitions(large, runner)

    def _process_small_partition(self, partition: Partition, runner: Runner) -> list[Result]:
        """Keep the statistics, and a single sheet's pixels, in memory unless other workers need them."""
        is_serial = runner.executor is None
        array_store = MemoryArrayStore() if is_serial else self._create_statistics_store()
        cache = StatisticsCache(
            self.statistics_settings, array_store, is_serial and len(partition.sheets) == 1
        )
        return self.process_partition(partition, cache, runner)

    def _write_sheets(
        self,
        estimator: MosaicEstimator,
        write_tasks: Sequence[WriteTask],
        estimates: Sequence[SheetEstimate],
        runner: Runner,
    ) -> list[Result]:
        areas = [item.task.sheet.global_rect.area for item in write_tasks]
        return schedule_by_size("write", partial(self._write_sheet, estimator), write_tasks, areas, runner)

    def _write_sheet(self, estimator: MosaicEstimator, write_task: WriteTask, runner: Runner) -> Result:
        start_time, (sheet, fingerprint) = time.monotonic(), write_task.task
        options = self.target.get_options(Path(self.target.get_output_path(sheet.stem)))

        def check_commit() -> None:
            check_signatures(sheet.signatures)
            if not options.overwrite:
                self.target.check_replaceable(sheet, self.target.read_state(sheet))

        try:
            check_commit()
            work = self.work.create_subdirectory(fingerprint, fingerprint)
            with add_input_name(sheet.path), self.target.open_output(sheet.stem, work.path) as path:
                source = self._open_input(sheet.path)
                check_output_paths([path], source.files)
                overwrite = options.overwrite or self.target.read_state(sheet) is not None
                output = plan_output(path, source.profile, replace(options, overwrite=overwrite))
                dehazed = self._dehaze_sheet(
                    estimator,
                    write_task.estimate,
                    source,
                    write_task.pixels or cache_source_on_disk(source, work, runner),
                    self._create_profile(estimator, write_task, source.profile),
                )
                self.target.write_state(sheet, None)
                details = output.write(dehazed, work, replace(runner, before_commit=check_commit))
            self.target.write_state(sheet, fingerprint, write_task.estimate.haze)
        except Exception as error:
            (result,) = self._create_failure_results([sheet], error)
        else:
            result = self._create_result(write_task, source, time.monotonic() - start_time, details)
        if not is_resumable([result]):
            WorkDirectory(self.work.path / fingerprint, fingerprint).delete_all()
        return result
