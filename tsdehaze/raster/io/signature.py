"""Signatures that change when an input does: for local files, archive members, objects and URLs."""

import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from isal.isal_zlib import crc32

from tsdehaze.core.errors import InputError, ReadError
from tsdehaze.core.object_clients import has_object_client
from tsdehaze.core.object_storage import fetch_object_info, is_object_url
from tsdehaze.core.redaction import is_virtual_path, redact_path

type Signature = tuple[object, ...]

_CHUNK_BYTES = 2**16
_MAX_CHECKSUM_BYTES = 2**25  # per job, divided among its files


def get_file_signature(name: str | Path) -> Signature:
    """Return the size and timestamps, or a remote file's validators. A random value if neither is available."""
    name = os.fspath(name)
    if is_object_url(name) and has_object_client():
        with suppress(ReadError):
            if info := fetch_object_info(name):
                return info.size, info.etag
    if url := re.search(r"https?://.*", name):
        from tsdehaze.raster.io.http import fetch_signature

        return fetch_signature(url[0]) or (secrets.token_hex(8),)
    try:
        status = os.stat(_find_local_file(name))  # noqa: PTH116 (pathlib is too slow for an archive)
    except OSError:
        return (secrets.token_hex(8),)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_input_signatures(names: Sequence[str]) -> dict[str, Signature | None]:
    """Return, by name, the identity of each input of a resumable job. None if it cannot be determined.

    A checksum of sampled content replaces ctime, which also changes when a file is renamed or its mode is set.
    """
    chunk_count = max(_MAX_CHECKSUM_BYTES // _CHUNK_BYTES // max(len(names), 1), 1)
    return {name: _compute_input_signature(name, chunk_count) for name in names}


def describe_contents(signatures: dict[str, Signature | None]) -> list[Signature]:
    """Return the parts of the `compute_input_signatures` result that depend on neither paths nor timestamps."""
    return [
        ()
        if not signature or Path(name).is_dir()
        else signature[1:2]
        if is_virtual_path(name)
        else signature[1::2]
        for name, signature in signatures.items()
    ]


def check_inputs_unchanged(signatures: dict[str, Signature | None]) -> None:
    for name, signature in compute_input_signatures(list(signatures)).items():
        if None not in (signature, signatures[name]) and signature != signatures[name]:
            raise InputError(
                f"{name} changed while it was being read; rerun when it is no longer written to."
            )


def _compute_input_signature(name: str, chunk_count: int) -> Signature | None:
    signature = get_file_signature(name)
    if len(signature) == 1:
        return None
    if is_virtual_path(name):
        return redact_path(name), *signature
    if (checksum := compute_sample_checksum(name, chunk_count, _CHUNK_BYTES)) is None:
        return (os.path.realpath(name), *signature) if Path(name).is_dir() else None
    return os.path.realpath(name), *signature[:2], checksum


def compute_sample_checksum(name: str, chunk_count: int, chunk_bytes: int) -> int | None:
    """Return the CRC-32 of up to `chunk_count` evenly spaced chunks, or None if `name` is not a readable file."""
    checksum = 0
    try:
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is too slow for large batches)
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, max(-(-size // chunk_count), chunk_bytes)):
                file.seek(offset)
                checksum = crc32(file.read(chunk_bytes), checksum)
    except OSError:
        return None
    return checksum


def find_archive(name: str) -> str | None:
    """Return the local archive that a `/vsizip/`, `/vsitar/`, `/vsigzip/` or `zip://` path refers to."""
    if match := re.match(r"/vsi(?:zip|tar|gzip)/|(?:zip|tar|gzip)(?:\+file)?://", name):
        member = Path(re.sub("[{}]", "", name[match.end() :]).replace("!", "/"))
        return next((str(path) for path in (member, *member.parents) if path.is_file()), None)
    return None


def _find_local_file(name: str) -> str:
    return (find_archive(name) or name) if is_virtual_path(name) else name
