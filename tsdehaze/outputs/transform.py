"""The transform that --dst-crs, --res and --rgb8 apply to a raster."""

import math
from dataclasses import dataclass

import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.errors import CRSError

from tsdehaze.core.errors import OptionError
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.geo.coordinates import get_longitude_period, get_source_crs
from tsdehaze.raster.geo.footprint import find_footprint
from tsdehaze.raster.geo.warp import WarpedRaster, create_warped_profile
from tsdehaze.raster.io.header import MAX_PIXELS, MAX_SIDE_LENGTH
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.raster.rgb8 import Rgb8Raster, create_rgb8_profile
from tsdehaze.raster.tile_cache import TileCachedRaster

type TargetGrid = tuple[CRS, Affine, int, int]  # the last two are height and width
_MAX_OVERSAMPLING = 16  # of longitude by square pixels in degrees; reached at latitude 86.4
# Core seconds per gigapixel. Within _POLAR_ROWS of a pole, every pixel's coordinates are transformed.
_WARP_SECONDS, _POLAR_WARP_SECONDS, _POLAR_ROWS = 15, 350, 512


@dataclass(frozen=True)
class OutputTransform:
    """`profile` and `coverage` describe the raster that `apply_to` returns."""

    profile: RasterProfile
    target_grid: TargetGrid | None
    rgb8: bool
    coverage: Coverage

    def estimate_warp_seconds(self) -> float:
        if not self.target_grid:
            return 0
        crs, transform, height, width = self.target_grid
        polar_rows = 0
        if crs.is_geographic and (period := get_longitude_period(crs.wkt)):
            edges = transform.f, transform.f + height * transform.e
            polar_rows = min(_POLAR_ROWS * sum(abs(edge) > period / 4 for edge in edges), height)
        return (
            (height * _WARP_SECONDS + polar_rows * _POLAR_WARP_SECONDS) * width * self.coverage.fraction / 1e9
        )

    def report_datum_accuracy(self, profile: RasterProfile) -> dict[str, object]:
        """`profile` is that of the raster before `apply_to`."""
        if not self.target_grid:
            return {}
        from tsdehaze.outputs.datum import report_datum_accuracy  # pyproj is slow to import

        return report_datum_accuracy(profile, self.target_grid[0])

    def apply_to(self, raster: Raster) -> Raster:
        if self.target_grid:
            raster = WarpedRaster(TileCachedRaster(raster), *self.target_grid)
        return Rgb8Raster(raster) if self.rgb8 else raster


def plan_transform(
    profile: RasterProfile,
    crs: str | CRS | None,
    res: tuple[float, float] | None,
    rgb8: bool,
    coverage: Coverage,
) -> OutputTransform:
    target_grid = (
        _compute_target_grid(profile, get_source_crs(profile) if crs is None else _parse_crs(crs), res)
        if crs or res
        else None
    )
    if target_grid:
        coverage = _warp_coverage(coverage, profile, target_grid)
        profile = create_warped_profile(profile, *target_grid)
    return OutputTransform(create_rgb8_profile(profile) if rgb8 else profile, target_grid, rgb8, coverage)


def _warp_coverage(coverage: Coverage, profile: RasterProfile, target_grid: TargetGrid) -> Coverage:
    if coverage.index is None:
        return coverage
    crs, transform, height, width = target_grid
    period, rects = get_longitude_period(crs.wkt), []
    for west, south, east, north in find_footprint(profile, crs, coverage).data_boxes.tolist():
        for shift in (-period, 0, period) if period else (0,):
            (left, top), (right, bottom) = (
                ~transform @ (west + shift, north),
                ~transform @ (east + shift, south),
            )
            rect = Rect(math.floor(top), math.floor(left), math.ceil(bottom), math.ceil(right))
            rects.append(rect.pad(2).intersect(Rect.from_size(height, width)))
    return Coverage(RectIndex([rect for rect in rects if rect.area]), coverage.fraction)


def _parse_crs(text: str | CRS) -> CRS:
    try:
        with rasterio.Env():  # suppresses GDAL's message on stderr
            crs = CRS.from_user_input(text)
    except (CRSError, ValueError):
        crs = CRS()
    if not (crs.is_geographic or crs.is_projected):
        raise OptionError(f"--dst-crs {text} is not the CRS of a map; give one such as EPSG:4326.")
    return crs


def _compute_target_grid(
    profile: RasterProfile, crs: CRS, res: tuple[float, float] | None
) -> TargetGrid | None:
    """Return a north-up grid aligned to multiples of the pixel size, or None if the raster needs no warp."""
    source_transform = profile.georeference.transform
    if (
        source_transform
        and profile.georeference.crs == crs
        and source_transform.b == source_transform.d == 0
        and source_transform.a > 0 > source_transform.e
    ):
        source_res = source_transform.a, -source_transform.e
        if all(map(math.isclose, res or source_res, source_res)):
            return None
    footprint = find_footprint(profile, crs)
    west, south, east, north = footprint.bounds
    if period := get_longitude_period(crs.wkt):
        if east - west >= period * 0.999:
            west, east = -period / 2, period / 2
        if crs.is_projected:  # a pole is infinitely far away in Mercator
            south, north = max(south, -period / 2), min(north, period / 2)
    x_size, y_size = res or (footprint.step, footprint.step)
    if not res and period and crs.is_geographic and footprint.min_x_step > _MAX_OVERSAMPLING * y_size:
        x_size = period / 2 / math.ceil(period / 2 / footprint.min_x_step)  # meridians converge near a pole
    unit_hint = (
        f"--res is in the CRS's unit, the {crs.units_factor[0]}, and the input's is {footprint.step:.3g}"
    )
    columns, rows = (east - west) / x_size, (north - south) / y_size
    if max(columns, rows) > MAX_SIDE_LENGTH or columns * rows > MAX_PIXELS:
        raise OptionError(f"The output would be {columns:.3g} x {rows:.3g} px, past the limits; {unit_hint}.")
    if res and (min(columns, rows) < 1 or max(columns, rows) < 2):
        raise OptionError(f"The output's pixels would be as large as the input; {unit_hint}.")
    left, right = math.floor(west / x_size + 1e-3), math.ceil(east / x_size - 1e-3)
    bottom, top = math.floor(south / y_size + 1e-3), math.ceil(north / y_size - 1e-3)
    return (
        crs,
        Affine(x_size, 0, left * x_size, 0, -y_size, top * y_size),
        max(top - bottom, 1),
        max(right - left, 1),
    )
