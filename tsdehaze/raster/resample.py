"""Downsampling and filling of blocks, such that invalid pixels never affect valid ones."""

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.pixel_ops import (
    avoid_nodata_value,
    copy_masked_pixels,
    get_working_dtype,
    round_to_dtype,
    select_bands,
)
from tsdehaze.raster.profile import Block, RasterProfile


def downsample_block(block: Block, profile: RasterProfile) -> Block:
    """Average the valid pixels of each 2x2 group. An odd last row or column forms groups by itself."""
    pixels, valid = block
    if block.is_empty:
        return profile.create_empty_block(_get_downsampled_bounds(block))
    if valid is None:
        means = average_2x2(
            pixels if pixels.dtype in ("uint8", "uint16", "int16") else _convert_to_float(pixels)
        )
        means = means if means.dtype == pixels.dtype else round_to_dtype(means, profile)
        avoid_nodata_value(means, profile)
        return Block(means)
    visible = np.zeros_like(pixels)
    copy_masked_pixels(visible, pixels, valid)
    valid_fraction = average_2x2(valid.astype(np.float32)[..., None])
    totals = average_2x2(_convert_to_float(visible))
    quotients = totals / np.maximum(valid_fraction, np.float32(0.25))
    if profile.alpha_band is not None:  # alpha, unlike colour, is averaged over invalid pixels too
        quotients[..., profile.alpha_band] = np.ceil(totals[..., profile.alpha_band])
    means = round_to_dtype(quotients, profile)
    avoid_nodata_value(means, profile)
    covered = valid_fraction[..., 0] > 0
    copy_masked_pixels(means, profile.create_empty_block(_get_downsampled_bounds(block)).pixels, ~covered)
    return Block(means, None if covered.all() else covered)


def fill_nearest_valid(block: Block, profile: RasterProfile) -> np.ndarray:
    """Return the pixels with each invalid one set to the nearest valid colour, for lossy codecs."""
    if block.valid is None or block.is_empty:
        return block.pixels
    rows, columns = find_nearest_valid(block.valid)
    filled = block.pixels[rows, columns]
    if profile.alpha_band is not None:
        filled[..., profile.alpha_band] = block.pixels[..., profile.alpha_band]
    return filled


def find_nearest_valid(valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column of the nearest valid position for each position. `valid` must not be all False."""
    _, raw_labels = cv2.distanceTransformWithLabels(
        (~valid).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    labels = np.asarray(raw_labels, np.int32)
    positions = np.zeros(labels.max() + 1, np.int32)
    positions[labels[valid]] = np.flatnonzero(valid)
    return np.divmod(positions.take(labels), valid.shape[1])


def compute_reflection_indices(valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices that fill invalid positions by reflecting the valid area.

    A network interprets black, blur or streaks as evidence about haze; a reflection has realistic statistics.
    """
    positions: np.ndarray = np.indices(valid.shape)
    indices, is_filled = positions.copy(), valid.copy()
    last = np.array(valid.shape)[:, None, None] - 1
    while not is_filled.all():
        nearest = np.stack(find_nearest_valid(is_filled))
        reflected = np.clip(2 * nearest - positions - np.sign(nearest - positions), 0, last)
        is_reflection_filled = is_filled[reflected[0], reflected[1]]
        if (is_reflection_filled & ~is_filled).any():
            newly_filled = is_reflection_filled & ~is_filled
        else:
            reflected, newly_filled = nearest, ~is_filled
        indices[:, newly_filled] = indices[:, reflected[0][newly_filled], reflected[1][newly_filled]]
        is_filled |= newly_filled
    return indices[0], indices[1]


def _convert_to_float(pixels: np.ndarray) -> np.ndarray:
    return pixels.astype(get_working_dtype(pixels.dtype), copy=False)


def _get_downsampled_bounds(block: Block) -> Rect:
    return Rect.from_size(*block.pixels.shape[:2]).scale_down(2)


def average_2x2(pixels: np.ndarray) -> np.ndarray:
    height, width, band_count = pixels.shape
    if band_count > 4:  # OpenCV's limit for area averaging
        groups = [range(first, min(first + 4, band_count)) for first in range(0, band_count, 4)]
        return np.concatenate([average_2x2(select_bands(pixels, group)) for group in groups], axis=2)
    if height % 2 or width % 2:
        pixels = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    size = ((width + 1) // 2, (height + 1) // 2)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).reshape(size[1], size[0], band_count)
