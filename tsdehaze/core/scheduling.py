"""Distributing the workers among sheets of very different sizes."""

from collections.abc import Callable, Sequence
from functools import partial

from tsdehaze.core.runner import Runner

MAX_SMALL_AREA = 2**24  # pixels


def schedule_by_size[Task, TaskResult](
    stage: str,
    function: Callable[[Task, Runner], TaskResult],
    tasks: Sequence[Task],
    areas: Sequence[int],
    runner: Runner,
) -> list[TaskResult]:
    """Run small tasks concurrently, one per worker. Run large tasks sequentially, each with all the workers."""
    small_indices = (
        [index for index, area in enumerate(areas) if area <= MAX_SMALL_AREA] if len(tasks) > 1 else []
    )
    results = {}
    if small_indices:
        small_results = runner.map(
            stage,
            partial(_run_serially, function),
            [tasks[index] for index in small_indices],
            sum(areas[index] for index in small_indices),
        )
        results = dict(zip(small_indices, small_results, strict=True))
    return [
        results[index] if index in results else function(task, runner) for index, task in enumerate(tasks)
    ]


def _run_serially[Task, TaskResult](function: Callable[[Task, Runner], TaskResult], task: Task) -> TaskResult:
    return function(task, Runner())
