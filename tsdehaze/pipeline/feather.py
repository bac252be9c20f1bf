"""--feather at the outer edge of a job: an alpha ramp, or a blend toward the --match reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.correction.protection import Protection, open_protection
from tsdehaze.mosaic.edge_distance import EdgeRamp, create_edge_ramp
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.reference import mask_reference, open_reference
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.geo.warp import WarpedRaster
from tsdehaze.raster.io.source import Source
from tsdehaze.raster.mosaic import Mosaic
from tsdehaze.raster.pixel_ops import avoid_nodata_value, copy_bands, round_to_dtype, select_bands
from tsdehaze.raster.profile import Band, Block, Raster, RasterProfile
from tsdehaze.settings.job import Settings
from tsdehaze.settings.output import choose_format


@dataclass(frozen=True)
class Feather:
    """The planned fade. Without a `reference` to blend toward, it is an alpha ramp."""

    width: float  # pixels
    reference: Path | str | None
    protect: Path | str | None

    def create_profile(self, profile: RasterProfile) -> RasterProfile:
        """Return the profile of the faded raster."""
        if self.reference or profile.alpha_band is not None:
            return profile
        is_unsigned = profile.dtype in ("uint8", "uint16")
        profile = replace(
            profile,
            bands=(*profile.bands, Band("alpha")),
            alpha_band=len(profile.bands),
            opaque_alpha=profile.limits[1] if is_unsigned else min(profile.limits[1], 255),
        )
        # GDAL takes only such an alpha band for the mask, and ignores it if there is a nodata value or a mask band.
        is_mask = is_unsigned and len(profile.bands) in (2, 4)
        return (
            replace(profile, nodata=None, is_nodata_inferred=False, has_mask_band=False)
            if is_mask
            else profile
        )

    def fade_raster(self, raster: Raster, source: Source, array_store: ArrayStore, runner: Runner) -> Raster:
        """`raster` is the corrected `source`."""
        profile, ramp = (
            raster.profile,
            create_edge_ramp(source, source.list_chunks(), self.width, array_store, runner),
        )
        if not self.reference:
            return _AlphaFadedRaster(self.create_profile(profile), raster, ramp)
        assert profile.georeference.transform is not None
        reference = mask_reference(open_reference(self.reference, profile), profile)
        warped = WarpedRaster(
            reference, profile.georeference.crs, profile.georeference.transform, *profile.bounds.shape
        )
        return _BlendedRaster(
            profile, raster, ramp, warped, open_protection(self.protect, profile) if self.protect else None
        )


def plan_feather(source: Source, layers: Sequence[Layer], path: Path, settings: Settings) -> Feather | None:
    """Return None if the outer edge is not faded. `path` is the output's."""
    if not settings.feather:
        return None
    if not (resolution := compute_ground_resolution(source.profile)):
        raise InputError(
            f"{source.name} has no known ground resolution, so --feather {settings.feather:g} cannot be converted "
            "from metres to pixels; assign a CRS and a transform, or omit --feather."
        )
    first, *others = [layer.rect for layer in layers] or (
        source.index.rects if isinstance(source, Mosaic) else [source.profile.bounds]
    )
    if others and all(
        first.union(rect) == first != rect for rect in others
    ):  # the job has its own base layer
        return None
    is_geotiff = "co" in choose_format(path, settings.output).options
    return Feather(settings.feather / resolution, settings.match if is_geotiff else None, settings.protect)


@dataclass(frozen=True)
class _AlphaFadedRaster:
    profile: RasterProfile
    source: Raster
    ramp: EdgeRamp

    def read(self, rect: Rect) -> Block:
        (pixels, valid), profile = self.source.read(rect), self.profile
        if (band_count := pixels.shape[2]) < len(profile.bands):
            colour, pixels = (
                pixels,
                np.full((*rect.shape, band_count + 1), profile.opaque_alpha, pixels.dtype),
            )
            copy_bands(colour, range(band_count), pixels, range(band_count))
        alpha = pixels[..., profile.alpha_band]
        if (weights := self.ramp.compute_weights(rect)) is not None:
            # The lower limit keeps every valid pixel valid.
            alpha[:] = round_to_dtype(np.maximum(alpha * weights, profile.opaque_alpha / 255), profile)
        if valid is not None:
            alpha[~valid] = 0
        return Block(pixels, valid)


@dataclass(frozen=True)
class _BlendedRaster:
    profile: RasterProfile
    source: Raster
    ramp: EdgeRamp
    reference: Raster  # on the same grid
    protection: Protection | None

    def read(self, rect: Rect) -> Block:
        block, profile, reference = self.source.read(rect), self.profile, self.reference.profile
        if block.is_empty or (weights := self.ramp.compute_weights(rect)) is None:
            return block
        fractions, base = 1 - weights, self.reference.read(rect)
        if self.protection and (allowed := self.protection.compute_blend_weights(rect)) is not None:
            fractions *= allowed
        for valid in (block.valid, base.valid):
            fractions *= True if valid is None else valid
        index, bands = fractions > 0, list(profile.colour_bands)
        target = reference.value_range.normalise_values(
            select_bands(base.pixels, reference.colour_bands)[index]
        )
        target = target.mean(axis=1, keepdims=True) if len(bands) == 1 else target
        target, pixels = profile.value_range.black + target * profile.value_range.width, block.pixels[index]
        colour = round_to_dtype(
            pixels[:, bands] + (target - pixels[:, bands]) * fractions[index, None], profile
        )
        avoid_nodata_value(colour, profile)
        pixels[:, bands] = colour
        block.pixels[index] = pixels
        return block
