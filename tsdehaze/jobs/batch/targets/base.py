"""What every kind of batch output provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.jobs.batch.adjacency import Overlaps, find_layers
from tsdehaze.jobs.batch.archive_records import Archive
from tsdehaze.jobs.batch.catalog import FailedInput, InputFile
from tsdehaze.jobs.batch.discovery import Entry
from tsdehaze.jobs.batch.failures import Failure
from tsdehaze.jobs.batch.targets.state import (
    NOTES_DIRECTORY,
    STATE_KEYS,
    OutputState,
    dump_note,
    get_note_name,
)
from tsdehaze.outputs.writer import OutputWriter
from tsdehaze.pipeline.report import Result
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.settings.job import Settings
from tsdehaze.settings.output import OutputOptions


@dataclass(frozen=True)
class BatchTarget(ABC):
    """`merge_options` is a fingerprint of the settings that determine which tiles and pixels a sheet writes."""

    out: Path
    options: OutputOptions
    merge_options: str
    store_identity: str = ""
    archive: Archive = field(default_factory=Archive)

    @property
    @abstractmethod
    def state_directory(self) -> Path:
        """The directory for state that outlives a run."""

    @property
    def work_anchor(self) -> Path:
        """The path after which the work directory is named."""
        return self.out

    @property
    def mirrors_tiles(self) -> bool:
        """Whether a tile directory is written as such, as opposed to being converted like any other input."""
        return False

    def name_outputs(self, entries: list[Entry]) -> list[Entry]:
        """Return `entries` with the stems that `get_output_path` takes."""
        return entries

    @abstractmethod
    def get_output_path(self, stem: str) -> str: ...

    @abstractmethod
    def check_output(self, entries: list[Entry]) -> None:
        """Raise if this batch must not write to `out`."""

    @abstractmethod
    def plan_sample_output(self, profile: RasterProfile) -> OutputWriter:
        """Plan an output that is never written, to validate the options and estimate its size."""

    @abstractmethod
    def read_state(self, sheet: InputFile) -> OutputState | None:
        """Return None if `sheet` has no output."""

    def read_states(self, sheets: Sequence[InputFile]) -> list[OutputState | None]:
        return list(map(self.read_state, sheets))

    def group_layers(
        self, sheets: list[InputFile], settings: Settings
    ) -> tuple[list[list[InputFile]], Overlaps]:
        """Return the layers in writing order and, by path, the sheets of later layers that may overwrite each sheet."""
        return find_layers(sheets), {}

    @abstractmethod
    def check_replaceable(self, sheet: InputFile, state: OutputState | None) -> None:
        """Raise OutputError unless `sheet` may replace its output, whose state is `state`."""

    def create_failure_result(self, sheet: InputFile | FailedInput, failure: Failure) -> Result:
        details = {"resumable": True} if failure.is_resumable else {}
        return Result(
            sheet.path, self.get_output_path(sheet.stem), "failed", error=failure.message, details=details
        )

    @property
    def notes_directory(self) -> Path:
        return self.state_directory / NOTES_DIRECTORY

    def _get_note_path(self, key: str) -> Path:
        return self.notes_directory / get_note_name(key)

    def _write_note(
        self, key: str, sheet: InputFile, fingerprint: str | None, haze: float | None, **fields: str
    ) -> None:
        note: dict[str, object] = {"input": sheet.stem, "store": self.store_identity, **fields}
        note |= zip(STATE_KEYS, (sheet.origin, fingerprint, haze, self.merge_options), strict=True)
        self._save_note(key, dump_note(note))

    def _save_note(self, key: str, content: bytes) -> None:
        with translate_os_errors(self.state_directory):
            self.notes_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(self._get_note_path(key), content)
