"""A tile cache that avoids decoding the overlap of neighbouring blocks twice."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

from tsdehaze.core.rect import Rect
from tsdehaze.raster.geo.warp import paste_block
from tsdehaze.raster.profile import Block, Raster

_TILE_SIZE = 512
_CACHE_BYTES = 128 << 20


class TileCachedRaster:
    """Reads complete tiles, and caches those near a block's edge for the neighbouring blocks.

    A warp's read windows are not aligned with the source's tiles, and would decode each tile nearly twice.
    """

    def __init__(self, raster: Raster) -> None:
        self._source, self.profile = raster, raster.profile
        self._capacity = _CACHE_BYTES // (_TILE_SIZE**2 * self.profile.pixel_bytes)
        self._cache: OrderedDict[Rect, Future[Block]] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["TileCachedRaster"], tuple[Raster]]:
        return TileCachedRaster, (self._source,)

    def read(self, rect: Rect) -> Block:
        cached: dict[Rect, Future[Block]] = {}
        pending: dict[Rect, Future[Block]] = {}
        missing = []
        with self._lock:
            for tile in (tile.intersect(self.profile.bounds) for tile in rect.iter_grid_tiles(_TILE_SIZE)):
                if tile in self._cache:
                    cached[tile] = self._cache[tile]
                    self._cache.move_to_end(tile)
                    continue
                missing.append(tile)
                if tile.intersect(rect.pad(-_TILE_SIZE // 8)) != tile:
                    pending[tile] = self._cache[tile] = Future()
            while len(self._cache) > self._capacity:
                self._cache.popitem(last=False)
        block = self.profile.create_empty_block(rect)
        try:
            for run in _merge_adjacent_tiles(missing):
                run_block = self._source.read(run)
                paste_block(run_block, run, block, rect)
                for tile in pending.keys() & set(run.split_on_grid(_TILE_SIZE)):
                    pixels, valid = run_block.get_view(tile.to_slices(run))
                    pending.pop(tile).set_result(
                        Block(pixels.copy(), None if valid is None else valid.copy())
                    )
        except BaseException as error:
            for future in pending.values():
                future.set_exception(error)
            raise
        for tile, future in cached.items():  # wait last, so that two readers cannot deadlock
            paste_block(future.result(), tile, block, rect)
        return block.get_view(rect.to_slices(rect))


def _merge_adjacent_tiles(tiles: list[Rect]) -> list[Rect]:
    """Merge row-major `tiles` into few rectangles."""
    for _ in range(2):  # horizontally, then vertically
        runs: list[Rect] = []
        for rect in tiles:
            if runs and runs[-1].union(rect).area == runs[-1].area + rect.area:
                runs[-1] = runs[-1].union(rect)
            else:
                runs.append(rect)
        tiles = runs
    return tiles
