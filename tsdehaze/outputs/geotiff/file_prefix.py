"""Inserting space at the start of a file without moving its data, which ext4 and XFS can do."""

import ctypes
import os
import sys
import tempfile
from pathlib import Path

PREFIX_ALIGNMENT = 4096  # bytes; the size must be a multiple of the file system's block size
_FALLOC_FL_INSERT_RANGE = 0x20


def insert_prefix(descriptor: int, size: int) -> None:
    offset, length = ctypes.c_int64(0), ctypes.c_int64(size)
    if ctypes.CDLL(None, use_errno=True).fallocate(descriptor, _FALLOC_FL_INSERT_RANGE, offset, length):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def can_insert_prefix(directory: Path) -> bool:
    if sys.platform != "linux":
        return False
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.truncate(PREFIX_ALIGNMENT)
            insert_prefix(file.fileno(), PREFIX_ALIGNMENT)
            return file.seek(0, os.SEEK_END) == 2 * PREFIX_ALIGNMENT
    except OSError:
        return False
