"""Restricting windowed metrics to valid pixels."""

import cv2
import numpy as np


def find_valid_windows(valid: np.ndarray | None, radius: int) -> np.ndarray | bool:
    """Mask the square windows of `radius` that contain only valid pixels, for use as NumPy's `where`.

    The result is `2 * radius` smaller than `valid` along both axes, or True if `valid` is None.
    """
    if valid is None:
        return True
    eroded = cv2.erode(valid.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8))
    return eroded[radius:-radius, radius:-radius] > 0
