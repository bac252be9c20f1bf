"""Global tile grids."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from tsdehaze.core.rect import Rect
from tsdehaze.raster.geo.coordinates import transform_points
from tsdehaze.raster.geo.footprint import WGS84, Bounds

MERCATOR_EDGE = math.pi * 6378137
MERCATOR_LATITUDE = math.degrees(math.atan(math.sinh(math.pi)))
_MAX_TEXTURE_SIZE = 16384  # of common graphics cards
_LEVEL_TOLERANCE = 0.1  # pixels up to 7% larger than the input's do not justify four times the tiles


class Tile(NamedTuple):
    """Rows count from the grid's northern edge, columns from 180 degrees west.

    Below level 0 a tile keeps its bounds, and its side length in pixels halves with each level.
    """

    level: int
    row: int
    column: int

    @property
    def index_rect(self) -> Rect:
        """The 1x1 rectangle of the tile's row and column."""
        return Rect.from_size(1, 1, self.row, self.column)

    @property
    def parent(self) -> "Tile":
        shift = self.level > 0
        return Tile(self.level - 1, self.row >> shift, self.column >> shift)

    @property
    def children(self) -> list["Tile"]:
        level, row, column = self
        if level < 0:
            return [Tile(level + 1, row, column)]
        return [
            Tile(level + 1, 2 * row + row_bit, 2 * column + column_bit)
            for row_bit in (0, 1)
            for column_bit in (0, 1)
        ]


class Zone(NamedTuple):
    """A latitude band of equally wide tiles, from `first_row` of level 0 to the next zone."""

    first_row: int
    columns: int
    shape: tuple[int, int]  # of a tile, in pixels


@dataclass(frozen=True)
class Grid:
    """A grid that spans all longitudes, from `-east` to `east` and `-north` to `north` in CRS units."""

    crs: CRS
    east: float
    north: float
    rows: int  # at level 0
    zones: tuple[Zone, ...]

    def get_zone(self, tile: Tile) -> Zone:
        if len(self.zones) == 1:
            return self.zones[0]
        row = tile.row >> max(tile.level, 0)
        return self.zones[bisect_right(self.zones, row, key=lambda zone: zone.first_row) - 1]

    def get_extent(self, level: int, zone: Zone) -> Rect:
        """Return the rows and columns of a global grid with the tile width of `zone`."""
        return Rect.from_size(self.rows, zone.columns).scale_up(1 << max(level, 0))

    def contains_tile(self, tile: Tile) -> bool:
        extent = self.get_extent(tile.level, self.get_zone(tile))
        return 0 <= tile.row < extent.bottom and 0 <= tile.column < extent.right

    def get_tile_shape(self, tile: Tile) -> tuple[int, int]:
        height, width = self.get_zone(tile).shape
        return (height, width) if tile.level >= 0 else (height >> -tile.level, width >> -tile.level)

    def get_pixel_rect(self, tile: Tile) -> Rect:
        """Return the tile's pixels in the global grid of its level and zone."""
        height, width = self.get_tile_shape(tile)
        return Rect.from_size(height, width, tile.row * height, tile.column * width)

    def get_global_grid(self, level: int, zone: Zone) -> tuple[CRS, Affine, int, int]:
        """Return the CRS, transform, height and width of a raster that spans the Earth."""
        height, width = (
            int(length * 2.0**level) for length in (self.rows * zone.shape[0], zone.columns * zone.shape[1])
        )
        transform = Affine(2 * self.east / width, 0, -self.east, 0, -2 * self.north / height, self.north)
        return self.crs, transform, height, width

    def get_transform(self, tile: Tile) -> Affine:
        (a, _, west, _, e, north), rect = (
            self.get_global_grid(tile.level, self.get_zone(tile))[1][:6],
            self.get_pixel_rect(tile),
        )
        return Affine(a, 0, west + a * rect.left, 0, e, north + e * rect.top)

    def get_bounds(self, tile: Tile) -> Bounds:
        transform, (height, width) = self.get_transform(tile), self.get_tile_shape(tile)
        return transform.c, transform.f + height * transform.e, transform.c + width * transform.a, transform.f

    def get_pixel_height(self, level: int) -> float:
        return -self.get_global_grid(level, self.zones[0])[1].e

    def project_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (n, 4) boxes from degrees to the grid's units, clipped to its latitude range."""
        limit = 90 if self.crs.is_geographic else MERCATOR_LATITUDE
        latitudes = boxes[:, 1::2].clip(-limit, limit)
        projected = boxes * (self.east / 180)  # pyproj would wrap what lies past the antimeridian
        projected[:, 1::2] = transform_points(WGS84.wkt, self.crs.wkt, np.zeros_like(latitudes), latitudes)[1]
        return projected

    def project_bounds(self, bounds: Bounds) -> Bounds:
        west, south, east, north = self.project_boxes(np.array([bounds]))[0].tolist()
        return west, south, east, north

    def snap_bounds(self, bounds: Bounds, level: int) -> Bounds:
        """Project `bounds` and expand them to pixel edges; GDAL would otherwise shift the pixels to fit."""
        pixel_size = self.get_pixel_height(level)
        edges = _round_outward(np.reshape(self.project_bounds(bounds), (2, 2)).T / pixel_size) * pixel_size
        west, south, east, north = edges.ravel().tolist()
        return west, south, east, north

    def list_tiles(self, boxes: np.ndarray, level: int) -> list[Tile]:
        """Return the tiles that the projected `boxes` intersect."""
        return [
            Tile(level, row, column)
            for rect in self.find_tile_ranges(boxes, level)
            for row in range(rect.top, rect.bottom)
            for column in range(rect.left, rect.right)
        ]

    def find_tile_ranges(self, boxes: np.ndarray, level: int) -> list[Rect]:
        """Return disjoint rectangles of the tile indices that the projected `boxes` intersect."""
        scale = 1 << max(level, 0)
        zone_edges = [*(zone.first_row for zone in self.zones), self.rows]
        rects: list[Rect] = []
        for zone, (first, last) in zip(self.zones, pairwise(zone_edges), strict=True):
            extent = self.get_extent(level, zone)
            rows = (1 - boxes[:, [3, 1]] / self.north) * extent.bottom / 2
            columns = (1 + boxes[:, [0, 2]] / self.east) * extent.right / 2
            top, bottom = _round_outward(rows).clip(first * scale, last * scale)
            left, right = _round_outward(columns)
            wrap_offset = left // extent.right * extent.right
            spans = np.stack([top, bottom, left - wrap_offset, right - wrap_offset], axis=1)[top < bottom]
            spans = np.concatenate([spans, spans - [0, 0, extent.right, extent.right]])
            spans[:, 2:] = spans[:, 2:].clip(0, extent.right)
            rects += _iter_disjoint_rects(spans[spans[:, 2] < spans[:, 3]])
        return rects


