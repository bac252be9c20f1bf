"""A multi-plane array stored as possibly overlapping chunks in array stores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect, RectIndex


@dataclass(frozen=True)
class ChunkedArray:
    """Chunk i is a (plane, row, column) array that is stored under `keys[i]` and covers `index.rects[i]`."""

    keys: tuple[tuple[ArrayStore, str], ...]
    index: RectIndex

    @classmethod
    def from_store(cls, array_store: ArrayStore, chunk_rects: dict[str, Rect]) -> "ChunkedArray":
        return cls(tuple((array_store, key) for key in chunk_rects), RectIndex(list(chunk_rects.values())))

    @classmethod
    def concatenate(cls, parts: Sequence["ChunkedArray"]) -> "ChunkedArray":
        keys = tuple(key for part in parts for key in part.keys)
        return cls(keys, RectIndex([rect for part in parts for rect in part.index.rects]))

    def iter_chunks(self, rect: Rect) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
        """For each intersecting chunk, yield the index of the intersection in `rect` and its values."""
        for chunk_index in self.index.find_intersecting(rect):
            chunk_rect, (array_store, key) = self.index.rects[chunk_index], self.keys[chunk_index]
            intersection = chunk_rect.intersect(rect)
            yield intersection.to_slices(rect), array_store.get(key)[:, *intersection.to_slices(chunk_rect)]

    def sum_chunks(self, rect: Rect, plane_count: int) -> np.ndarray:
        """Return the sums of the first `plane_count` planes."""
        total = np.zeros((plane_count, *rect.shape), np.float32)
        for index, part in self.iter_chunks(rect):
            total[:, *index] += part[:plane_count]
        return total
