"""Recognising tile paths, and the position of each tile."""

import math
import re
from typing import NamedTuple

_SEPARATOR = r"[/\\]"
_NUMBER = r"(?:0|[1-9]\d{0,7})"
_WEB_PATH = re.compile(
    rf"(?P<root>.*){_SEPARATOR}(?P<zoom>1?\d|2[0-4]){_SEPARATOR}(?P<x>{_NUMBER}){_SEPARATOR}(?P<y>{_NUMBER})"
    r"(?:@\dx)?\.(?i:png|jpe?g|webp)"
)
_ORTHO4XP_PATH = re.compile(
    rf"(?P<root>.*{_SEPARATOR}Orthophotos(?={_SEPARATOR})|.*?(?={_SEPARATOR}[^/\\]+$)).*{_SEPARATOR}"
    rf"(?P<y>{_NUMBER})_(?P<x>{_NUMBER})_(?P<provider>[A-Za-z][\w@-]*?)(?P<zoom>1\d|2[0-2])\.(?i:jpg)"
)
_CDB_PATH = re.compile(
    rf"(?P<root>.*){_SEPARATOR}Tiles{_SEPARATOR}.*{_SEPARATOR}(?P<south>[NS]\d\d)(?P<west>[EW]\d{{3}})"
    r"_D004_S001_T001_L(?P<lod>C?\d\d)_U(?P<up>\d+)_R(?P<right>\d+)\.jp2"
)
_SIGNS = str.maketrans("NESWC", "++---")
_GEOCELL_WIDTHS = {50: 1, 70: 2, 75: 3, 80: 4, 89: 6, 90: 12}  # degrees, by the poleward latitude of the zone
_TEXTURE_TILES = 16  # web tiles along the side of an Ortho4XP texture


class TileFile(NamedTuple):
    """`row` and `column` count tiles of `level` from the north-west. A tile is `span` columns wide.

    The rows of a "web" tile are as named, and may count from the south. Each `layer` is a separate image.
    """

    path: str
    level: int
    row: int
    column: int
    span: int = 1
    layer: str = ""

    @property
    def key(self) -> tuple[int, int, int]:
        return self.level, self.row, self.column


class TileMatch(NamedTuple):
    layout: str  # "web", "ortho4xp" or "cdb"
    root: str
    tile: TileFile


def match_tile_path(path: str) -> TileMatch | None:
    """Return None unless the absolute `path` is a tile's."""
    if not path.lower().endswith((".png", ".jpg", ".jpeg", ".webp", ".jp2")):
        return None
    if match := _WEB_PATH.fullmatch(path):
        zoom, column, row = (int(match[name]) for name in ("zoom", "x", "y"))
        # A geodetic grid has two columns at level 0.
        is_in_range = row < 2**zoom and column < 2 ** (zoom + 1)
        return TileMatch("web", match["root"], TileFile(path, zoom, row, column)) if is_in_range else None
    if "_D004_" in path and (match := _CDB_PATH.fullmatch(path)):
        south, west, lod, up, right = (
            int(match[name].translate(_SIGNS)) for name in ("south", "west", "lod", "up", "right")
        )
        count, poleward = 1 << max(lod, 0), max(abs(south), abs(south + 1))
        span = next((width for latitude, width in _GEOCELL_WIDTHS.items() if poleward <= latitude), 0)
        tile = TileFile(path, lod, (90 - south) * count - 1 - up, (west + 180) * count + right * span, span)
        return (
            TileMatch("cdb", match["root"], tile)
            if span and -10 <= lod <= 23 and max(up, right) < count
            else None
        )
    if match := _ORTHO4XP_PATH.fullmatch(path):
        zoom, column, row = (int(match[name]) for name in ("zoom", "x", "y"))
        if not (row % _TEXTURE_TILES or column % _TEXTURE_TILES) and max(row, column) < 2**zoom:
            level = zoom - int(math.log2(_TEXTURE_TILES))
            tile = TileFile(
                path, level, row // _TEXTURE_TILES, column // _TEXTURE_TILES, layer=match["provider"]
            )
            return TileMatch("ortho4xp", match["root"], tile)
    return None


def get_parent_tile(tile: TileFile) -> TileFile:
    """Return the tile of the next coarser level, without a path. Below level 0, a CDB tile keeps its bounds."""
    if tile.level <= 0:
        return tile._replace(path="", level=tile.level - 1)
    column = tile.column // (2 * tile.span) * tile.span
    return tile._replace(path="", level=tile.level - 1, row=tile.row // 2, column=column)
