"""Checks, made before any work, that a job can finish and destroys no data."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.files import format_size
from tsdehaze.core.redaction import is_virtual_path
from tsdehaze.nets.bundled import get_checkpoint_path
from tsdehaze.outputs.geotiff.cog import list_sidecars
from tsdehaze.outputs.image_file import list_world_files
from tsdehaze.pipeline.documents import PREVIEW_MARK, REPORT_MARK, is_replaceable, is_stream
from tsdehaze.pipeline.inputs import list_auxiliary_files
from tsdehaze.raster.io.signature import find_archive
from tsdehaze.raster.io.source import RASTER_SUFFIXES
from tsdehaze.raster.tiles.layouts import match_tile_path
from tsdehaze.settings.job import Settings

_MAX_NAME_BYTES = 220  # leaves room for the suffix of the work directory

log = logging.getLogger(__name__)


def resolve_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute output path. Symlinks are resolved, because a rename would replace the link itself."""
    if is_virtual_path(path):
        raise OptionError(
            f"{path} is not on a local or mounted disk; write there, and upload the result. "
            "Only --out takes an s3://, gs:// or az:// URL."
        )
    path = Path(path)
    if is_stream(path):
        raise OptionError(
            f"{path} is a stream or a device, and this output needs a regular file or directory."
        )
    if len(os.fsencode(path.name)) > _MAX_NAME_BYTES or any(
        "\ud800" <= character <= "\udfff" for character in str(path.absolute())
    ):
        raise OptionError(
            f"{path} has a name that is not UTF-8 or is over {_MAX_NAME_BYTES} bytes long; choose another."
        )
    return path.resolve() if path.is_symlink() or path.name in ("", "..") else path.absolute()


def get_file_id(path: str | Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None if `path` does not exist."""
    try:
        stat_result = os.stat(path)  # noqa: PTH116 (pathlib is too slow for large batches)
    except OSError:
        return None
    return stat_result.st_dev, stat_result.st_ino


def check_job_paths(
    settings: Settings,
    input_files: Sequence[str],
    *,
    output: Path | None = None,
    output_directory: Path | None = None,
) -> None:
    """Check every path that a job writes against every file that it reads, including those in `settings`."""
    check_output_paths(
        [output, settings.save_field, settings.save_seamlines, settings.report, settings.preview],
        [*input_files, *list_auxiliary_files(settings), str(get_checkpoint_path(settings.model))],
        output_directory=output_directory,
    )


def check_output_paths(
    paths: Sequence[Path | None], input_files: Sequence[str], *, output_directory: Path | None = None
) -> None:
    """Check that `paths` are distinct, writable, and not part of an input.

    The job creates `output_directory`, so a path inside it needs no existing parent.
    """
    targets = [path for path in paths if path and not is_stream(path)]
    if len({target.resolve() for target in targets}) < len(targets):
        raise OptionError(f"{' and '.join(map(str, targets))} are not all different files; rename one.")
    targets_by_file_id = {
        get_file_id(path): target
        for target in targets
        for path in (target, *list_sidecars(target), *list_world_files(target))
    }
    targets_by_file_id.pop(None, None)
    for file in input_files if targets_by_file_id else ():
        if target := targets_by_file_id.get(get_file_id(find_archive(file) or file)):
            raise OutputError(f"{target} would replace the input {file}; write to another name.")
    for target in targets:
        if target.is_dir():
            _check_store_inputs(target, input_files)
        directory = target.parent
        if not directory.is_dir():
            if output_directory and directory.is_relative_to(output_directory):
                continue
            raise OutputError(
                f"{target} cannot be written, because there is no directory {directory}; create it first."
            )
        if not os.access(directory, os.W_OK):
            raise OutputError(
                f"{target} cannot be written, because {directory} is read-only; choose another directory."
            )


def is_tile_store(path: Path, tile_root: str) -> bool:
    """Whether a store at `path` would write the tiles under `tile_root`. An Ortho4XP store contains `Orthophotos`."""
    root_id = get_file_id(tile_root)
    return root_id is not None and root_id in (get_file_id(path), get_file_id(path / "Orthophotos"))


def _check_store_inputs(target: Path, input_files: Sequence[str]) -> None:
    """An input may be inside the directory `target`, but must not belong to the existing output there."""
    from tsdehaze.outputs.storage.directory import OutputDirectory

    directory, root = OutputDirectory(target), target.resolve()
    manifest = directory.read_manifest()
    for file in input_files:
        if (tile := match_tile_path(file)) and is_tile_store(root, tile.root):
            raise OutputError(f"{target} would replace the input {file}; write to another name.")
        if manifest and (path := Path(file).resolve()).is_relative_to(root):
            name = path.relative_to(root).as_posix()
            if name in manifest.files or (manifest.scheme and directory.is_generated_tile(name)):
                raise OutputError(f"{target} would replace the input {file}; write to another name.")


def check_document(path: Path, mark: str | None, *, overwrite: bool) -> Path:
    """Return the absolute path of a document. Without `overwrite`, it replaces only a file that has its `mark`."""
    if is_stream(path):
        return path
    if path.is_dir() or (mark and path.suffix.lower() in RASTER_SUFFIXES):
        raise OutputError(f"{path} is a directory or has a raster's name; specify a .json or .html file.")
    if path.exists() and not (overwrite or (mark and is_replaceable(path, mark))):
        raise OutputError(f"{path} exists already; add --overwrite to replace it.")
    return resolve_output_path(path)


def resolve_setting_paths(settings: Settings) -> Settings:
    """Return `settings` with absolute paths, after checking that the report and preview may be written."""
    if settings.report and settings.report == settings.preview:
        raise OptionError(f"--report and --preview are both {settings.report}; rename one.")
    paths = {
        name: check_document(path, mark, overwrite=settings.output.overwrite)
        for name, mark in (("report", REPORT_MARK), ("preview", PREVIEW_MARK))
        if (path := getattr(settings, name))
    }
    if settings.save_seamlines:
        paths["save_seamlines"] = check_document(
            settings.save_seamlines, None, overwrite=settings.output.overwrite
        )
    for name in ("save_field", "work_dir"):
        if path := getattr(settings, name):
            paths[name] = resolve_output_path(path)
    for name in ("field", "protect", "match", "seamlines"):
        if isinstance(path := getattr(settings, name), Path):
            paths[name] = path.absolute()
    masks = [
        str(Path(mask).absolute()) if Path(mask).exists() else mask for mask in settings.cloud_mask or ()
    ]
    return settings.replace_options(**paths, cloud_mask=masks)


def get_free_space(path: Path) -> int:
    return shutil.disk_usage(
        next(directory for directory in (path, *path.parents) if directory.is_dir())
    ).free


def check_free_space(path: Path, min_bytes: int, expected_bytes: int) -> None:
    free_bytes = get_free_space(path)
    if free_bytes < min_bytes:
        raise OutputError(
            f"{path} needs {format_size(min_bytes)} or more while it is written, and its disk has "
            f"{format_size(free_bytes)} free; free some space, or write to another disk."
        )
    if free_bytes < expected_bytes:
        log.warning(
            "%s may need %s while it is written, and its disk has %s free.",
            path,
            format_size(expected_bytes),
            format_size(free_bytes),
        )
