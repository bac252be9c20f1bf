"""Pixel sampling for the choice of a value range."""

import math
from dataclasses import replace

import numpy as np
from affine import Affine

from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.pixel_ops import select_bands
from tsdehaze.raster.products.cloud_mask import mask_opaque_cloud
from tsdehaze.raster.profile import Block, RasterProfile
from tsdehaze.raster.value_range import ValueRange, choose_value_range

_SAMPLED_PIXELS = 2**16


def get_default_value_range(profile: RasterProfile) -> ValueRange | None:
    """Return the value range implied by the dtype, or None if it must be estimated from the pixels."""
    return ValueRange(0, profile.limits[1]) if profile.dtype == "uint8" else None


def compute_sampling_step(area: int) -> int:
    return max(math.isqrt(area // _SAMPLED_PIXELS), 1)


def select_valid_values(colour: Block) -> np.ndarray:
    """Return the valid pixels as a (pixel, colour band) array."""
    return colour.pixels[np.ones(colour.pixels.shape[:2], bool) if colour.valid is None else colour.valid]


def read_decimated_values(source: FileSource) -> np.ndarray:
    """Opaque cloud is excluded, as it is from the statistics."""
    block = source.read_decimated(compute_sampling_step(source.profile.bounds.area))
    if source.profile.product and (transform := source.profile.georeference.transform):
        height, width = block.pixels.shape[:2]
        transform @= Affine.scale(source.profile.width / width, source.profile.height / height)
        georeference = replace(source.profile.georeference, transform=transform)
        profile = replace(source.profile, height=height, width=width, georeference=georeference)
        block = mask_opaque_cloud(ArrayRaster(profile, *block)).read(profile.bounds)
    return select_valid_values(Block(select_bands(block.pixels, source.profile.colour_bands), block.valid))


def estimate_value_range(source: FileSource) -> ValueRange:
    return get_default_value_range(source.profile) or fit_value_range(
        read_decimated_values(source), source.profile
    )


def fit_value_range(values: np.ndarray, profile: RasterProfile) -> ValueRange:
    collar = (values == 0).all(axis=1) | (values == profile.limits[1]).all(axis=1)
    band = profile.bands[profile.colour_bands[0]]
    black_level = profile.calibration.black_level if profile.calibration else 0
    return choose_value_range(
        values[~collar], nbits=profile.nbits, scale=band.scale, offset=band.offset, black_level=black_level
    )
