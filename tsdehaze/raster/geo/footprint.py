"""The footprint and pixel size of a raster in another CRS."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from rasterio.crs import CRS

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.coverage import FULL_COVERAGE, Coverage
from tsdehaze.raster.geo.coordinates import PixelTransformer, get_longitude_period, wrap_longitude
from tsdehaze.raster.profile import RasterProfile

type Bounds = tuple[float, float, float, float]  # west, south, east, north
WGS84 = CRS.from_epsg(4326)
_GRID_SIZE = 32


@dataclass(frozen=True)
class Footprint:
    """`boxes` (n, 4) cover the raster, each as west, south, east and north.

    They are not split at the antimeridian: x continues beyond it.
    """

    boxes: np.ndarray
    step: float  # the largest square pixel size that loses no detail
    area: float
    data_boxes: np.ndarray  # those of `boxes` that can hold valid pixels
    min_x_step: float  # the width of the widest pixels that lose no detail anywhere

    @property
    def bounds(self) -> Bounds:
        west, south = self.boxes[:, :2].min(axis=0).tolist()
        east, north = self.boxes[:, 2:].max(axis=0).tolist()
        return west, south, east, north


def find_footprint(profile: RasterProfile, crs: CRS, coverage: Coverage = FULL_COVERAGE) -> Footprint:
    fractions = np.linspace(0, 1, 2 * _GRID_SIZE + 1)
    x, y = PixelTransformer(profile, crs).to_map(
        *np.meshgrid(fractions * profile.width, fractions * profile.height)
    )
    period = get_longitude_period(crs.wkt)
    if period and crs.is_geographic:
        x = np.where(np.abs(y) <= period / 4 * 1.02, x, np.nan)  # world maps overshoot by half a pixel
    x, y = (sliding_window_view(v, (3, 3))[::2, ::2].reshape(-1, 3, 3) for v in (x, np.where(x == x, y, x)))
    has_points, is_complete = np.isfinite(x).any(axis=(1, 2)), np.isfinite(x).all(axis=(1, 2))
    if not is_complete.any():
        raise InputError("The input is outside the domain of the target CRS; check its CRS and transform.")
    x, y, is_complete = x[has_points], y[has_points], is_complete[has_points]
    if period:
        x = _unwrap_longitudes(x, period)
    x_range, y_range = (_compute_cell_ranges(v, is_complete) for v in (x, y))
    if period:
        encloses_pole = x_range[1] - x_range[0] > period / 4
        x_range[0, encloses_pole], x_range[1, encloses_pole] = -period / 2, period / 2
        if crs.is_geographic:
            y_range[0, encloses_pole & (y_range[1] < 0)] = -np.inf
            y_range[1, encloses_pole & (y_range[0] > 0)] = np.inf
            y_range = y_range.clip(-period / 4, period / 4)
    (dx_dcolumn, dx_drow), (dy_dcolumn, dy_drow) = (
        _compute_derivatives(v[is_complete], profile) for v in (x, y)
    )
    step = np.median(np.minimum(np.hypot(dx_dcolumn, dx_drow), np.hypot(dy_dcolumn, dy_drow)))
    area = np.abs(dx_dcolumn * dy_drow - dx_drow * dy_dcolumn).sum() * profile.bounds.area / _GRID_SIZE**2
    if not step > 0:
        raise InputError("The input's pixels have zero size in the target CRS; check its CRS and transform.")
    boxes = np.stack([x_range[0], y_range[0], x_range[1], y_range[1]], axis=1)
    data_boxes = boxes[_find_covered_cells(profile, coverage)[has_points]] if coverage.index else boxes
    if not len(data_boxes):  # no valid pixel is in the CRS's domain, which the writer reports
        data_boxes = boxes
    return Footprint(boxes, float(step), float(area), data_boxes, float(np.hypot(dx_dcolumn, dx_drow).min()))


def _find_covered_cells(profile: RasterProfile, coverage: Coverage) -> np.ndarray:
    """For each cell in row-major order, whether it intersects `coverage`. The margin is for rounding."""
    rows, columns = (
        [length * index // _GRID_SIZE for index in range(_GRID_SIZE + 1)] for length in profile.bounds.shape
    )
    return np.array(
        [
            coverage.intersects(Rect(top, left, bottom, right).pad(2))
            for top, bottom in pairwise(rows)
            for left, right in pairwise(columns)
        ]
    )


def get_world_bounds(footprint: Footprint) -> Bounds:
    """Return the bounds in degrees. West and east are -180 and 180 if the footprint crosses the antimeridian."""
    west, south, east, north = footprint.bounds
    if west < -180 - 1e-6 or east > 180 + 1e-6:
        return -180.0, south, 180.0, north
    return max(west, -180.0), south, min(east, 180.0), north


def _unwrap_longitudes(x: np.ndarray, period: float) -> np.ndarray:
    """Unwrap `x` so that it is continuous within and between cells across the antimeridian."""
    x = wrap_longitude(x, np.nanmax(x, axis=(1, 2), keepdims=True), period)
    centres = np.nanmean(x, axis=(1, 2))
    ordered = np.sort(wrap_longitude(centres, 0, period))
    gaps = np.diff(ordered, prepend=ordered[-1] - period)
    # The footprint starts after the widest gap, or at the antimeridian if it spans all longitudes.
    start = ordered[gaps.argmax()] if gaps.max() > period / 16 else ordered[0]
    return x + (wrap_longitude(centres, start + period * 0.499, period) - centres)[:, None, None]


def _compute_cell_ranges(cells: np.ndarray, is_complete: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum of each cell, with a margin for curvature between its nine points."""
    low, high = np.nanmin(cells, axis=(1, 2)), np.nanmax(cells, axis=(1, 2))
    curvature = sum(np.abs(np.diff(cells, 2, axis=axis)).max(axis=(1, 2)) for axis in (1, 2)) / 8
    # Incomplete cells cross the projection's horizon, where distortion grows quickly.
    margin = np.where(is_complete, curvature, (high - low)[is_complete].max())
    return np.stack([low - margin, high + margin])


def _compute_derivatives(cells: np.ndarray, profile: RasterProfile) -> tuple[np.ndarray, np.ndarray]:
    column_delta, row_delta = cells[:, 1, 2] - cells[:, 1, 0], cells[:, 2, 1] - cells[:, 0, 1]
    return column_delta * _GRID_SIZE / profile.width, row_delta * _GRID_SIZE / profile.height
