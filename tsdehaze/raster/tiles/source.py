"""A tile directory as one raster."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import cv2
import numpy as np
from affine import Affine

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.raster.bands import RGB
from tsdehaze.raster.io.header import check_size
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.pixel_ops import match_value_range
from tsdehaze.raster.profile import Band, Block, Georeference, RasterProfile
from tsdehaze.raster.tiles.decoding import read_tile_image
from tsdehaze.raster.tiles.layouts import TileFile
from tsdehaze.raster.tiles.tile_set import TileSet

_CHUNK_SIZE = 2048
_MAX_ENLARGEMENT = 64  # pixels of a mosaic per pixel of its tiles
_CACHE_BYTES = 2**27
_METRES_PER_DEGREE = 111_320


class _TileCache:
    """Keeps the last decoded tiles, because small reads would decode a large tile many times."""

    def __init__(self) -> None:
        self._images: OrderedDict[str, np.ndarray] = OrderedDict()
        self._byte_count, self._lock = 0, threading.Lock()

    def __reduce__(self) -> tuple[type["_TileCache"], tuple[()]]:
        return _TileCache, ()

    def read_image(self, path: str, shape: tuple[int, int], *, keeps_image: bool) -> np.ndarray:
        with self._lock:
            if (image := self._images.get(path)) is not None:
                self._images.move_to_end(path)
                return image
        image = read_tile_image(path, shape)
        with self._lock:
            if keeps_image and path not in self._images:
                self._images[path] = image
                self._byte_count += image.nbytes
                while self._byte_count > _CACHE_BYTES:
                    self._byte_count -= self._images.popitem(last=False)[1].nbytes
        return image


@dataclass(frozen=True, kw_only=True)
class TileSource(FileSource):
    """Later `tiles` cover earlier ones. Those of a coarser level or a wider geocell are enlarged to the grid."""

    tiles: Sequence[TileFile] = field(compare=False)
    index: RectIndex = field(compare=False)  # of `tiles`, in the raster's pixels
    tile_size: int
    cache: _TileCache = field(default_factory=_TileCache, compare=False)

    def list_chunks(self) -> list[Rect]:
        size = max(_CHUNK_SIZE, self.tile_size)
        # Chunks are aligned with the tiles, so that each is decoded once.
        top, left = self.index.rects[-1].top % size, self.index.rects[-1].left % size
        grid = {
            cell for rect in self.index.rects for cell in rect.translate(-top, -left).iter_grid_tiles(size)
        }
        return [cell.translate(top, left).intersect(self.profile.bounds) for cell in sorted(grid)]

    def _read_window(self, rect: Rect, shape: tuple[int, int]) -> Block:
        if shape != rect.shape:
            return self._read_decimated_window(rect, shape)
        pixels, valid = self.profile.create_empty_block(rect)
        assert valid is not None
        for index in reversed(self.index.find_intersecting(rect)):
            part = self.index.rects[index].intersect(rect)
            target, is_filled = pixels[slices := part.to_slices(rect)], valid[slices]
            if is_filled.all():
                continue
            image = self._read_tile_part(index, part)
            is_visible = image[..., 3] > 0 if image.shape[2] == 4 else np.ones(part.shape, bool)
            if image.shape[2] != pixels.shape[2]:
                image = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA if image.shape[2] == 3 else cv2.COLOR_RGBA2RGB)
            if is_filled.any():
                np.copyto(target, image, where=~is_filled[..., None])
            else:
                target[:] = image
            is_filled |= is_visible
        if self.profile.nodata is not None:
            valid &= ~match_value_range(np.ascontiguousarray(pixels[..., :3]), *(self.profile.nodata,) * 2)
        return Block(pixels, None if valid.all() else valid)

    def _read_decimated_window(self, rect: Rect, shape: tuple[int, int]) -> Block:
        step = math.ceil(max(rect.height / shape[0], rect.width / shape[1]))
        result = self.profile.create_empty_block(bounds := Rect.from_size(*shape))
        assert result.valid is not None
        for chunk in self.list_chunks():
            if (cells := Rect(*(-(-edge // step) for edge in chunk))).area:
                index = slice(-chunk.top % step, None, step), slice(-chunk.left % step, None, step)
                pixels, valid = self.read(chunk).get_view(index)
                result.pixels[cells.to_slices(bounds)] = pixels
                result.valid[cells.to_slices(bounds)] = True if valid is None else valid
        return result

    def _read_tile_part(self, index: int, part: Rect) -> np.ndarray:
        tile, rect = self.tiles[index], self.index.rects[index]
        size = self.tile_size >> max(-tile.level, 0)
        image = self.cache.read_image(tile.path, (size, size), keeps_image=part != rect)
        if rect.shape == (size, size):
            return image[part.to_slices(rect)]
        x_scale, y_scale = size / rect.width, size / rect.height
        matrix = np.array(
            [
                [x_scale, 0, (part.left - rect.left + 0.5) * x_scale - 0.5],
                [0, y_scale, (part.top - rect.top + 0.5) * y_scale - 0.5],
            ]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, matrix, part.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def select_imagery_tiles(tile_set: TileSet, resolution: float | None = None) -> list[TileFile]:
    """Return the tiles of the levels that are not overviews. With `resolution`, an overview replaces finer levels."""
    levels = tile_set.find_imagery_levels()
    if resolution:
        unit = _METRES_PER_DEGREE if tile_set.epsg == 4326 else 1
        sufficient_levels = [
            level
            for level in {tile.level for tile in tile_set.tiles}
            if tile_set.get_transform(level).a * unit <= resolution
        ]
        if sufficient_levels and tile_set.layout != "ortho4xp":
            levels = {min(level, *sufficient_levels) for level in levels}
    return [tile for tile in tile_set.tiles if tile.level in levels]


def create_tile_source(
    name: str, tile_set: TileSet, tiles: Sequence[TileFile], nodata: float | None = None
) -> TileSource:
    """Return a mosaic of `tiles` on the grid of the finest. Pixels of the value `nodata` in all bands are invalid."""
    files = tuple(tile.path for tile in tiles)
    tiles = sorted(
        {(tile.layer, tile.key): tile for tile in tiles}.values(), key=lambda tile: (tile.level, tile.layer)
    )
    level, span = tiles[-1].level, math.gcd(*(tile.span for tile in tiles))
    rects = [tile_set.get_pixel_rect(tile, level, span) for tile in tiles]
    extent = reduce(Rect.union, rects)
    transform = tile_set.get_transform(level, span) @ Affine.translation(extent.left, extent.top)
    has_alpha = any(not tile.path.lower().endswith((".jpg", ".jpeg", ".jp2")) for tile in tiles)
    has_gaps = (
        sum(rect.area for rect in {rect for rect in rects if rect.shape == rects[0].shape}) < extent.area
    )
    profile = RasterProfile(
        *extent.shape,
        "uint8",
        tuple(map(Band, (*RGB, "alpha")))[: 3 + has_alpha],
        (0, 1, 2),
        alpha_band=3 if has_alpha else None,
        nodata=nodata,
        has_mask_band=has_gaps and not has_alpha,
        georeference=Georeference(tile_set.crs, transform),
        jpeg_tiles={tile.key: tile.path for tile in tiles if tile.path.lower().endswith((".jpg", ".jpeg"))},
    )
    return TileSource(
        name,
        profile,
        files,
        (tile_set.tile_size,) * 2,
        has_slow_random_access=tile_set.layout == "cdb" or tile_set.tile_size > _CHUNK_SIZE,
        warnings=tile_set.warnings,
        has_slow_decoder=True,
        tiles=tiles,
        index=RectIndex([rect.translate(-extent.top, -extent.left) for rect in rects]),
        tile_size=tile_set.tile_size,
    )


def open_tile_set(
    name: str,
    tile_set: TileSet,
    bands: Sequence[int] | None,
    nodata: float | None,
    reference_resolution: float | None,
) -> TileSource:
    """Return a mosaic that has each location from the finest level that covers it. See `open_imagery`."""
    check_tile_options(name, bands, nodata)
    source = create_tile_source(name, tile_set, select_imagery_tiles(tile_set, reference_resolution), nodata)
    if reference_resolution is None:
        check_size(name, *source.profile.bounds.shape)
        if (
            sum(rect.area for rect in source.index.rects)
            > _MAX_ENLARGEMENT * len(source.tiles) * source.tile_size**2
        ):
            raise InputError(
                f"{name} has levels that cover very different areas, so most of one mosaic would be enlarged; "
                "give the directory of one level, or use tsdehaze batch without --format, which keeps every level."
            )
    return source


def check_tile_options(name: str, bands: Sequence[int] | None, nodata: float | None) -> None:
    if bands and tuple(bands) != (1, 2, 3):
        raise InputError(f"The tiles of {name} are red, green and blue; omit --bands.")
    if nodata is not None and nodata not in range(256):
        raise InputError(f"{name} is uint8 and cannot hold {nodata:g}; change --nodata.")
