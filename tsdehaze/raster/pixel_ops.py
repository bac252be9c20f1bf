"""Operations on pixel arrays: band selection, validity masks, rounding and nodata avoidance."""

from collections.abc import Sequence

import cv2
import numpy as np

from tsdehaze.raster.profile import RasterProfile

_OPENCV_TYPES = frozenset(map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32", "float32", "float64")))


def select_bands(pixels: np.ndarray, bands: Sequence[int]) -> np.ndarray:
    """Return `bands` of (row, column, band) `pixels`: the array itself if all are selected, else a copy."""
    if tuple(bands) == tuple(range(pixels.shape[2])):
        return pixels
    selected = np.empty((*pixels.shape[:2], len(bands)), pixels.dtype)
    copy_bands(pixels, bands, selected, range(len(bands)))
    return selected


def copy_bands(
    source: np.ndarray, source_bands: Sequence[int], target: np.ndarray, target_bands: Sequence[int]
) -> None:
    # OpenCV is several times faster than NumPy here.
    if source.dtype in _OPENCV_TYPES and max(source.shape[2], target.shape[2]) <= 16:
        cv2.mixChannels(
            [source],
            [target],
            [band for pair in zip(source_bands, target_bands, strict=True) for band in pair],
        )
    else:
        target[..., list(target_bands)] = source[..., list(source_bands)]


def match_value_range(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the mask of pixels whose bands (at most four) are all within [`low`, `high`]."""
    if pixels.dtype in _OPENCV_TYPES:
        return cv2.inRange(pixels, (float(low),) * 4, (float(high),) * 4) != 0
    return np.logical_and.reduce((pixels >= low) & (pixels <= high), axis=2)


def copy_masked_pixels(target: np.ndarray, source: np.ndarray, where: np.ndarray) -> None:
    """Copy all bands from `source` to `target` where the (row, column) mask `where` is set."""
    if target.dtype in _OPENCV_TYPES and target.shape[2] <= 4:
        cv2.copyTo(source, where.view(np.uint8), target)
    else:
        np.copyto(target, source, where=where[..., None])


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def compute_valid_mask(
    pixels: np.ndarray, profile: RasterProfile, mask: np.ndarray | None = None
) -> np.ndarray | None:
    """Combine `mask` with alpha, nodata, NaN and `valid_range`. Return None if every pixel is valid."""
    masks = [] if mask is None else [mask != 0]
    if profile.alpha_band is not None:
        masks.append(pixels[..., profile.alpha_band] > 0)
    nodata = profile.nodata
    if pixels.dtype.kind == "f" or nodata is not None or profile.valid_range:
        colour = select_bands(pixels, profile.colour_bands)
        if pixels.dtype.kind == "f" and not (finite := np.isfinite(colour)).all():
            masks.append(match_value_range(finite.view(np.uint8), 1, 1))
        if profile.valid_range:
            low, high = profile.valid_range
            if not low <= float(colour.min()) <= float(colour.max()) <= high:  # also true with NaN
                masks.append(match_value_range(((colour >= low) & (colour <= high)).view(np.uint8), 1, 1))
        if nodata is not None and (is_nodata := colour == nodata).any():
            # A valid pixel can be 0 or 255 in one band, but is never a fill value such as -9999 in any band.
            if nodata == 0 or pixels.dtype == np.uint8:
                masks.append(~match_value_range(is_nodata.view(np.uint8), 1, 1))
            else:
                masks.append(match_value_range(is_nodata.view(np.uint8), 0, 0))
    valid = np.logical_and.reduce(masks) if len(masks) > 1 else masks[0] if masks else None
    return None if valid is None or valid.all() else valid


def get_working_dtype(dtype: str | np.dtype) -> np.dtype:
    """Return the floating-point type that represents every value of `dtype`."""
    return np.promote_types(dtype, np.float32)


def round_to_dtype(values: np.ndarray, profile: RasterProfile) -> np.ndarray:
    """Convert the floats in `values`, which may be overwritten, to `profile.dtype`."""
    if np.dtype(profile.dtype).kind != "f":
        np.rint(np.clip(values, *profile.limits, out=values), out=values)
    return values.astype(profile.dtype, copy=False)


def avoid_nodata_value(values: np.ndarray, profile: RasterProfile) -> None:
    """Replace every sample that equals nodata with the nearest value that GDAL reads as valid."""
    nodata = profile.nodata
    if nodata is None or not (is_nodata := values == nodata).any():
        return
    if values.dtype.kind == "f":
        step = max(abs(nodata) * 1e-5, float(np.finfo(np.float32).tiny))
    else:
        step = -1 if nodata >= profile.limits[1] else 1
    np.putmask(values, is_nodata, values.dtype.type(nodata + step))
