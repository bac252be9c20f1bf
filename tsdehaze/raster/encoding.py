"""Infers undeclared fill, offsets and reversed band order from a pixel sample of data wider than 8 bits."""

from dataclasses import replace

import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.bands import BandOrderError
from tsdehaze.raster.products.identification import LANDSAT_LEVEL_1, LANDSAT_LEVEL_2, SENTINEL_2
from tsdehaze.raster.profile import Calibration, Raster, RasterProfile
from tsdehaze.raster.value_range import ValueRange, choose_value_range

_MAX_FULL_READ_PIXELS = 2**20
_WINDOW_SIZE = 128
_SAMPLE_SIZE = 2**16
_MIN_SAMPLE_SIZE = 256  # for conclusions from percentiles
_FLOOR_PERCENTILE = 0.1
# Exclusive bounds. Conventional fill values (-9999, -32768, -3.4e38, 9.97e36) lie outside, and imagery inside.
_PLAUSIBLE_RANGE = (-9998.5, 1e19)
_POSITIVE_FILL_VALUES = (9999, 32767, 65535, 99999, 2**31 - 1, 2**31, 2**32 - 1)
_MIN_SATELLITE_RESOLUTION = 5  # metres
# Each product, with the interval in which the floor of the darkest colour band lies in scenes of it.
_OFFSET_PRODUCTS: tuple[tuple[str, Calibration, tuple[int, int]], ...] = (
    ("Sentinel-2 from 2022 on", SENTINEL_2, (900, 1350)),
    ("Landsat 8 or 9 Level 1", LANDSAT_LEVEL_1, (4900, 8000)),
    ("Landsat Level 2", LANDSAT_LEVEL_2, (6300, 9000)),
)


def read_sample(raster: Raster, grid_size: int = 5) -> np.ndarray:
    """Valid pixels as (pixel, band), from a grid of windows that includes the corners and edges.

    Windows are at full resolution because overviews blend fill with imagery and lose the darkest pixels.
    """
    bounds = raster.profile.bounds
    windows = [bounds]
    if bounds.area > _MAX_FULL_READ_PIXELS:
        tops, lefts = (
            np.unique(np.linspace(0, max(length - _WINDOW_SIZE, 0), grid_size, dtype=int)).tolist()
            for length in bounds.shape
        )
        windows = [
            Rect.from_size(_WINDOW_SIZE, _WINDOW_SIZE, top, left).intersect(bounds)
            for top in tops
            for left in lefts
        ]
    step = max(int((sum(window.area for window in windows) / _SAMPLE_SIZE) ** 0.5), 1)
    blocks = (raster.read(window).get_view((slice(None, None, step),) * 2) for window in windows)
    return np.concatenate(
        [pixels.reshape(-1, pixels.shape[2]) if valid is None else pixels[valid] for pixels, valid in blocks]
    )


def infer_encoding(
    profile: RasterProfile, sample: np.ndarray, *, detect_fill: bool, resolution: float | None
) -> tuple[RasterProfile, np.ndarray]:
    """Return `profile` with its fill value and offset resolved, and the float64 imagery pixels of `sample`."""
    sample = sample.astype(np.float64)
    if detect_fill:
        profile, is_fill = _detect_fill(profile, sample[:, profile.colour_bands])
        sample = sample[~is_fill]
    colour = sample[:, profile.colour_bands]
    sample = sample[~((colour == 0).all(axis=1) | (colour == profile.limits[1]).all(axis=1))]  # collars
    if len(sample) < _MIN_SAMPLE_SIZE:
        return profile, sample[:0]
    colour = sample[:, profile.colour_bands]
    if profile.calibration:
        # Exports that have the offset subtracted often keep the product's name and tags.
        if np.percentile(colour, 10, axis=0).min() < 0.7 * profile.calibration.black_level:
            profile = replace(profile, calibration=None)
    elif profile.units[profile.colour_bands[0]] == (1, 0) and not profile.nbits:
        profile = replace(profile, candidate_ranges=_list_candidate_ranges(profile, sample, resolution))
    return profile, sample


def _detect_fill(profile: RasterProfile, colour: np.ndarray) -> tuple[RasterProfile, np.ndarray]:
    """Set `valid_range`, and `nodata` if it is unset. Also return which pixels of `colour` are fill."""
    is_outlier = (colour <= _PLAUSIBLE_RANGE[0]) | (colour >= _PLAUSIBLE_RANGE[1])
    low, high = _PLAUSIBLE_RANGE
    if (
        np.unique(colour[is_outlier]).size > 4
        or ((colour > low) & (colour < low / 2)).sum() > colour.size / 100
    ):
        low, high, is_outlier = -np.inf, np.inf, np.zeros_like(is_outlier)  # the data use this range
    is_fill = is_outlier.any(axis=1)
    fill_value = _find_mode(colour[is_outlier])
    if (constant := _find_isolated_constant(colour[~is_fill])) is not None:
        is_fill |= (colour == constant).any(axis=1)
        if fill_value is None and profile.nodata is None:
            fill_value = constant
        else:  # the nodata value is already in use
            margin = abs(constant) * 1e-6
            low, high = (constant + margin, high) if constant < 0 else (low, constant - margin)
    if np.isfinite(high) and (low > profile.limits[0] or high < profile.limits[1]):
        profile = replace(profile, valid_range=(low, high))
    if profile.nodata is None and fill_value is not None:
        profile = replace(profile, nodata=fill_value, is_nodata_inferred=True)
    return profile, is_fill


