"""Detecting that an input, or any file that it is read from, has changed."""

from collections.abc import Iterable

from tsdehaze.core.errors import InputError, ReadError
from tsdehaze.raster.io.signature import Signature, get_file_signature

type FileSignatures = tuple[tuple[str, Signature], ...]


def compute_signatures(paths: Iterable[str]) -> FileSignatures:
    return tuple((path, get_file_signature(path)) for path in paths)


def check_signatures(signatures: FileSignatures) -> None:
    """Raise InputError if a file has changed. A signature of one element is random, so it is not compared."""
    for path, expected in signatures:
        if len(expected) > 1 and (actual := get_file_signature(path)) != expected:
            if len(actual) == 1:
                raise ReadError(f"{path} became unavailable during the batch; restore it and rerun.")
            raise InputError(f"{path} changed during the batch; rerun when it is no longer written to.")
