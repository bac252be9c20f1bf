"""Colour grading: white balance and saturation as one matrix, then exposure, gamma and contrast as one tone curve."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from tsdehaze.raster.display_curve import DisplayCurve
from tsdehaze.raster.value_range import ValueRange

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_DISPLAY_GAMMA = 2.2  # of imagery that has no display curve
_SUBLEVELS = 32  # lookup table entries per 8-bit level


@dataclass(frozen=True)
class Grade:
    """`exposure` is in stops. `gamma`, `contrast`, `bias` and `saturation` follow the conventions of rio-color."""

    exposure: float = 0.0
    gamma: float = 1.0
    contrast: float = 0.0
    bias: float = 0.5
    saturation: float = 1.0
    white_balance: tuple[float, ...] = (1.0, 1.0, 1.0)

    def apply_to(self, values: np.ndarray, value_range: ValueRange, curve: DisplayCurve | None) -> np.ndarray:
        """Grade (row, column, band) floats in the raster's units. The result is in the same units."""
        black = curve.black_level if curve else value_range.black
        matrix = self._build_matrix(values.shape[2], 1 if curve else _DISPLAY_GAMMA)
        if curve:  # the curve itself rolls off the highlights
            values = _transform_colours(values - black, matrix * 2**self.exposure) + black
            if self.gamma == 1 and not self.contrast:
                return values
            graded = curve.decode_values(self._apply_gamma_and_contrast(curve.encode_values(values)))
            return np.where(values > black, graded, values)
        display = _transform_colours(values - black, matrix / value_range.width)
        return self._apply_tone_curve(display) * value_range.width + black

    def apply_to_uint8(self, values: np.ndarray) -> np.ndarray:
        """The fast path of `apply_to` for the value range 0 to 255. The result is rounded to uint8."""
        indices = cv2.addWeighted(values, _SUBLEVELS, values, 0, 0, dtype=cv2.CV_16U).reshape(values.shape)
        indices = _transform_colours(indices, self._build_matrix(values.shape[2], _DISPLAY_GAMMA))
        return cv2.LUT(indices, _build_lookup_table(self)).reshape(values.shape)

    def _build_matrix(self, band_count: int, encoding_gamma: float) -> np.ndarray:
        """White balance and saturation, for values that are linear light to the power 1 / `encoding_gamma`."""
        if band_count == 1:
            return np.eye(1)
        saturation = self.saturation * np.eye(3) + (1 - self.saturation) * LUMA_WEIGHTS
        return saturation * np.array(self.white_balance) ** (1 / encoding_gamma)

    def _apply_tone_curve(self, display: np.ndarray) -> np.ndarray:
        """Values outside 0 to 1 keep their distance from that interval."""
        clipped = display.clip(0, 1)
        excess = display - clipped
        if self.exposure:
            gain = 2.0**self.exposure
            if gain > 1:  # a roll-off that keeps white at 1
                clipped = clipped / (1 + (gain**2 - 1) * clipped ** (2 * _DISPLAY_GAMMA)) ** (
                    0.5 / _DISPLAY_GAMMA
                )
            clipped = clipped * gain ** (1 / _DISPLAY_GAMMA)
        return self._apply_gamma_and_contrast(clipped) + excess

    def _apply_gamma_and_contrast(self, display: np.ndarray) -> np.ndarray:
        graded = np.minimum(display, 1)
        excess = display - graded
        if self.gamma != 1:
            graded = graded ** (1 / self.gamma)
        if steepness := abs(self.contrast) / 2:
            # The logistic function, scaled to pass through (0, 0) and (1, 1). Negative contrast is its inverse.
            low, high = (float(np.tanh(steepness * (end - self.bias))) for end in (0, 1))
            if self.contrast > 0:
                graded = (np.tanh(steepness * (graded - self.bias)) - low) / (high - low)
            else:
                with np.errstate(divide="ignore"):
                    graded = np.arctanh((low + graded * (high - low)).clip(-1, 1)) / steepness + self.bias
        return graded.clip(0, 1) + excess


@lru_cache(maxsize=16)
def _build_lookup_table(grade: Grade) -> np.ndarray:
    display = np.minimum(np.arange(2**16) / (255 * _SUBLEVELS), 1)
    return np.rint(grade._apply_tone_curve(display) * 255).astype(np.uint8)


def _transform_colours(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if (matrix == np.eye(len(matrix))).all():
        return values
    return cv2.transform(values, matrix).reshape(values.shape)
