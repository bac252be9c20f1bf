"""The tiles of one directory, on their global grid."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.io.signature import get_file_signature
from tsdehaze.raster.tiles.decoding import read_tile_image, read_tile_size
from tsdehaze.raster.tiles.layouts import TileFile, get_parent_tile, match_tile_path

_MERCATOR_EDGE = math.pi * 6378137
_CDB_TILE_SIZE = 1024
_MAX_COMPARED_PAIRS = 24


@dataclass(frozen=True)
class TileSet:
    """`layout` is "xyz", "tms", "ortho4xp" or "cdb". `tile_extent` is a tile's height at level 0, in CRS units."""

    root: str
    layout: str
    epsg: int
    tile_extent: float
    tile_size: int
    tiles: Sequence[TileFile]  # with rows from the north; an Ortho4XP texture may have several copies
    warnings: tuple[str, ...] = ()

    @property
    def crs(self) -> CRS:
        return CRS.from_epsg(self.epsg)

    def get_transform(self, level: int, span: int = 1) -> Affine:
        """Return the transform of the global grid of `level`, for pixels that are `span` times as wide as high."""
        size = self.tile_extent / self.tile_size / 2.0**level
        west, north = (-180, 90) if self.epsg == 4326 else (-_MERCATOR_EDGE, _MERCATOR_EDGE)
        if self.epsg == 4326 and self.tile_extent == 360:  # one tile, whose corner is at the south pole
            north = 270
        return Affine(size * span, 0, west, 0, -size, north)

    def get_pixel_rect(self, tile: TileFile, level: int, span: int = 1) -> Rect:
        """Return the bounds of `tile` on the grid of `get_transform`. `level` must not be coarser than the tile's."""
        size = round(self.tile_size * 2.0 ** (level - max(tile.level, 0)))
        return Rect.from_size(size, size * tile.span // span, tile.row * size, tile.column * size // span)

    def find_imagery_levels(self) -> set[int]:
        """Return the levels that have a tile without finer tiles under it. The other levels are overviews."""
        if self.layout == "ortho4xp":
            return {tile.level for tile in self.tiles}
        coarsest, ancestors = min(tile.level for tile in self.tiles), set()
        for tile in self.tiles:
            while tile.level > coarsest and (tile := get_parent_tile(tile)).key not in ancestors:
                ancestors.add(tile.key)
        return {tile.level for tile in self.tiles if tile.key not in ancestors}


def separate_tile_sets(paths: Iterable[str]) -> tuple[list[TileSet], list[str]]:
    """Return the tile sets among the absolute `paths`, and the other paths."""
    groups, others = defaultdict(list), []
    for path in paths:
        if match := match_tile_path(path):
            groups[match.root, match.layout].append(match.tile)
        else:
            others.append(path)
    tile_sets = []
    for (root, layout), tiles in sorted(groups.items()):
        if tile_set := _create_tile_set(root, layout, sorted(tiles)):
            tile_sets.append(tile_set)
        else:
            others += [tile.path for tile in tiles]
    return tile_sets, others


def _create_tile_set(root: str, layout: str, tiles: list[TileFile]) -> TileSet | None:
    """Return None for images that have the names of tiles but not their shape, such as photographs filed by date."""
    if layout == "cdb":
        # An empty file deletes a tile of the previous CDB Version.
        tiles = [tile for tile in tiles if get_file_signature(tile.path)[0] != 0]
        return TileSet(root, layout, 4326, 1, _CDB_TILE_SIZE, tiles) if tiles else None
    sizes = Counter(filter(None, (read_tile_size(tile.path) for tile in tiles[:: -(-len(tiles) // 5)])))
    height, width = sizes.most_common(1)[0][0] if sizes else (256, 256)
    if height != width or width.bit_count() != 1:
        return None
    if layout == "ortho4xp":
        return TileSet(root, layout, 3857, 2 * _MERCATOR_EDGE, width, tiles)
    is_south_up, geodetic_extent = _read_web_metadata(Path(root))
    if geodetic_extent is None and any(tile.column >= 2**tile.level for tile in tiles):
        geodetic_extent = 180
    warnings: tuple[str, ...] = ()
    if is_south_up is None and (is_south_up := _detect_south_up(tiles, width)) is None:
        warnings = (
            f"{root} has no adjacent rows of tiles that show their order, so it is read as XYZ; "
            "if it is TMS, add a tilemapresource.xml file.",
        )
    if is_south_up:
        tiles = [tile._replace(row=2**tile.level - 1 - tile.row) for tile in tiles]
    epsg, extent = (4326, geodetic_extent) if geodetic_extent else (3857, 2 * _MERCATOR_EDGE)
    return TileSet(root, "tms" if is_south_up else "xyz", epsg, extent, width, tiles, warnings)


def _read_web_metadata(root: Path) -> tuple[bool | None, float | None]:
    """Return whether rows count from the south, and the degrees that a geodetic tile spans at level 0."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        scheme = json.loads((root / ".tsdehaze" / "store.json").read_bytes())["scheme"]
        return scheme["format"] == "tms", 180 if scheme["grid"] == "geodetic" else None
    with suppress(OSError):
        text = (root / "tilemapresource.xml").read_text(errors="replace")
        if not re.search(r"<SRS>\s*EPSG:4326", text):
            return True, None
        # gdal2tiles has one geodetic tile at level 0 unless --tmscompatible is given.
        level = re.search(r'units-per-pixel="([\d.eE+-]+)"\s+order="(\d+)"', text)
        width = re.search(r'<TileFormat[^>]*\bwidth="(\d+)"', text)
        is_single = level and width and float(level[1]) * 2 ** int(level[2]) * int(width[1]) > 270
        return True, 360 if is_single else 180
    for name in ("tiles.json", "metadata.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            return json.loads((root / name).read_bytes())["scheme"] == "tms", None
    return None, None


def _detect_south_up(tiles: Sequence[TileFile], tile_size: int) -> bool | None:
    """Compare the edges of tiles in consecutive rows, which continue each other in only one order."""
    paths = {tile.key: tile.path for tile in tiles}
    pairs = [
        (path, paths[level, row + 1, column])
        for (level, row, column), path in sorted(paths.items(), reverse=True)
        if (level, row + 1, column) in paths
    ]
    north_up_error = south_up_error = 0.0
    for pair in pairs[:: -(-len(pairs) // _MAX_COMPARED_PAIRS) or 1]:
        with suppress(InputError):  # reported when the tile is read
            first, second = (
                read_tile_image(path, (tile_size, tile_size)).astype(np.float32) for path in pair
            )
            north_up_error += np.abs(first[-1, :, :3] - second[0, :, :3]).mean()
            south_up_error += np.abs(first[0, :, :3] - second[-1, :, :3]).mean()
    if min(north_up_error, south_up_error) >= 0.9 * max(north_up_error, south_up_error):
        return None
    return bool(south_up_error < north_up_error)
