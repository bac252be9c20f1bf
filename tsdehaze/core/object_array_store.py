"""An `ArrayStore` in object storage, for cluster workers that share no file system."""

import io
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.errors import ReadError
from tsdehaze.core.object_storage import (
    ObjectInfo,
    delete_prefix,
    fetch_object_info,
    read_object,
    upload_object,
)


@dataclass(frozen=True)
class ObjectArrayStore(ArrayStore):
    """One `.npy` object per key. Each process caches the arrays that it read last, by ETag."""

    prefix: str

    def put(self, key: str, array: np.ndarray) -> None:
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        upload_object(f"{self.prefix}/{key}", buffer.getvalue())

    def get(self, key: str) -> np.ndarray:
        return _load_array(url := f"{self.prefix}/{key}", fetch_object_info(url))

    def contains_key(self, key: str) -> bool:
        return fetch_object_info(f"{self.prefix}/{key}") is not None

    def create_substore(self, name: str) -> "ObjectArrayStore":
        return ObjectArrayStore(f"{self.prefix}/{name}.d")

    def delete_all(self) -> None:
        delete_prefix(self.prefix)


@lru_cache(maxsize=64)
def _load_array(url: str, info: ObjectInfo | None) -> np.ndarray:
    if (content := read_object(url)) is None:
        raise ReadError(
            f"{url} was deleted during the job; run one job at a time with this --out and --shard."
        )
    array = np.load(io.BytesIO(content), allow_pickle=False)
    array.flags.writeable = False
    return array
