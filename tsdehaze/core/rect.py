"""Rectangles of pixels or cells."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from statistics import median_high
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class Rect(NamedTuple):
    """Half-open ranges of rows (`top`, `bottom`) and columns (`left`, `right`). Coordinates may be negative."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_size(cls, height: int, width: int, top: int = 0, left: int = 0) -> Rect:
        return cls(top, left, top + height, left + width)

    @property
    def height(self) -> int:
        return max(self.bottom - self.top, 0)

    @property
    def width(self) -> int:
        return max(self.right - self.left, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def name(self) -> str:
        """The coordinates as a string, for file names and store keys."""
        return "_".join(map(str, self))

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each (row, column) of `points` is inside."""
        return ((points >= self[:2]) & (points < self[2:])).all(1)

    def intersect(self, other: Rect) -> Rect:
        return Rect(
            max(self.top, other.top),
            max(self.left, other.left),
            min(self.bottom, other.bottom),
            min(self.right, other.right),
        )

    def clamp_to(self, outer: Rect) -> Rect:
        """Clamp each edge to `outer`. The result has at least one row and one column."""
        top, left = (
            min(max(self.top, outer.top), outer.bottom - 1),
            min(max(self.left, outer.left), outer.right - 1),
        )
        return Rect(
            top,
            left,
            max(min(self.bottom, outer.bottom), top + 1),
            max(min(self.right, outer.right), left + 1),
        )

    def union(self, other: Rect) -> Rect:
        return Rect(
            min(self.top, other.top),
            min(self.left, other.left),
            max(self.bottom, other.bottom),
            max(self.right, other.right),
        )

    def subtract(self, other: Rect) -> list[Rect]:
        """Return up to four disjoint rectangles that cover the area outside `other`."""
        intersection = self.intersect(other)
        if not intersection.area:
            return [self]
        parts = (
            self._replace(bottom=intersection.top),
            intersection._replace(left=self.left, right=intersection.left),
            intersection._replace(left=intersection.right, right=self.right),
            self._replace(top=intersection.bottom),
        )
        return [part for part in parts if part.area]

    def pad(self, margin: int) -> Rect:
        return Rect(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def translate(self, row_offset: int, column_offset: int) -> Rect:
        return Rect(
            self.top + row_offset,
            self.left + column_offset,
            self.bottom + row_offset,
            self.right + column_offset,
        )

    def scale_down(self, factor: int) -> Rect:
        """Divide the coordinates by `factor`, rounding outwards."""
        return Rect(
            self.top // factor, self.left // factor, -(-self.bottom // factor), -(-self.right // factor)
        )

    def count_overview_levels(self, tile_size: int) -> int:
        """Return the number of 2x reductions after which the rectangle fits one tile of `tile_size`."""
        return (-(-max(self.shape) // tile_size) - 1).bit_length()

    def transpose(self) -> Rect:
        return Rect(self.left, self.top, self.right, self.bottom)

    def scale_up(self, factor: int) -> Rect:
        return Rect(*(edge * factor for edge in self))

    def to_slices(self, outer: Rect) -> tuple[slice, slice]:
        """Return the index of this rectangle in an array that covers `outer`."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.height), slice(left, left + self.width)

    def iter_grid_tiles(self, height: int, width: int | None = None) -> Iterator[Rect]:
        """Yield the intersecting tiles of a grid aligned to the origin, in row-major order."""
        width = width or height
        if self.area:
            for top in range(self.top // height * height, self.bottom, height):
                for left in range(self.left // width * width, self.right, width):
                    yield Rect.from_size(height, width, top, left)

    def split_on_grid(self, height: int, width: int | None = None) -> Iterator[Rect]:
        """Yield the tiles of `iter_grid_tiles`, clipped to this rectangle."""
        return (self.intersect(tile) for tile in self.iter_grid_tiles(height, width))


class RectIndex:
    """A spatial hash for intersection queries on many rectangles."""

    def __init__(self, rects: Sequence[Rect]) -> None:
        self.rects = rects
        self._bucket_shape = (
            median_high([rect.height for rect in rects] or [1]) or 1,
            median_high([rect.width for rect in rects] or [1]) or 1,
        )
        self._bounds = reduce(Rect.union, rects) if rects else Rect(0, 0, 0, 0)
        # A few huge rectangles among many small ones must not fill millions of buckets.
        while (
            sum(rect.area for rect in rects) > 16 * len(rects) * self._bucket_shape[0] * self._bucket_shape[1]
        ):
            self._bucket_shape = (2 * self._bucket_shape[0], 2 * self._bucket_shape[1])
        self._buckets: dict[Rect, list[int]] = {}
        for index, rect in enumerate(rects):
            for tile in rect.iter_grid_tiles(*self._bucket_shape):
                self._buckets.setdefault(tile, []).append(index)

    def find_intersecting(self, rect: Rect) -> list[int]:
        """Return the indices of the rectangles that intersect `rect`, in ascending order."""
        tiles = rect.intersect(self._bounds).iter_grid_tiles(*self._bucket_shape)
        candidates = {index for tile in tiles for index in self._buckets.get(tile, ())}
        return sorted(index for index in candidates if self.rects[index].intersect(rect).area)
