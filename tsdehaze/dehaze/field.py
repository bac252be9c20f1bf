"""The haze field: for each cell, a per-band offset and gain that remove the haze, and their uncertainty."""

from typing import Protocol

import cv2
import numpy as np

from tsdehaze.core.rect import Rect

OFFSET, GAIN, LOG_SIGMA = slice(0, 3), slice(3, 6), 6
PLANE_COUNT = 7


class Field(Protocol):
    """For normalised values, clear = gain * hazy + offset. `LOG_SIGMA` is the log of the expected error."""

    def read(self, rect: Rect) -> np.ndarray:
        """Return float32 (plane, row, column) values for any `rect` of cells on the global grid."""


def create_identity_field(shape: tuple[int, int]) -> np.ndarray:
    field = np.zeros((PLANE_COUNT, *shape), np.float32)
    field[GAIN] = 1
    return field


def compute_veil(field: np.ndarray) -> np.ndarray:
    """Return the normalised value that a black surface has under the haze."""
    return -(field[OFFSET] / field[GAIN]).mean(axis=0)


def get_source_rect(rect: Rect, factor: int) -> Rect:
    """Return the coarse cells that `upsample_array` needs to fill `rect`."""
    return rect.pad(factor // 2).scale_down(factor) if factor > 1 else rect


def upsample_array(coarse: np.ndarray, rect: Rect, factor: int) -> np.ndarray:
    """Interpolate (row, column[, band]) values from the cell centres of `get_source_rect` to `rect`."""
    if factor == 1:
        return coarse
    covered = get_source_rect(rect, factor).scale_up(factor)
    fine = cv2.resize(coarse, (covered.width, covered.height), interpolation=cv2.INTER_LINEAR)
    return fine.reshape(*covered.shape, *coarse.shape[2:])[rect.to_slices(covered)]


def upsample_planes(planes: np.ndarray, rect: Rect, factor: int) -> np.ndarray:
    return planes if factor == 1 else np.stack([upsample_array(plane, rect, factor) for plane in planes])


def compute_opacity(field: np.ndarray) -> np.ndarray:
    """Return 1 - transmission, clipped to [0, 1]."""
    return (1 - 1 / field[GAIN].mean(axis=0)).clip(0, 1)
