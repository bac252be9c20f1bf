"""Validating the outputs of a batch, and marking the damaged ones so that a rerun redoes them."""

import os
from collections.abc import Iterator
from pathlib import Path

from tsdehaze.core.errors import TsdehazeError
from tsdehaze.core.runner import Runner
from tsdehaze.core.scheduling import schedule_by_size
from tsdehaze.core.work_directory import WORK_DIRECTORY_SUFFIX as WORK_SUFFIX
from tsdehaze.jobs.batch.targets.damage import mark_damaged
from tsdehaze.jobs.batch.targets.state import NOTES_DIRECTORY, get_note_name, read_tagged_state
from tsdehaze.jobs.batch.tiff_header import read_header
from tsdehaze.outputs.image_file import list_world_files
from tsdehaze.outputs.registry import read_store_manifest
from tsdehaze.outputs.storage.manifest import BATCH_STATE_SUFFIX
from tsdehaze.outputs.validate import Validation, is_store_directory, validate_output
from tsdehaze.pipeline.provenance import BATCH_TAG


def validate_batch(directory: Path, runner: Runner) -> Validation | None:
    """Validate each output under `directory`. Return None if there is none."""
    if not (outputs := sorted(_iter_outputs(directory))):
        return None
    result = Validation(str(directory), "batch", checked=len(outputs))
    sizes = [path.stat().st_size for path in outputs]
    for path, errors in zip(
        outputs, schedule_by_size("check", _find_errors, outputs, sizes, runner), strict=True
    ):
        result.add(*errors)
        if errors:
            try:
                mark_damaged(directory, path)
            except TsdehazeError as error:
                result.add(f"A rerun will not rewrite {path} until you delete it: {error}")
    if any(directory.glob(f".batch*{WORK_SUFFIX}")):
        result.add("A batch that was writing here has not finished; run it again.")
    return result


def _iter_outputs(root: Path) -> Iterator[Path]:
    """Yield the stores and GeoTIFFs with a batch's tag or with unreadable tags, and the images with a note."""
    for directory, subdirectories, names in root.walk():
        for name in list(subdirectories):
            if name.startswith(".") or name.endswith((WORK_SUFFIX, BATCH_STATE_SUFFIX)):
                subdirectories.remove(name)
            elif is_store_directory(directory / name):
                subdirectories.remove(name)
                if _is_batch_store(directory / name):
                    yield directory / name
        for path in (directory / name for name in names if name.endswith(".tif") and name[0] != "."):
            if path.is_file() and (read_tagged_state(os.fspath(path)).origin or _is_unparsable(path)):
                yield path
        for path in (directory / name for name in names if list_world_files(Path(name))):
            if _has_note(root, path.relative_to(root)):
                yield path


def _has_note(root: Path, relative_path: Path) -> bool:
    """With --keep-format, the key of a note includes the suffix."""
    notes_directory = root / BATCH_STATE_SUFFIX / NOTES_DIRECTORY
    keys = (relative_path, relative_path.with_suffix(""))
    return any((notes_directory / get_note_name(str(key))).exists() for key in keys)


def _is_batch_store(path: Path) -> bool:
    try:
        manifest = read_store_manifest(path)
    except TsdehazeError:
        return True
    return manifest is not None and BATCH_TAG in manifest.tags


def _is_unparsable(path: Path) -> bool:
    header = read_header(os.fspath(path), frozenset([256]))  # ImageWidth
    return not (header and header.values)


def _find_errors(path: Path, runner: Runner) -> list[str]:
    try:
        errors = validate_output(path, runner).faults
    except TsdehazeError as error:
        return [f"{path} has a damaged header." if path.is_file() else str(error)]
    return [f"{path}: {error}" for error in errors] if path.is_dir() else errors
