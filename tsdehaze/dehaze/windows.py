"""Positions and blend weights of the network's windows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product

import numpy as np

from tsdehaze.core.rect import Rect


@dataclass(frozen=True)
class WindowGrid:
    """Square windows of `window_size` units, `stride` apart, on a grid aligned to the origin.

    The cores (central squares of `stride` units) tile the plane. A window is run only if its core has valid data,
    so that no estimate rests on a narrow strip at a window's edge.
    """

    window_size: int
    stride: int
    extent: Rect  # of the raster, in global coordinates
    tolerance: int = 0  # by which `extent` may exceed `window_size` and still use a single window

    @property
    def is_single_window(self) -> bool:
        return self._fits_single_window(max(self.extent.shape))

    def get_core(self, window: Rect) -> Rect:
        top, bottom = self._get_core_span(window.top, self.extent.top, self.extent.bottom)
        left, right = self._get_core_span(window.left, self.extent.left, self.extent.right)
        return Rect(top, left, bottom, right)

    def find_intersecting(self, rect: Rect) -> list[Rect]:
        """Return the windows that intersect `rect`, in row-major order."""
        rows = self._list_starts(self.extent.top, self.extent.bottom, rect.top, rect.bottom)
        columns = self._list_starts(self.extent.left, self.extent.right, rect.left, rect.right)
        return [
            Rect.from_size(self.window_size, self.window_size, top, left)
            for top, left in product(rows, columns)
        ]

    def select_windows(self, pixel_rects: Iterable[Rect], cell_size: int, margin: int) -> list[Rect]:
        """Return the sorted windows within `margin` cells of `pixel_rects`, for a grid in units of cells."""
        rects = (rect.scale_down(cell_size).pad(margin) for rect in pixel_rects)
        return sorted({window for rect in rects for window in self.find_intersecting(rect)})

    @property
    def covered_rect(self) -> Rect:
        """The bounding rectangle of all windows."""
        top, left, bottom, right = self.extent
        corners = (Rect(top, left, top + 2, left + 2), Rect(bottom - 2, right - 2, bottom, right))
        return reduce(Rect.union, (window for corner in corners for window in self.find_intersecting(corner)))

    def _fits_single_window(self, length: int) -> bool:
        return length <= self.window_size + self.tolerance

    def _get_core_span(self, start: int, low: int, high: int) -> tuple[int, int]:
        if self._fits_single_window(high - low):
            return max(low, start), min(high, start + self.window_size)
        core_start = start + (self.window_size - self.stride) // 2
        return core_start, core_start + self.stride

    def _list_starts(self, low: int, high: int, first: int, end: int) -> list[int]:
        if self._fits_single_window(high - low):  # a single centred window
            starts = range(low - (self.window_size - (high - low)) // 2, high, 2 * self.window_size)
        else:
            margin = (self.window_size - self.stride) // 2
            lowest = max(low, first - self.window_size) // self.stride * self.stride
            starts = range(lowest - margin, min(high, end + self.window_size) - margin, self.stride)
        return [start for start in starts if first - self.window_size < start < end]

    def compute_normalised_weights(self, window: Rect) -> np.ndarray:
        """Return `weights`, renormalised to sum to one where the edge of `extent` leaves fewer windows."""
        total = np.zeros(window.shape, np.float32)
        for other in self.find_intersecting(window):
            intersection = other.intersect(window)
            total[intersection.to_slices(window)] += self.weights[intersection.to_slices(other)]
        return self.weights / total

    @property
    def weights(self) -> np.ndarray:
        """Positive (window_size, window_size) blend weights, which sum to one across overlapping windows."""
        return _compute_weights(self.window_size, self.stride)


@cache
def _compute_weights(window_size: int, stride: int) -> np.ndarray:
    edge_distance = np.minimum(np.arange(window_size), np.arange(window_size)[::-1]) + 0.5
    ramp_length = max(min(window_size - stride, window_size // 2), 1)
    ramp = np.sin(np.minimum(edge_distance / ramp_length, 1) * np.pi / 2) ** 2
    ramp /= np.bincount(np.arange(window_size) % stride, ramp)[np.arange(window_size) % stride]
    return np.outer(ramp, ramp).astype(np.float32)
