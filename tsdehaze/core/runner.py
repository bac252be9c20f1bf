"""Parallel execution of a stage's independent tasks, with progress reporting."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple


class Progress(NamedTuple):
    """`done` of the `total` tasks of `stage` are complete. `pixels` is the stage's area, or 0 if not applicable."""

    stage: str
    done: int
    total: int
    pixels: int = 0


type ProgressCallback = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """The default `Runner.progress_callback`."""


def allow_commit() -> None:
    """The default `Runner.before_commit`."""


_cpu_limit = 0


def set_cpu_limit(count: int) -> None:
    """Limit `get_cpu_count`, for a worker process that shares its machine with other workers."""
    global _cpu_limit
    _cpu_limit = count


def get_cpu_count() -> int:
    return _cpu_limit or os.process_cpu_count() or 1


@dataclass(frozen=True)
class Runner:
    """Runs tasks on `executor`, or in the calling thread if it is None.

    The executor may be a cluster, so tasks and their functions must be picklable and idempotent. Writers call
    `before_commit` just before they publish an output; it raises to abort the commit.
    """

    executor: Executor | None = None
    worker_count: int = 1
    progress_callback: ProgressCallback = ignore_progress
    before_commit: Callable[[], None] = allow_commit
    count_workers: Callable[[], int] | None = None  # for a cluster whose size changes

    @property
    def shares_memory(self) -> bool:
        """Whether tasks run in this process."""
        return self.executor is None or isinstance(self.executor, ThreadPoolExecutor)

    def map[Task, Result](
        self, stage: str, function: Callable[[Task], Result], tasks: Sequence[Task], pixels: int = 0
    ) -> list[Result]:
        """Return the results in task order. The first exception is raised after the running tasks have ended."""
        return list(self.iter_results(stage, function, tasks, pixels))

    def iter_results[Task, Result](
        self, stage: str, function: Callable[[Task], Result], tasks: Sequence[Task], pixels: int = 0
    ) -> Generator[Result]:
        """Yield the results of `map` as they become available. Closing the generator waits for the running tasks."""
        results: dict[int, Result] = {}
        next_index = 0
        self.progress_callback(Progress(stage, 0, len(tasks), pixels))
        with closing(self._iter_completed(function, tasks)) as completed:
            for done_count, (index, result) in enumerate(completed, 1):
                results[index] = result
                self.progress_callback(Progress(stage, done_count, len(tasks), pixels))
                while next_index in results:
                    yield results.pop(next_index)
                    next_index += 1

    def submit_warmup(self, function: Callable[[], None]) -> None:
        """Start `function` in the background. Errors are ignored: the stage that needs the result calls it again."""
        if self.executor is not None:
            self.executor.submit(function)

    def _iter_completed[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> Generator[tuple[int, Result]]:
        if self.executor is None:
            yield from enumerate(map(function, tasks))
            return
        pending = enumerate(tasks)
        running: dict[Future[Result], int] = {}
        try:
            while True:
                worker_count = self.count_workers() if self.count_workers else self.worker_count
                for index, task in islice(pending, max(2 * worker_count - len(running), 0)):
                    running[self.executor.submit(function, task)] = index
                if not running:
                    return
                # The timeout lets KeyboardInterrupt be delivered on Windows.
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
        finally:
            wait([future for future in running if not future.cancel()])


@contextmanager
def create_thread_runner(
    count: int | None = None, progress_callback: ProgressCallback = ignore_progress
) -> Iterator[Runner]:
    """Yield a runner with `count` threads (default: the CPU count)."""
    count = count or get_cpu_count()
    with ThreadPoolExecutor(count, "tsdehaze") as executor:
        yield Runner(executor, count, progress_callback)
