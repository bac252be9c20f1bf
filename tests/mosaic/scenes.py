"""Multi-date mosaics of a known clear image."""

import cv2
import numpy as np

from tests.rasters import make_clear_image, make_offset_profile, write_raster

SIZE = 768
# (transmission, per-band exposure) of each date. The first is clear.
DATES = [(1.0, (1, 1, 1)), (0.6, (0.85, 0.9, 0.95)), (0.75, (1.1, 1.05, 1)), (0.55, (0.9, 0.85, 0.85))]


def make_scene(height=SIZE, width=SIZE, seed=0):
    """Slightly blurred, as adjacent pixels of real imagery are correlated."""
    return np.stack([cv2.GaussianBlur(band, (0, 0), 0.8) for band in make_clear_image(height, width, seed)])


def simulate_date(clear, index):
    transmission, exposure = DATES[index]
    hazy = (clear * transmission + 204 * (1 - transmission)) * np.array(exposure)[:, None, None]
    return hazy.round().clip(1, 254).astype(np.uint8)


def write_quadrants(directory, clear, overlap=0, convert=lambda pixels: pixels, **profile):
    """Write one date for each quadrant, each extended by `overlap` pixels, and return their paths."""
    middle, paths = clear.shape[1] // 2 - 3, []
    spans = (0, middle + overlap), (middle - overlap, clear.shape[1])
    for index in range(4):
        (top, bottom), (left, right) = spans[index // 2], spans[index % 2]
        pixels = convert(simulate_date(clear, index)[:, top:bottom, left:right])
        paths.append(
            write_raster(directory / f"{index}.tif", pixels, **make_offset_profile(top, left), **profile)
        )
    return paths


def compute_max_bias(result, clear, size=48):
    """Return the largest absolute mean error of any band in a square of `size` pixels."""
    error = result.astype(np.float32) - clear
    return max(np.abs(cv2.blur(band, (size, size))).max() for band in error)


def compute_column_step(result, clear, column):
    """Return the largest jump of the error across `column`, averaged over 64 rows."""
    error = result.astype(np.float32) - clear
    jumps = error[:, :, column + 2] - error[:, :, column - 3]
    return np.abs(cv2.blur(jumps, (64, 1))).max()
