"""The value range: which raster values the network receives as black (0) and white (1).

The mapping is linear because haze is a gain and an offset in linear light. A correction of normalised values is
therefore also a gain and an offset in the raster's units, including outside the range.
"""

from dataclasses import dataclass

import numpy as np

# The value of white when 8-bit imagery is stored in a wider type, by a bit shift or by scaling.
_WIDENED_WHITES = (65535, 65280, 32767, 32640, 16383, 16320, 10000, 4095, 4080, 2047, 2040, 1023, 1020, 255)
_FULL_SCALES = (255, 1023, 2047, 4095, 16383, 65535)
_IMAGE_MEDIAN = 0.42
_MIN_IMAGE_MEDIAN = 0.25


@dataclass(frozen=True)
class ValueRange:
    """`saturates` means that the data are display imagery, in which no value exceeds `white`."""

    black: float = 0.0
    white: float = 255.0
    saturates: bool = True

    @property
    def width(self) -> float:
        return self.white - self.black

    def normalise_values(self, values: np.ndarray) -> np.ndarray:
        """Return float32 values with black at 0 and white at 1, without clipping."""
        image = np.subtract(values, self.black, dtype=np.float32)
        image *= np.float32(1 / self.width)
        return image


def choose_value_range(
    sample: np.ndarray,
    *,
    nbits: int | None = None,
    scale: float = 1,
    offset: float = 0,
    black_level: float = 0,
) -> ValueRange:
    """Return a range that gives `sample`, the job's valid colour values, the exposure of display imagery.

    Black stays at the zero of the units, because raising it to the darkest pixel would hide the veil. A nonzero
    `black_level` is that zero, and overrides `scale` and `offset`.
    """
    is_integer = sample.dtype.kind != "f"
    values = sample.astype(np.float64).ravel()
    if not values.size:
        return ValueRange(0, 2**nbits - 1 if nbits else 65535 if is_integer else 1, saturates=False)
    if not (offset or black_level) and (white := _find_widened_white(np.unique(values), is_integer)):
        return ValueRange(0, white)
    low, median, high = np.percentile(values, (1, 50, 99)).tolist()
    black = -offset / scale if scale > 0 and offset else 0.0
    if black_level:
        black = float(black_level)
    elif not -abs(high) <= black <= low + 0.2 * (high - low):  # the units have no zero near the data
        black = 0.0 if low >= 0 else low
    if black == 0 and scale == 1:
        full_scales = (2**nbits - 1,) if nbits else _FULL_SCALES if is_integer else (1, *_FULL_SCALES)
        full_scale = next((full_scale for full_scale in full_scales if values.max() <= full_scale), None)
        if full_scale and median >= _MIN_IMAGE_MEDIAN * full_scale:
            # Only a declared bit depth or 16 bits is a certain limit; unsampled pixels may exceed an inferred one.
            return ValueRange(0, full_scale, saturates=bool(nbits) or full_scale == 65535)
    # Include the highlights, unless clouds would make the surface too dark.
    width = max((median - black) / _IMAGE_MEDIAN, min(high - black, 4 * (median - black)))
    return ValueRange(black, black + (width if width > 0 else max(high - black, 1.0)), saturates=False)


def is_display_range(value_range: ValueRange, nbits: int | None) -> bool:
    """Whether `choose_value_range` found display imagery, as opposed to fitting a range to linear data."""
    full_scales = (2**nbits - 1,) if nbits else (1, *_FULL_SCALES)
    return value_range.saturates or (value_range.black == 0 and value_range.white in full_scales)


def _find_widened_white(levels: np.ndarray, is_integer: bool) -> int | None:
    """Return the value of white if `levels` are 8-bit values scaled to a wider type, else None."""
    if not 8 <= len(levels) <= 256 or levels[0] < 0:
        return None
    for white in _WIDENED_WHITES if is_integer else (*_WIDENED_WHITES, 100, 1):
        step = white / 255
        rounding = 0.999 if is_integer and white % 255 else step / 500
        codes = np.rint(levels / step)
        # Values far smaller than `step` are all within `rounding` of code 0, which is no evidence.
        if (
            levels[-1] <= white
            and len(np.unique(codes)) >= 8
            and np.abs(levels - codes * step).max() <= rounding
        ):
            return white
    return None