type TileReader = Callable[[Tile], bytes | None]  # returns None for a missing tile; must be picklable


def _round_outward(ranges: np.ndarray) -> np.ndarray:
    """Round each range outward to integers. A range that ends on a tile's edge excludes the next tile."""
    return np.stack([np.floor(ranges[:, 0] + 1e-6), np.ceil(ranges[:, 1] - 1e-6)]).astype(np.int64)


def _iter_disjoint_rects(spans: np.ndarray) -> Iterator[Rect]:
    """Decompose the union of (n, 4) rectangles, each given as top, bottom, left and right."""
    spans = spans[spans[:, 2].argsort()]
    for top, bottom in pairwise(sorted(set(spans[:, :2].ravel().tolist()))):
        lefts, rights = spans[(spans[:, 0] <= top) & (top < spans[:, 1]), 2:].T
        max_rights = np.maximum.accumulate(rights)
        starts = np.flatnonzero(lefts > np.append(-1, max_rights[:-1]))
        for start, stop in pairwise([*starts, len(lefts)]):
            yield Rect(top, int(lefts[start]), bottom, int(max_rights[stop - 1]))


def _create_zoned_grid(
    widths: dict[int, float], rows_per_degree: int, height: int, max_aspect_ratio: int
) -> Grid:
    """`widths` maps the poleward latitude of each zone to its tile width in degrees."""
    edges = [*sorted(widths, reverse=True), *(-latitude for latitude in sorted(widths))]
    zones = []
    for north, south in pairwise(edges):
        width = widths[max(abs(north), abs(south))]
        shape = height, min(height * min(round(width * rows_per_degree), max_aspect_ratio), _MAX_TEXTURE_SIZE)
        zones.append(Zone((90 - north) * rows_per_degree, round(360 / width), shape))
    return Grid(WGS84, 180, 90, 180 * rows_per_degree, tuple(zones))


def create_mercator_grid(tile_size: int) -> Grid:
    return Grid(CRS.from_epsg(3857), MERCATOR_EDGE, MERCATOR_EDGE, 1, (Zone(0, 1, (tile_size, tile_size)),))


def create_geodetic_grid(tile_size: int) -> Grid:
    return Grid(WGS84, 180, 90, 1, (Zone(0, 2, (tile_size, tile_size)),))


def create_geocell_grid(tile_size: int) -> Grid:
    """The geocells of OGC CDB."""
    return _create_zoned_grid({50: 1, 70: 2, 75: 3, 80: 4, 89: 6, 90: 12}, 1, tile_size, max_aspect_ratio=1)


def create_bucket_grid(height: int) -> Grid:
    """The buckets of FlightGear. Beyond latitude 22, a bucket is about twice as wide as tall in metres."""
    return _create_zoned_grid(
        {22: 0.125, 62: 0.25, 76: 0.5, 83: 1, 86: 2, 89: 4, 90: 12}, 8, height, max_aspect_ratio=2
    )


def create_degree_grid(height: int) -> Grid:
    """The 1-degree cells of X-Plane. Tiles narrow towards the poles, as the cells do on the ground."""
    halvings_by_north = {90: 3, 83: 2, 76: 1, 60: 0, -60: 1, -76: 2, -83: 3}
    zones = (Zone(90 - north, 360, (height, height >> count)) for north, count in halvings_by_north.items())
    return Grid(WGS84, 180, 90, 180, tuple(zones))


# The keys are stored in manifests.
GRID_FACTORIES = {
    "mercator": create_mercator_grid,
    "geodetic": create_geodetic_grid,
    "geocells": create_geocell_grid,
    "buckets": create_bucket_grid,
    "degrees": create_degree_grid,
}


def count_halvings(target_size: float, size: float) -> int:
    """Return how many times the pixel size `size` must be halved to reach `target_size`."""
    return math.ceil(math.log2(size / target_size) - _LEVEL_TOLERANCE)
