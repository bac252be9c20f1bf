"""The interface between a job and the writer of a format."""

from pathlib import Path
from typing import NamedTuple, Protocol

from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.raster.profile import Raster


class SizeEstimate(NamedTuple):
    """An estimate made before any pixel is read."""

    files: int  # tiles, for a database
    size: int  # bytes in the finished output
    scratch: int  # additional temporary bytes
    core_seconds: float


class OutputWriter(Protocol):
    """A planned output: the options and the destination are checked, and nothing is written yet."""

    @property
    def path(self) -> Path: ...

    @property
    def format(self) -> str: ...

    @property
    def is_shared(self) -> bool:
        """Whether other jobs may write to `path` concurrently."""
        ...

    def estimate_size(self) -> SizeEstimate: ...

    def write(self, raster: Raster, work: WorkDirectory, runner: Runner) -> dict[str, object]:
        """Write `raster`, resuming from the checkpoints in `work`, and return fields for the report.

        Its profile is the planned one, with the job's value range and tags added.
        """
        ...
