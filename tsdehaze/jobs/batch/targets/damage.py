"""The markers with which `validate` makes the next batch rewrite a damaged output."""

import os
from contextlib import suppress
from pathlib import Path

from tsdehaze.core.content_digest import compute_content_digest
from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.targets.state import (
    NOTES_DIRECTORY,
    REBUILD_MARKER,
)
from tsdehaze.outputs.registry import (
    read_store_manifest,
)
from tsdehaze.outputs.storage.manifest import (
    BATCH_STATE_SUFFIX,
    OWNER_TAG,
    get_batch_state_directory,
)


def mark_damaged(output_directory: Path, output: Path) -> None:
    """Make the next batch redo `output`, unless it has been replaced by then."""
    marker = Path(_get_damage_marker(output_directory, str(output.relative_to(output_directory))))
    with translate_os_errors(marker):
        marker.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(marker, _describe_file(str(output)))


def mark_damaged_store(store: Path) -> None:
    """Make the batch that owns `store` rebuild it. An unfinished store is completed by a rerun instead."""
    if store.name and (notes := get_batch_state_directory(store) / NOTES_DIRECTORY).is_dir():
        with suppress(OutputError):
            if (
                (manifest := read_store_manifest(store))
                and OWNER_TAG in manifest.tags
                and not manifest.unfinished
            ):
                write_atomically(notes / REBUILD_MARKER, "")


def is_marked_damaged(output_directory: Path, relative_path: str) -> bool:
    marker = _get_damage_marker(output_directory, relative_path)
    return os.path.exists(marker) and Path(marker).read_text() == _describe_file(
        f"{output_directory}/{relative_path}"
    )


def clear_damage_marker(output_directory: Path, relative_path: str) -> None:
    with suppress(OSError):
        Path(_get_damage_marker(output_directory, relative_path)).unlink()


def _get_damage_marker(output_directory: Path, relative_path: str) -> str:
    return f"{output_directory}/{BATCH_STATE_SUFFIX}/damaged/{compute_fingerprint(relative_path)}"


def _describe_file(path: str) -> str:
    return compute_content_digest(path) if os.path.isfile(path) else "directory"


def has_zeroed_header(path: str) -> bool:
    with suppress(OSError), Path(path).open("rb") as file:
        return not any(file.read(512))
    return False
