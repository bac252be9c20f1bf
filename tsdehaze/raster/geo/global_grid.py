"""Ground resolution, and the global pixel grid: pixel coordinates relative to the origin of the CRS."""

import math

from affine import Affine

from tsdehaze.core.rect import Rect
from tsdehaze.raster.profile import RasterProfile

_EARTH_RADIUS = 6378137.0


def compute_ground_resolution(profile: RasterProfile) -> float | None:
    """Return metres per pixel at the raster's centre, or None if the georeference does not define it."""
    crs, transform = profile.georeference.crs, profile.georeference.transform
    if crs is None or transform is None or not (crs.is_geographic or crs.is_projected):
        return None
    pixel_size = math.sqrt(abs(transform.determinant))
    _, y = transform @ (profile.width / 2, profile.height / 2)
    if crs.is_geographic:
        radians = crs.units_factor[1]
        return pixel_size * radians * _EARTH_RADIUS * math.sqrt(max(math.cos(y * radians), 1e-6))
    metres = crs.linear_units_factor[1]
    # Other projections in use for imagery are true to scale within a few percent.
    if crs.to_dict().get("proj") in ("merc", "webmerc"):
        return pixel_size * metres / math.cosh(min(abs(y) * metres / _EARTH_RADIUS, 10))
    return pixel_size * metres


def get_global_offset(transform: Affine | None) -> tuple[int, int]:
    """Return the integer row and column of the raster's corner on the global grid."""
    if transform is None or transform.is_degenerate:
        return 0, 0
    inverse = ~transform
    # Corners at half pixels are common, so the rounding threshold must not be 0.5.
    return math.floor(0.29 - inverse.f), math.floor(0.29 - inverse.c)


def to_global_rect(rect: Rect, profile: RasterProfile) -> Rect:
    """Translate `rect` to the global grid, on which all rasters of one pixel grid have the same coordinates."""
    return rect.translate(*get_global_offset(profile.georeference.transform))


def get_global_extent(profile: RasterProfile) -> Rect:
    return to_global_rect(profile.bounds, profile)
