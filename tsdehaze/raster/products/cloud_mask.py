"""Opaque cloud in a product: pixels that the provider's mask flags as cloud, and that are bright in every band.

Providers also flag haze, smoke and thin cloud, which can be corrected and must stay in the estimate.
"""

from dataclasses import dataclass, replace

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.geo.warp import WarpedRaster
from tsdehaze.raster.pixel_ops import dilate_mask, match_value_range, select_bands
from tsdehaze.raster.profile import Block, Raster, RasterProfile

_MIN_CLOUD_REFLECTANCE = 0.3
_EDGE_RADIUS = 4  # pixels around opaque cloud that belong to it, if the provider flags them


@dataclass(frozen=True)
class OpaqueCloud:
    """`flags` is the provider's mask on the grid of `raster`: 255 at cloud, else 0."""

    raster: Raster
    flags: Raster

    @property
    def boxes(self) -> list[Rect]:
        return [self.raster.profile.bounds]

    def compute_mask(self, rect: Rect) -> np.ndarray:
        profile, mask = self.raster.profile, np.zeros(rect.shape, bool)
        if not (inner := rect.intersect(profile.bounds)).area:
            return mask
        is_flagged = self.flags.read(inner).pixels[..., 0] > 127
        if is_flagged.any():
            padded = inner.pad(_EDGE_RADIUS).intersect(profile.bounds)
            colour = select_bands(self.raster.read(padded).pixels, profile.colour_bands)
            threshold = _MIN_CLOUD_REFLECTANCE / profile.bands[profile.colour_bands[0]].scale
            is_bright = dilate_mask(match_value_range(colour, threshold, profile.limits[1]), _EDGE_RADIUS)
            mask[inner.to_slices(rect)] = is_flagged & is_bright[inner.to_slices(padded)]
        return mask


def find_opaque_cloud(raster: Raster) -> OpaqueCloud | None:
    """Return None unless `raster` is a product with a cloud mask, or a cached or warped view of one."""
    profile, georeference = raster.profile, raster.profile.georeference
    if not (profile.product and (flags := profile.product.cloud_flags) and georeference.transform):
        return None
    if flags.profile.georeference != georeference or flags.profile.bounds != profile.bounds:
        flags = WarpedRaster(flags, georeference.crs, georeference.transform, *profile.bounds.shape)
    return OpaqueCloud(raster, flags)


@dataclass(frozen=True)
class _CloudMaskedRaster:
    profile: RasterProfile
    cloud: OpaqueCloud

    def read(self, rect: Rect) -> Block:
        pixels, valid = self.cloud.raster.read(rect)
        if not (is_cloud := self.cloud.compute_mask(rect)).any():
            return Block(pixels, valid)
        return Block(pixels, ~is_cloud if valid is None else valid & ~is_cloud)


def mask_opaque_cloud(raster: Raster) -> Raster:
    """Return a view of `raster` for estimation, in which opaque cloud is invalid."""
    cloud = find_opaque_cloud(raster)
    return _CloudMaskedRaster(replace(raster.profile, has_mask_band=True), cloud) if cloud else raster
