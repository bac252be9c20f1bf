"""Detection of undeclared black or white fill, which is excluded from the estimate and left unchanged."""

from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.dehaze.statistics.cells import COUNT, MAX, MIN
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.pixel_ops import dilate_mask, match_value_range
from tsdehaze.raster.profile import RasterProfile

# Cells within this distance of a collar may contain fill or the ringing of a lossy codec.
COLLAR_RADIUS = 2
_TOLERANCE = 3.5 / 255
_MIN_VEIL = 0.17


class CollarDetector(NamedTuple):
    """`black` and `white` are the intervals of values that count as fill."""

    black: tuple[float, float]
    white: tuple[float, float]
    range_width: float

    @classmethod
    def from_profile(cls, profile: RasterProfile) -> "CollarDetector":
        value_range = profile.value_range
        tolerance = _TOLERANCE * value_range.width
        tolerance = tolerance if np.dtype(profile.dtype).kind == "f" else int(tolerance)
        # If the value range starts below zero, values near zero are ordinary data.
        black = (0, tolerance) if value_range.black >= 0 else (0, 0)
        white = value_range.white if value_range.saturates else profile.limits[1]
        return cls(black, (white - tolerance if value_range.saturates else white, white), value_range.width)

    def compute_pixel_mask(self, colour: np.ndarray) -> np.ndarray | None:
        """Return the fill mask of (row, column, band) pixels, or None. Isolated glints and specks are excluded."""
        masks = []
        if not colour.min() > self.black[1]:  # negated, so that a NaN minimum does not skip the test
            masks.append(match_value_range(colour, *self.black))
        if not colour.max() < self.white[0]:
            masks.append(match_value_range(colour, *self.white))
        fill = reduce(np.logical_or, masks) if masks else None
        if fill is None or not fill.any():
            return None
        return fill & dilate_mask(cv2.erode(fill.view(np.uint8), _create_kernel(2)).view(bool), CELL_SIZE)

    def compute_cell_mask(self, cells: np.ndarray) -> np.ndarray:
        """Return the cells to exclude: those in or next to a collar, and those with isolated fill pixels."""
        valid = cells[COUNT] > 0
        darkest, brightest = cells[MIN].min(axis=0), cells[MAX].max(axis=0)
        is_fill = np.zeros_like(valid)
        for low, high in (self.black, self.white):
            is_fill |= (darkest >= low) & (brightest <= high)
        excluded = dilate_mask(is_fill & valid, COLLAR_RADIUS)
        black = (cells[MIN].max(axis=0) <= 4 * self.black[1]) & (darkest >= 0)
        if black.any():
            # One black pixel would make a whole window appear haze-free. A real shadow has lighter shadow nearby; a
            # dead pixel, a label or a line along a seamline does not.
            neighbour_min = cv2.erode(np.where(black, np.inf, darkest), _create_kernel(COLLAR_RADIUS))
            excluded |= (
                black
                & (neighbour_min > _MIN_VEIL * self.range_width)
                & (neighbour_min < np.finfo(np.float32).max)
            )
        if not valid.all():  # a collar thinner than a cell
            excluded |= (black | (cells[MAX].min(axis=0) >= self.white[0])) & dilate_mask(~valid, 1)
        return excluded


def _create_kernel(radius: int) -> np.ndarray:
    return np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
