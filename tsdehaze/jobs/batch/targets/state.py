"""The recorded state of an output: in a GeoTIFF's tags, or in a note."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tsdehaze.core.errors import OutputError
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.tiff_header import read_header
from tsdehaze.pipeline.provenance import BATCH_TAG, HAZE_TAG, JOB_TAG

FORMAT_VERSION = 2
STATE_KEYS = ("origin", "fingerprint", "haze", "cover")  # the fields of `OutputState` in a note
NOTES_DIRECTORY, REBUILD_MARKER = "sheets", "rebuild"
_OFFSETS, _BYTE_COUNTS, _GDAL_METADATA = 324, 325, 42112
_TAGS = frozenset((_OFFSETS, _BYTE_COUNTS, _GDAL_METADATA))


class OutputState(NamedTuple):
    """An existing output. `origin` is `InputFile.origin` if a batch wrote it; `fingerprint` is None if incomplete."""

    origin: str | None = None
    fingerprint: str | None = None
    haze: float | None = None
    merge_options: str | None = None


def get_note_name(key: str) -> str:
    return f"{compute_fingerprint(key)}.json"


def dump_note(note: dict[str, Any]) -> bytes:
    return dump_versioned_json(note, FORMAT_VERSION).encode()


def read_note(path: Path) -> dict[str, Any]:
    try:
        return parse_note(path.read_bytes(), path)
    except FileNotFoundError:
        return {}


def parse_note(content: bytes | None, name: object) -> dict[str, Any]:
    """Return {} if the note is missing or damaged, so that its sheet counts as not written."""
    try:
        return parse_versioned_json(
            content or b"",
            lambda fields, _: fields,
            name=name,
            max_version=FORMAT_VERSION,
            error_type=OutputError,
        )
    except OutputError as error:
        if error.__cause__ is None:  # a later version, not a parse error
            raise
        return {}


def read_tagged_state(path: str) -> OutputState:
    header = read_header(path, _TAGS)
    if not header or header.values.keys() != _TAGS:
        return OutputState()
    items = dict(
        re.findall(
            r'<Item name="(TSDEHAZE_\w+)">([^<]*)<', header.values[_GDAL_METADATA][0].decode("latin-1")
        )
    )
    is_complete = header.values[_OFFSETS][-1] + header.values[_BYTE_COUNTS][-1] <= header.file_size
    haze = float(items[HAZE_TAG]) if HAZE_TAG in items else None
    return OutputState(items.get(BATCH_TAG), items.get(JOB_TAG) if is_complete else None, haze)
