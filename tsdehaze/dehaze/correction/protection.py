"""Protected areas (--protect), read from a raster mask or from polygons."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from affine import Affine

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.geo.polygons import UNCOVERED, PixelPolygons, project_polygons
from tsdehaze.raster.geo.vector_file import is_vector_path
from tsdehaze.raster.io.source import FileSource, open_source
from tsdehaze.raster.mosaic import find_grid_offset
from tsdehaze.raster.profile import Band, Block, Raster, RasterProfile

FEATHER_WIDTH = 96  # width in pixels of the transition outside a protected area


class _Area(Protocol):
    @property
    def boxes(self) -> list[Rect]: ...

    def compute_mask(self, rect: Rect) -> np.ndarray: ...


@dataclass(frozen=True)
class Protection:
    area: _Area

    def intersects(self, rect: Rect) -> bool:
        """Return whether any pixel of `rect` is protected."""
        chunks = (chunk for box in self.area.boxes for chunk in box.intersect(rect).split_on_grid(2048))
        return any(self.area.compute_mask(chunk).any() for chunk in chunks)

    def compute_blend_weights(self, rect: Rect) -> np.ndarray | None:
        """Return the fraction of the correction to apply to each pixel, or None if it is 1 everywhere."""
        padded = rect.pad(FEATHER_WIDTH)
        is_protected = self.area.compute_mask(padded)
        if not is_protected.any():
            return None
        distance = cv2.distanceTransform((~is_protected).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        fraction = np.minimum(distance[rect.to_slices(padded)] / np.float32(FEATHER_WIDTH), 1)
        return fraction * fraction * (3 - 2 * fraction)


def open_protection(path: Path | str, profile: RasterProfile) -> Protection:
    """Protect every polygon of a vector file, or every valid nonzero pixel of a raster."""
    if is_vector_path(path):
        return Protection(_PolygonArea(project_polygons(path, profile)))
    mask = _BinaryMask.from_source(open_source(path, is_imagery=False))
    lacks_transform = mask.profile.georeference.transform is None or profile.georeference.transform is None
    if (lacks_transform or not mask.profile.georeference.crs) and mask.profile.bounds == profile.bounds:
        return Protection(_RasterArea(mask, profile.bounds))
    if mask_rect := find_grid_offset(profile.georeference, mask.profile):
        return Protection(_RasterArea(mask, mask_rect))
    if (
        not (mask.profile.georeference.crs and profile.georeference.crs and profile.georeference.transform)
        or lacks_transform
    ):
        raise InputError(
            f"{path} cannot be aligned with the image; assign both a CRS, or give the mask the image's size."
        )
    from tsdehaze.raster.geo.warp import WarpedRaster

    padded = profile.bounds.pad(FEATHER_WIDTH)
    transform = profile.georeference.transform @ Affine.translation(padded.left, padded.top)
    return Protection(
        _RasterArea(WarpedRaster(mask, profile.georeference.crs, transform, *padded.shape), padded)
    )


def explain_unused_mask(path: Path | str) -> str:
    """Return the likely cause and the remedy for a --protect mask that protects no pixel of the input."""
    if is_vector_path(path):
        return "check its CRS and that its coordinates are in longitude, latitude order, or omit --protect"
    mask = _BinaryMask.from_source(open_source(path, is_imagery=False))
    if Protection(_RasterArea(mask, mask.profile.bounds)).intersects(mask.profile.bounds):
        return "its nonzero pixels lie elsewhere, so check its CRS and position, or omit --protect"
    return "all its pixels are zero or nodata, so give the area to protect a nonzero value, or omit --protect"


@dataclass(frozen=True)
class _BinaryMask:
    """A mask with values 0 and 255, so that every marked pixel stays nonzero after resampling."""

    profile: RasterProfile
    source: Raster

    @classmethod
    def from_source(cls, source: FileSource) -> "_BinaryMask":
        if source.palette is not None:  # use the palette indices, not their colours
            palette = source.palette.copy()
            palette[:, :3] = np.arange(len(palette))[:, None] > 0
            source = replace(source, palette=palette)
        mask_profile = RasterProfile(source.profile.height, source.profile.width, "uint8", (Band(),), (0,))
        return cls(replace(mask_profile, georeference=source.profile.georeference), source)

    def read(self, rect: Rect) -> Block:
        pixels, valid = self.source.read(rect)
        marked = (pixels[..., list(self.source.profile.colour_bands)] != 0).any(axis=2) & (
            True if valid is None else valid
        )
        return Block(marked[..., None] * np.uint8(255))


@dataclass(frozen=True)
class _RasterArea:
    mask: Raster
    mask_rect: Rect  # in the image's pixel coordinates

    @property
    def boxes(self) -> list[Rect]:
        return [self.mask_rect]

    def compute_mask(self, rect: Rect) -> np.ndarray:
        is_protected, intersection = np.zeros(rect.shape, bool), rect.intersect(self.mask_rect)
        if intersection.area:
            block = self.mask.read(intersection.translate(-self.mask_rect.top, -self.mask_rect.left))
            is_protected[intersection.to_slices(rect)] = block.pixels[..., 0] > 0
        return is_protected


@dataclass(frozen=True)
class _PolygonArea:
    polygons: PixelPolygons

    @property
    def boxes(self) -> list[Rect]:
        return list(self.polygons.index.rects)

    def compute_mask(self, rect: Rect) -> np.ndarray:
        return np.full(rect.shape, self.polygons.rasterise_features(rect, all_touched=True) != UNCOVERED)
