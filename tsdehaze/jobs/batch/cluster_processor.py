"""Writing sheets to a bucket on a cluster whose machines share no file system."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.object_array_store import ObjectArrayStore
from tsdehaze.core.object_storage import delete_prefix
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory, get_work_path
from tsdehaze.jobs.batch.estimation import SheetEstimate
from tsdehaze.jobs.batch.partitions import Partition
from tsdehaze.jobs.batch.processor import WriteTask, is_resumable
from tsdehaze.jobs.batch.tree_processor import TreeProcessor
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.pipeline.report import Result


class ClusterTreeProcessor(TreeProcessor):
    """Statistics and fields pass through the bucket. Each sheet is written by one task, on its worker's disk."""

    def process_partitions(self, partitions: Sequence[Partition], runner: Runner) -> Iterator[list[Result]]:
        keeps_work = False
        for results in super().process_partitions(partitions, runner):
            keeps_work |= is_resumable(results)
            yield results
        if not keeps_work:
            delete_prefix(self._work_prefix)

    @property
    def _work_prefix(self) -> str:
        name = get_work_path(self.target.work_anchor, self.dehazer.settings.shard_name).name
        return f"{self.target.get_output_path('').rpartition('/')[0]}/{name}"

    def _create_statistics_store(self) -> ArrayStore:
        return ObjectArrayStore(f"{self._work_prefix}/{self.work.fingerprint}")

    def _write_sheets(
        self,
        estimator: MosaicEstimator,
        write_tasks: Sequence[WriteTask],
        estimates: Sequence[SheetEstimate],
        runner: Runner,
    ) -> list[Result]:
        area = sum(item.task.sheet.global_rect.area for item in write_tasks)
        return runner.map("write", partial(self._write_on_worker, estimator), write_tasks, area)

    def _write_on_worker(self, estimator: MosaicEstimator, write_task: WriteTask) -> Result:
        with tempfile.TemporaryDirectory(prefix="tsdehaze-") as directory:
            processor = replace(self, work=WorkDirectory(Path(directory), self.work.fingerprint))
            return processor._write_sheet(estimator, write_task, Runner())
