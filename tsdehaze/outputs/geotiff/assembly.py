"""Copying encoded tiles into the final file.

A COG's header and overviews come first, but their size is known last. Where the file system can insert space at the
start of a file, the full-resolution tiles are copied while later ones are encoded; elsewhere, at the end.

Each row of regions is deleted once it is copied, so the disk never holds the output twice and most regions never
leave the page cache. A checkpoint with a checksum lets a later run resume after the last such row.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal.isal_zlib import crc32

from tsdehaze.core.array_store import DirectoryArrayStore
from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import translate_os_errors
from tsdehaze.core.runner import Progress, ProgressCallback, ignore_progress
from tsdehaze.outputs.geotiff.file_prefix import can_insert_prefix, insert_prefix
from tsdehaze.outputs.geotiff.regions import ByteRange, Level, RowCallback

_CHECKPOINT_KEY = "copied"


@dataclass
class Assembly:
    """The `length` bytes after the first `prefix_size` hold `row_count` rows of full-resolution tiles."""

    array_store: DirectoryArrayStore
    row_count: int = 0
    prefix_size: int = 0  # of the header and the overviews; 0 until there is space for them
    length: int = 0
    checksum: int = 0

    @classmethod
    def from_checkpoint(cls, array_store: DirectoryArrayStore) -> "Assembly":
        actual = cls(array_store)
        if actual.path.exists() and actual.path.stat().st_nlink > 1:
            actual.path.unlink()  # a hard link to the published output, left by a kill during the commit
        if array_store.contains_key(_CHECKPOINT_KEY) and actual.path.exists():
            saved = cls(array_store, *array_store.get(_CHECKPOINT_KEY).tolist())
            if actual.path.stat().st_size == saved.length:  # stopped just before the prefix was inserted
                saved.prefix_size = 0
            with actual.path.open("rb") as file:
                file.seek(saved.prefix_size)
                while data := file.read(min(saved.length - actual.length, 2**22)):
                    actual._update_checksum(data)
            if (actual.length, actual.checksum) == (saved.length, saved.checksum):
                return saved
        return cls(array_store)

    @property
    def path(self) -> Path:
        return self.array_store.directory / "output.partial"

    @contextmanager
    def copy_in_background(self) -> Iterator[RowCallback]:
        """Yield a callback that copies the rows encoded so far, if the prefix can be inserted later."""
        pending: list[Future[None]] = []

        def copy_rows(level: Level, end_row: int) -> None:
            with translate_os_errors(self.path):
                if self.row_count < end_row and can_insert_prefix(self.array_store.directory):
                    self._copy_rows(level, end_row)

        def submit_rows(level: Level, end_row: int) -> None:
            if pending:
                pending.pop().result()
            pending.append(copy_pool.submit(copy_rows, level, end_row))

        with ThreadPoolExecutor(1) as copy_pool:
            yield submit_rows
            for future in pending:
                future.result()

    def write_file(self, header: bytes, levels: Sequence[Level], progress_callback: ProgressCallback) -> None:
        self._allocate_prefix(len(header) + sum(level.byte_count for level in levels[1:]))
        with self._open_file() as file:
            file.seek(0)
            file.write(header)
            for level in reversed(levels[1:]):
                file.writelines(_iter_contents(level, chain.from_iterable(level.byte_ranges)))
            _start_writeback(file.fileno())
        self._copy_rows(levels[0], len(levels[0].byte_ranges), progress_callback)

    def _allocate_prefix(self, size: int) -> None:
        if self.prefix_size not in (0, size):
            self.array_store.remove(_CHECKPOINT_KEY)
            raise OutputError(
                f"The TIFF header in {self.path} differs from the one generated now "
                "(different GDAL version?); rerun to rebuild it."
            )
        if self.row_count and not self.prefix_size:
            with self._open_file() as file:
                self.prefix_size = size
                self._save_checkpoint()
                insert_prefix(file.fileno(), size)
        self.prefix_size = size

    def _open_file(self) -> BinaryIO:
        """Return the file, truncated to its verified content and positioned at the end."""
        self.path.touch()
        file = self.path.open("r+b")
        file.truncate(file.seek(self.prefix_size + self.length))
        return file

    def _copy_rows(
        self, level: Level, end_row: int, progress_callback: ProgressCallback = ignore_progress
    ) -> None:
        # Deleting a region that reached the disk takes as long as copying it, so the two overlap.
        with self._open_file() as file, ThreadPoolExecutor(4) as deletion_pool:
            deletions: Iterable[None] = ()
            for _, group in groupby(level.byte_ranges[self.row_count : end_row], lambda row: row[0].name):
                for row in (rows := list(group)):
                    file.writelines(map(self._update_checksum, _iter_contents(level, row)))
                self.row_count += len(rows)
                if self.row_count < len(level.byte_ranges):
                    file.flush()
                    deletion_pool.submit(_start_writeback, file.fileno())
                    self._save_checkpoint()
                    list(deletions)  # waiting for the previous row bounds the disk usage
                    deletions = deletion_pool.map(level.array_store.remove, [part.name for part in rows[0]])
                    progress_callback(Progress("assemble", self.row_count, len(level.byte_ranges)))

    def _save_checkpoint(self) -> None:
        state = self.row_count, self.prefix_size, self.length, self.checksum
        self.array_store.put(_CHECKPOINT_KEY, np.array(state, np.int64))

    def _update_checksum(self, data: bytes | memoryview) -> bytes | memoryview:
        self.length += len(data)
        self.checksum = crc32(data, self.checksum)
        return data


def _iter_contents(level: Level, byte_ranges: Iterable[ByteRange]) -> Iterator[memoryview]:
    return (level.array_store.get(name)[start:end].data for name, start, end in byte_ranges)


def _start_writeback(descriptor: int) -> None:
    """Start writing the file to disk, so that the final fsync has little to wait for."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
