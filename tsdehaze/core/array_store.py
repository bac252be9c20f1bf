"""Key-value stores for the arrays and JSON checkpoints that tasks share and a resumed job reuses."""

import json
import mmap
import shutil
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from isal.isal_zlib import crc32

from tsdehaze.core.files import replace_atomically, translate_os_errors

_HEADER = struct.Struct("<8sII6q")  # dtype, CRC-32, ndim, shape


class ArrayStore(Protocol):
    def put(self, key: str, array: np.ndarray) -> None: ...

    def get(self, key: str) -> np.ndarray:
        """Return the array, which the caller must not modify."""

    def contains_key(self, key: str) -> bool: ...

    def create_substore(self, name: str) -> "ArrayStore":
        """Return a nested store with a separate key namespace."""

    def delete_all(self) -> None: ...

    def save_checkpoint(self, key: str, state: object) -> None:
        """Store the JSON-serialisable `state`. Checkpoints and arrays share one key namespace."""
        self.put(key, np.frombuffer(json.dumps(state).encode(), np.uint8))

    def load_checkpoint(self, key: str) -> Any:
        """Return the state saved under `key`, or None if it is missing or corrupt."""
        return json.loads(self.get(key).tobytes()) if self.contains_key(key) else None


@dataclass(frozen=True)
class MemoryArrayStore(ArrayStore):
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    substores: dict[str, "MemoryArrayStore"] = field(default_factory=dict)

    def put(self, key: str, array: np.ndarray) -> None:
        self.arrays[key] = array

    def get(self, key: str) -> np.ndarray:
        return self.arrays[key]

    def contains_key(self, key: str) -> bool:
        return key in self.arrays

    def create_substore(self, name: str) -> "MemoryArrayStore":
        return self.substores.setdefault(name, MemoryArrayStore())

    def delete_all(self) -> None:
        self.arrays.clear()
        self.substores.clear()


@dataclass(frozen=True)
class DirectoryArrayStore(ArrayStore):
    """One file per key: `_HEADER`, then the data. `.npy` files are ten times slower to memory-map.

    Files are not synced to disk; `contains_key` verifies the checksum to detect damage from a power failure.
    """

    directory: Path

    def put(self, key: str, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        shape = (*array.shape, 0, 0, 0, 0, 0, 0)[:6]
        with replace_atomically(self.directory / key) as partial, partial.open("wb") as file:
            file.write(_HEADER.pack(array.dtype.str.encode(), crc32(data), array.ndim, *shape))
            file.write(data)

    def get(self, key: str) -> np.ndarray:
        content = self._map_file(key)
        dtype, _, ndim, *shape = _HEADER.unpack_from(content)
        return np.ndarray(shape[:ndim], dtype.rstrip(b"\0").decode(), content, _HEADER.size)

    def contains_key(self, key: str) -> bool:
        try:
            content = self._map_file(key)
            dtype, checksum, *_ = _HEADER.unpack_from(content)
        except (FileNotFoundError, ValueError, struct.error):
            return False
        return any(dtype) and crc32(memoryview(content)[_HEADER.size :]) == checksum

    def _map_file(self, key: str) -> mmap.mmap:
        with open(f"{self.directory}/{key}", "rb", buffering=0) as file:  # noqa: PTH123 (pathlib doubles the time)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def remove(self, key: str) -> None:
        (self.directory / key).unlink(missing_ok=True)

    def create_substore(self, name: str) -> "DirectoryArrayStore":
        with translate_os_errors(self.directory):
            (self.directory / name).mkdir(exist_ok=True)
        return DirectoryArrayStore(self.directory / name)

    def delete_all(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