def _find_mode(values: np.ndarray) -> float | None:
    levels, counts = np.unique(values, return_counts=True)
    return float(levels[counts.argmax()]) if levels.size else None


def _find_isolated_constant(colour: np.ndarray) -> float | None:
    """A value that fills all bands of many pixels and that imagery does not approach, as it does a clipping limit."""
    constants = colour[(colour == colour[:, :1]).all(axis=1), 0]
    for value in (
        _find_mode(constants[constants < 0]),
        _find_mode(constants[np.isin(constants, _POSITIVE_FILL_VALUES)]),
    ):
        if value is None or (count := int((constants == value).sum())) < max(4, len(colour) / 2000):
            continue
        others = colour[(colour != value).all(axis=1) & colour.any(axis=1)]
        if value > 0:
            if others.size and np.percentile(others, 99.9) < 0.75 * value:
                return value
        else:
            radius = max(-value / 2, 2 if (colour == colour.round()).all() else 0)
            if (np.abs(others - value) <= radius).all(axis=1).sum() < count / 10:
                return value
    return None


def _list_candidate_ranges(
    profile: RasterProfile, sample: np.ndarray, resolution: float | None
) -> tuple[tuple[str, ValueRange], ...]:
    """The value range under each interpretation, if the floor of the values may be a product's offset.

    Haze raises the floor too, so the floor must be at a known offset: within a wide interval where the resolution
    or the histogram is a satellite scene's, and otherwise almost exactly, in every colour band.
    """
    colour = sample[:, profile.colour_bands]
    levels = np.unique(colour)
    if len(levels) <= 256 and (len(levels) < 8 or np.median(np.diff(levels)) > 1):  # scaled from 8 bits
        return ()
    floors = np.percentile(colour, _FLOOR_PERCENTILE, axis=0)
    floor, median = floors.min(), np.median(colour)
    has_long_tail = levels[-1] - median > 3.2 * (median - floor)
    is_satellite = has_long_tail if resolution is None else resolution >= _MIN_SATELLITE_RESOLUTION
    candidates = []
    for label, (_, black), (low, high) in _OFFSET_PRODUCTS:
        is_exact = 0.98 * black <= floor <= 1.015 * black and floors.max() <= 1.06 * black
        is_near = is_satellite and low <= floor <= high
        if black == SENTINEL_2.black_level:
            # Real haze reaches this level, but it raises blue far more than red.
            is_near &= floors[-1] - floors[0] < 200 if len(floors) == 3 else floor <= 1.2 * black
            if (
                is_satellite and sample.shape[1] >= 10
            ):  # a full stack has infrared bands that haze does not raise
                is_exact |= (
                    0.98 * black <= np.percentile(sample, _FLOOR_PERCENTILE, axis=0).min() <= 1.06 * black
                )
        if is_exact or is_near:
            candidates.append((label, choose_value_range(colour, black_level=black)))
    return (*candidates, ("data without an offset", choose_value_range(colour))) if candidates else ()


def check_offset_declared(name: str, profile: RasterProfile) -> None:
    if profile.candidate_ranges:
        options = ", or ".join(
            f"--range {value_range.black:.0f},{value_range.white:.0f} for {label}"
            for label, value_range in profile.candidate_ranges
        )
        raise InputError(
            f"{name} has values that suggest an undeclared offset, which would be removed as haze; "
            f"give {options}."
        )


def check_band_order(name: str, profile: RasterProfile, sample: np.ndarray) -> None:
    """Reject colour bands whose "red" has the additive path radiance that the atmosphere gives to blue."""
    if len(profile.colour_bands) != 3 or not len(sample):
        return
    scale, offset = profile.units[profile.colour_bands[0]]
    floors, medians, highs = np.percentile(
        sample + offset / (scale or 1), (_FLOOR_PERCENTILE, 50, 99), axis=0
    )
    red, green, blue = profile.colour_bands
    if not (
        floors[red] > floors[green] > floors[blue] > 0
        and floors[red] > max(1.3 * floors[blue], medians[red] / 2)
    ):
        return
    # Red terrain is as red in its highlights as in its shadows, and brighter still in near infrared.
    shadow_excess = floors[red] / floors[blue] / (highs[red] / highs[blue])
    has_dark_infrared = (
        len(floors) > 3 and 3 not in (*profile.colour_bands, profile.alpha_band) and floors[3] < floors[red]
    )
    if shadow_excess > (1.1 if has_dark_infrared else 1.45):
        stated, reverse = (
            ",".join(str(index + 1) for index in profile.colour_bands[::step]) for step in (1, -1)
        )
        raise BandOrderError(
            f"{name} would be read with bands {stated} as red, green and blue, but its values suggest blue first; "
            f"give --bands {reverse} if so, or --bands {stated} if not."
        )
