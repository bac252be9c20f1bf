"""A mirrored tree in object storage, with the same names and state as on a disk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tsdehaze.core.object_storage import (
    fetch_object_info,
    list_objects,
    map_requests,
    read_object,
    upload_object,
)
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.jobs.batch.targets.state import (
    NOTES_DIRECTORY,
    STATE_KEYS,
    OutputState,
    get_note_name,
    parse_note,
    read_tagged_state,
)
from tsdehaze.jobs.batch.targets.tree import TreeTarget
from tsdehaze.outputs.storage.manifest import (
    BATCH_STATE_SUFFIX,
)
from tsdehaze.pipeline.replica import Replica


@dataclass(frozen=True, kw_only=True)
class BucketTarget(TreeTarget):
    """`out` is a local directory that holds a replica of the state, except for the notes."""

    url: str

    def get_output_path(self, stem: str) -> str:
        return f"{self.url}/{self._get_key(stem)}"

    def read_states(self, sheets: Sequence[InputFile]) -> list[OutputState | None]:
        return map_requests(self.read_state, sheets)

    def read_state(self, sheet: InputFile) -> OutputState | None:
        url = self.get_output_path(sheet.stem)
        exists = bool(list_objects(url) if self._writes_directories else fetch_object_info(url))
        if self.has_tagged_state(sheet.stem):
            return read_tagged_state(url) if exists else None
        note = parse_note(read_object(note_url := self._get_note_url(sheet.stem)), note_url)
        # An interrupted upload may have left sidecars without their image.
        if note and (exists or not note["fingerprint"]):
            return OutputState(*(note[key] for key in STATE_KEYS))
        return OutputState() if exists else None

    @contextmanager
    def open_output(self, stem: str, scratch_directory: Path) -> Iterator[Path]:
        url = self.get_output_path(stem)
        replica = Replica.for_output(url, scratch_directory / "output", is_directory=self._writes_directories)
        with replica.edit_output(downloads_files=False):
            yield replica.root / url.rpartition("/")[2]

    def _save_note(self, key: str, content: bytes) -> None:
        upload_object(self._get_note_url(key), content)

    @property
    def _writes_directories(self) -> bool:
        return not (self.suffix or self.keeps_format)

    def _get_key(self, stem: str) -> str:
        return stem.replace(os.sep, "/") + self.suffix

    def _get_note_url(self, key: str) -> str:
        return f"{self.url}/{BATCH_STATE_SUFFIX}/{NOTES_DIRECTORY}/{get_note_name(key)}"
