"""Listing and reading files that may be members of a ZIP or TAR archive. Members have GDAL's virtual paths."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH112, PTH113, PTH120

import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from tsdehaze.core.errors import ReadError
from tsdehaze.raster.io.signature import find_archive, get_file_signature

_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)
_MAX_TEXT_BYTES = 2**25


def is_archive_name(path: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(path))


def strip_archive_suffix(path: str) -> str:
    return _ARCHIVE_SUFFIX.sub("", path)


def list_archive_members(archive: str) -> list[str]:
    """Return the virtual paths of the files in `archive`, except hidden ones."""
    return list(_index_archive(archive, get_file_signature(archive)))


def list_sibling_files(path: str) -> list[str]:
    """Return the paths in the directory of `path`, or none if it is remote."""
    directory = os.path.dirname(path)
    if archive := find_archive(path):
        return [member for member in list_archive_members(archive) if os.path.dirname(member) == directory]
    return list(_list_directory(directory, get_file_signature(directory))) if os.path.isdir(directory) else []


def is_existing_file(path: str) -> bool:
    archive = find_archive(path)
    return path in _index_archive(archive, get_file_signature(archive)) if archive else os.path.isfile(path)


def read_text(path: str) -> str:
    archive = find_archive(path)
    return _read_text(path, archive, get_file_signature(archive or path))


@lru_cache(maxsize=16)
def _read_text(path: str, archive: str | None, signature: object) -> str:
    """Cached, because a compressed TAR is decompressed up to the member. `signature` is part of the cache key."""
    with _translate_errors(archive or path):
        if not archive:
            with Path(path).open("rb") as file:
                content = file.read(_MAX_TEXT_BYTES)
        elif _is_zip(archive):
            name = _index_archive(archive, signature)[path]
            with zipfile.ZipFile(archive) as zip_file, zip_file.open(name) as member:
                content = member.read(_MAX_TEXT_BYTES)
        else:
            with tarfile.open(archive) as tar_file:
                name = _index_archive(archive, signature)[path]
                stream = tar_file.extractfile(next(entry for entry in tar_file if entry.name == name))
                content = stream.read(_MAX_TEXT_BYTES) if stream else b""
    return content.decode(
        "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", "replace"
    )


@lru_cache(maxsize=256)
def _index_archive(archive: str, signature: object) -> dict[str, str]:
    """Map each virtual path to the member's stored name."""
    with _translate_errors(archive):
        if _is_zip(archive):
            with zipfile.ZipFile(archive) as zip_file:
                names = [entry.filename for entry in zip_file.infolist() if not entry.is_dir()]
        else:
            with tarfile.open(archive) as tar_file:
                names = [entry.name for entry in tar_file if entry.isfile()]
    prefix = f"/vsi{'zip' if _is_zip(archive) else 'tar'}/{archive}/"
    members = {name.replace("\\", "/").removeprefix("./"): name for name in sorted(names)}
    return {
        prefix + path: name for path, name in members.items() if not re.search(r"(^|/)(\.|__MACOSX/)", path)
    }


@lru_cache(maxsize=16)
def _list_directory(directory: str, signature: object) -> list[str]:
    with _translate_errors(directory):
        return sorted(entry.path for entry in os.scandir(directory) if not entry.name.startswith("."))


def _is_zip(archive: str) -> bool:
    return archive.lower().endswith(".zip")


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        KeyError,
        RuntimeError,
        zlib.error,
        zipfile.BadZipFile,
        tarfile.TarError,
    ) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise ReadError(f"{path} cannot be read ({cause}); check that the download is complete.") from error
