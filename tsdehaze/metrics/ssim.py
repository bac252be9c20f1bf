"""Structural similarity (Wang et al. 2004) at full resolution, with a Gaussian window."""

import cv2
import numpy as np

from tsdehaze.metrics.masks import find_valid_windows

SSIM_RADIUS = 5
_SIGMA = 1.5


def compute_ssim(result: np.ndarray, reference: np.ndarray, valid: np.ndarray | None = None) -> float:
    """Average over the bands of (3, H, W) uint8 images, and over the windows that are entirely `valid`."""
    ssim_maps = map(_compute_ssim_map, result, reference)
    mask = find_valid_windows(valid, SSIM_RADIUS)
    return float(np.mean([ssim_map.mean(dtype=float, where=mask) for ssim_map in ssim_maps]))


def _compute_ssim_map(result: np.ndarray, reference: np.ndarray) -> np.ndarray:
    # Centring the values limits float32 cancellation in the variances.
    x, y = (band / np.float32(255) - 0.5 for band in (result, reference))
    x, y, squares, product = map(_compute_local_mean, (x, y, x * x + y * y, x * y))
    structure = (2 * (product - x * y) + 0.03**2) / (squares - x * x - y * y + 0.03**2)
    x, y = x + 0.5, y + 0.5
    return structure * (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)


def _compute_local_mean(values: np.ndarray) -> np.ndarray:
    interior = slice(SSIM_RADIUS, -SSIM_RADIUS)
    return cv2.GaussianBlur(values, (2 * SSIM_RADIUS + 1,) * 2, _SIGMA)[interior, interior]
