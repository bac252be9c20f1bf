"""The display curve, which maps linear reflectance to display values with a highlight roll-off."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

# display = (r / (r + _KNEE), normalised to 1 at _WHITE) ** _EXPONENT, for the reflectance r
_KNEE, _WHITE, _EXPONENT = 0.18, 1.3, 0.62
_ASYMPTOTE = (_WHITE + _KNEE) / _WHITE


@dataclass(frozen=True)
class DisplayCurve:
    """For a raster in which reflectance = (value - `black_level`) * `scale`."""

    scale: float
    black_level: float = 0.0

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return float32 display values: 0 at or below zero reflectance, 1 at white, and slightly more above it."""
        reflectance = np.subtract(values, self.black_level, dtype=np.float32) * np.float32(self.scale)
        np.fmin(np.fmax(reflectance, 0, out=reflectance), 100, out=reflectance)  # these also replace NaN
        return (_ASYMPTOTE * reflectance / (reflectance + _KNEE)) ** _EXPONENT

    def decode_values(self, display: np.ndarray) -> np.ndarray:
        """Invert `encode_values`."""
        compressed = display ** (1 / _EXPONENT)
        return (_KNEE / self.scale) * compressed / (_ASYMPTOTE - compressed) + self.black_level

    def encode_to_uint8(self, values: np.ndarray) -> np.ndarray:
        if values.dtype in ("uint16", "int16"):
            table = _build_lookup_table(self, values.dtype.name)
            return cv2.LUT(values.view(np.uint16), table).reshape(values.shape)
        return _quantise_display(self.encode_values(values))


@lru_cache(maxsize=16)
def _build_lookup_table(curve: DisplayCurve, dtype: str) -> np.ndarray:
    return _quantise_display(curve.encode_values(np.arange(2**16, dtype=np.uint16).view(dtype)))


def _quantise_display(display: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(display, 1) * 255).astype(np.uint8)
