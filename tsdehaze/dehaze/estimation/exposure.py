"""The model and the exposure normalisation for linear data.

Display imagery has a white point, which tells the network how bright the airlight can be. Linear data have
none, so the white of their value range is arbitrary. Scaling each window by its own level removes it.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from tsdehaze.dehaze.statistics.cells import COUNT, MAX, MIN, SUM
from tsdehaze.nets.bundled import LINEAR_VARIANTS
from tsdehaze.nets.model import Model
from tsdehaze.nets.registry import load_model
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.raster.value_range import is_display_range

_MIN_SATELLITE_RESOLUTION = 5  # metres
_MIN_BRIGHTNESS = 1e-6
# Lower bounds of the level, which keep land beside black water from being clipped.
_MIN_LEVEL_TO_MAXIMUM, _MIN_LEVEL_TO_QUARTILE = 0.04, 0.6


def is_linear_data(profile: RasterProfile, resolution: float | None) -> bool:
    """Return False for display imagery: 8-bit data, and data whose range is a bit depth or a stretch."""
    value_range = profile.value_range
    if profile.dtype == "uint8" or value_range.saturates:
        return False
    has_units = profile.calibration or profile.units[profile.colour_bands[0]] != (1, 0)
    if has_units or profile.candidate_ranges or profile.dtype == "int16":
        return True
    if value_range.black:  # a positive one that is no product's offset is the user's stretch
        return value_range.black < 0
    if value_range.white in (1, 255, profile.limits[1]):
        return False
    if not is_display_range(value_range, profile.nbits):
        return True
    # Reflectance under smoke fills an undeclared depth of 10 to 14 bits as well as aerial imagery does.
    return resolution is not None and resolution >= _MIN_SATELLITE_RESOLUTION


def select_model(model: Model, is_linear: bool) -> Model:
    """Return the linear variant of `model` if it has one and the data are linear; otherwise `model`."""
    if model.source in LINEAR_VARIANTS and is_linear:
        return replace(_load_variant(LINEAR_VARIANTS[model.source]), device=model.device)
    return model


@cache
def _load_variant(name: str) -> Model:
    return load_model(name, "cpu")


def normalise_exposure(cells: np.ndarray, level: float) -> tuple[np.ndarray, float]:
    """Return the statistics of a window without empty cells, scaled to `level`, and the gain that scaled them.

    A window's level is the square of the mean square root of its cells' brightness, on which opaque cloud and
    dark water have less influence than on the mean.
    """
    brightness = np.maximum(cells[SUM].mean(axis=0) / cells[COUNT], _MIN_BRIGHTNESS)
    quartile_index = brightness.size * 3 // 4
    upper_quartile = np.partition(brightness, quartile_index, axis=None)[quartile_index]
    min_level = max(_MIN_LEVEL_TO_MAXIMUM * brightness.max(), _MIN_LEVEL_TO_QUARTILE * upper_quartile)
    gain = level / float(max(np.sqrt(brightness).mean() ** 2, min_level))
    scaled = cells.copy()
    for planes in (SUM, MIN, MAX):
        scaled[planes] *= gain
    return scaled, gain
