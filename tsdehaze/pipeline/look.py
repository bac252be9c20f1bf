"""Choosing a job's look: its display curve and its grade."""

from dataclasses import replace

import numpy as np

from tsdehaze.mosaic.reference import open_reference
from tsdehaze.raster.display_curve import DisplayCurve
from tsdehaze.raster.grade import Grade
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.raster.sampling import estimate_value_range
from tsdehaze.raster.value_range import ValueRange, is_display_range
from tsdehaze.settings.job import Settings

_CONVENTIONAL_SCALES = (1e-4, 1.0)  # reflectance per unit
# The reflectance that the width of a fitted value range can have, from dark forest to desert or scattered cloud.
_DECLARED_WIDTHS, _UNDECLARED_WIDTHS = (0.02, 3.0), (0.05, 0.7)
_DEFAULT_WIDTH = 0.125  # for unknown units; the curve then keeps the median's brightness


def apply_look(profile: RasterProfile, value_range: ValueRange, settings: Settings) -> RasterProfile:
    """Return `profile` with `value_range`, and with the display curve and the grade that `settings` select."""
    profile = replace(profile, value_range=value_range)
    return replace(
        profile, display_curve=choose_display_curve(profile, settings), grade=_create_grade(settings)
    )


def choose_display_curve(profile: RasterProfile, settings: Settings) -> DisplayCurve | None:
    """Return None if the value range maps linearly to 8 bits."""
    if settings.range or not _is_linear_light(profile, profile.value_range):
        return None
    if settings.match:  # the adjustment matches normalised values to those of the reference
        reference = open_reference(settings.match, profile)
        if not _is_linear_light(reference.profile, estimate_value_range(reference)):
            return None
    return DisplayCurve(_find_reflectance_scale(profile), profile.value_range.black)


def _is_linear_light(profile: RasterProfile, value_range: ValueRange) -> bool:
    if value_range.saturates:
        return False
    return bool(_get_declared_scale(profile)) or not is_display_range(value_range, profile.nbits)


def _get_declared_scale(profile: RasterProfile) -> float | None:
    scale = profile.calibration.scale if profile.calibration else profile.bands[profile.colour_bands[0]].scale
    return scale if 0 < scale < 1 else None


def _find_reflectance_scale(profile: RasterProfile) -> float:
    width, scale = profile.value_range.width, _get_declared_scale(profile)
    if scale and (profile.product or _DECLARED_WIDTHS[0] <= scale * width <= _DECLARED_WIDTHS[1]):
        return scale
    if not profile.nbits:  # a declared bit depth indicates sensor counts
        for scale in _CONVENTIONAL_SCALES[: 1 + (np.dtype(profile.dtype).kind == "f")]:
            if _UNDECLARED_WIDTHS[0] <= scale * width <= _UNDECLARED_WIDTHS[1]:
                return scale
    return _DEFAULT_WIDTH / width


def _create_grade(settings: Settings) -> Grade | None:
    """Return None for the identity. An `exposure` of "auto" counts as 0 until it is resolved."""
    contrast = settings.contrast if isinstance(settings.contrast, tuple) else (settings.contrast,)
    values = {
        "exposure": None if settings.exposure == "auto" else settings.exposure,
        "gamma": settings.gamma,
        **dict(zip(("contrast", "bias"), contrast if contrast[0] else (), strict=False)),
        "saturation": settings.saturation,
        "white_balance": settings.white_balance,
    }
    grade = Grade(**{name: value for name, value in values.items() if value is not None})  # type: ignore[arg-type]
    return None if grade == Grade() else grade
