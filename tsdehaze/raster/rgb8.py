"""An 8-bit RGB or RGBA view of any raster."""

from dataclasses import replace

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.pixel_ops import select_bands
from tsdehaze.raster.profile import Band, Block, Raster, RasterProfile
from tsdehaze.raster.value_range import ValueRange

_BANDS = tuple(map(Band, ("red", "green", "blue", "alpha")))


def create_rgb8_profile(profile: RasterProfile, *, prefer_mask: bool = False) -> RasterProfile:
    may_be_invalid = profile.supports_nodata or np.dtype(profile.dtype).kind == "f"
    has_alpha = profile.alpha_band is not None or (may_be_invalid and not prefer_mask)
    return replace(
        profile,
        dtype="uint8",
        bands=_BANDS[: 3 + has_alpha],
        colour_bands=(0, 1, 2),
        alpha_band=3 if has_alpha else None,
        opaque_alpha=255,
        nodata=None,
        has_mask_band=may_be_invalid and not has_alpha,
        nbits=None,
        value_range=ValueRange(),
        calibration=None,
        valid_range=None,
        candidate_ranges=(),
        product=None,
        display_curve=None,
    )


class Rgb8Raster:
    """The colour bands mapped by the profile's display curve or value range: RGB, or RGBA if a pixel can be invalid.

    With `prefer_mask`, only a raster that has an alpha band gets one.
    """

    def __init__(self, raster: Raster, *, prefer_mask: bool = False) -> None:
        self._source = raster
        self.profile = create_rgb8_profile(raster.profile, prefer_mask=prefer_mask)

    def read(self, rect: Rect) -> Block:
        source = self._source.profile
        pixels, valid = self._source.read(rect)
        colour = select_bands(pixels, source.colour_bands)
        if source.display_curve:
            with np.errstate(over="ignore"):
                colour = source.display_curve.encode_to_uint8(colour)
        elif colour.dtype != np.uint8 or (source.value_range.black, source.value_range.white) != (0, 255):
            with np.errstate(over="ignore"):  # nodata is often the largest float
                colour = _round_to_uint8(source.value_range.normalise_values(colour) * np.float32(255))
        if colour.shape[2] == 1:
            colour = cv2.cvtColor(colour, cv2.COLOR_GRAY2RGB)
        if self.profile.alpha_band is None:
            return Block(colour, valid)
        image = cv2.cvtColor(colour, cv2.COLOR_RGB2RGBA)
        if source.alpha_band is not None:
            alpha = pixels[..., source.alpha_band]
            if alpha.dtype != np.uint8 or source.opaque_alpha != 255:
                alpha = np.maximum(_round_to_uint8(alpha * np.float32(255 / source.opaque_alpha)), 1)
            image[..., 3] = alpha
        if valid is not None:
            image[..., 3] *= valid
        return Block(image, valid)


def _round_to_uint8(values: np.ndarray) -> np.ndarray:
    np.fmin(np.fmax(values, 0, out=values), 255, out=values)  # unlike clip, these replace NaN
    return np.rint(values, out=values).astype(np.uint8)
