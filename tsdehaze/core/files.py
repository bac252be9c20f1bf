"""Atomic and durable file writes."""

import ctypes
import errno
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from tsdehaze.core.errors import OutputError

HAS_SYNCFS = sys.platform == "linux"
_MAX_FSYNC_COUNT = 64  # for more files and directories, one syncfs call is faster


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to an `OutputError` that names `path`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise OutputError(
            f"{path} cannot be written ({cause}); check the free space and the permissions."
        ) from error


def sync_path(path: Path) -> None:
    """Flush a file's data, or a directory's entries, to disk."""
    is_directory = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and some network file systems cannot sync a directory.
        if not (is_directory and error.errno in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBADF)):
            raise


def sync_file_system(path: Path) -> None:
    """Flush the file system that contains `path`. Requires `HAS_SYNCFS`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)


def sync_tree(directory: Path) -> None:
    """Flush every file and directory under `directory` to disk."""
    if HAS_SYNCFS and any(islice(directory.rglob("*"), _MAX_FSYNC_COUNT, None)):
        sync_file_system(directory)
    else:
        for path in directory.rglob("*"):
            sync_path(path)


def check_absent(paths: Iterable[Path], remedy: str = "--overwrite to replace it") -> None:
    for path in paths:
        if os.path.lexists(path):
            raise OutputError(f"{path} exists already; add {remedy}.")


def commit_file(source_path: Path, path: Path, *, durable: bool = False, overwrite: bool = True) -> None:
    """Move the file `source_path` to `path` atomically, even across file systems.

    `durable` syncs the data before the rename. Without `overwrite`, an existing `path` raises FileExistsError.
    """
    rename = os.replace if overwrite else _rename_no_replace
    if durable:
        sync_path(source_path)
    try:
        rename(source_path, path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*.tsdehaze-copy"):  # of a killed job
            stale_path.unlink(missing_ok=True)
        copy_path = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tsdehaze-copy")
        try:
            shutil.copyfile(source_path, copy_path)
            sync_path(copy_path)
            rename(copy_path, path)
        finally:
            copy_path.unlink(missing_ok=True)
        source_path.unlink()


def _rename_no_replace(source: Path, target: Path) -> None:
    if os.name == "nt":  # rename never replaces on Windows
        source.rename(target)
        return
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.EXDEV):
            raise
        # Without hard links (FAT, some network mounts), O_EXCL reserves the name.
        target.touch(exist_ok=False)
        try:
            source.replace(target)
        except OSError:
            with suppress(OSError):
                target.unlink()
            raise
    else:
        source.unlink()


def commit_output(source_path: Path, path: Path, sidecars: Iterable[Path], *, overwrite: bool) -> None:
    """Publish a single-file output durably. Only `overwrite` replaces `path` and deletes its `sidecars`."""
    with translate_os_errors(path):
        if not overwrite:
            check_absent(sidecars)
        try:
            commit_file(source_path, path, durable=True, overwrite=overwrite)
        except FileExistsError:
            raise OutputError(
                f"{path} was created by another process during the run; move it, or add --overwrite."
            ) from None
        for sidecar in sidecars if overwrite else ():
            sidecar.unlink(missing_ok=True)
        sync_path(path.parent)


@contextmanager
def replace_atomically(
    path: Path, *, directory: Path | None = None, durable: bool = False, overwrite: bool = True
) -> Iterator[Path]:
    """Yield a temporary path in `directory` (default: the parent of `path`); rename it to `path` on success."""
    partial = (directory or path.parent) / f".{secrets.token_hex(6)}.partial"
    with translate_os_errors(path):
        try:
            yield partial
            commit_file(partial, path, durable=durable, overwrite=overwrite)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str, *, durable: bool = False) -> None:
    with replace_atomically(path, durable=durable) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def format_size(size: float) -> str:
    power = next((power for power in (4, 3, 2) if size >= 1000**power), 1)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B"
