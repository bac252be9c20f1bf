"""Keeping the pixels that the first pass over a source decodes, for the later passes."""

from collections.abc import Sequence

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.raster.geo.warp import paste_block
from tsdehaze.raster.io.deflate_tiles import TileLayout
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.profile import Block, Raster

_MEMORY_CACHE_BYTES = 448 << 20  # for all sources of a job
_MIN_CACHED_FRACTION = 1 / 4  # of the pixels; less saves too little time for its memory


class MemoryCachedRaster:
    """Keeps each of `chunks` once it has been read whole. It pickles as `source`, without the pixels."""

    def __init__(self, source: FileSource, chunks: Sequence[Rect]) -> None:
        self.source, self.profile, self._index = source, source.profile, RectIndex(chunks)
        self._blocks: dict[Rect, Block] = {}

    def __reduce__(self) -> tuple[type["MemoryCachedRaster"], tuple[FileSource, Sequence[Rect]]]:
        return MemoryCachedRaster, (self.source, ())

    def read_stored_tiles(self, rect: Rect, layout: TileLayout) -> dict[Rect, bytes]:
        return self.source.read_stored_tiles(rect, layout)

    def read(self, rect: Rect) -> Block:
        chunks = [self._index.rects[index] for index in self._index.find_intersecting(rect)]
        if chunks == [rect] and rect not in self._blocks:
            self._blocks[rect] = self.source.read(rect)
        if sum(chunk.intersect(rect).area for chunk in chunks if chunk in self._blocks) < rect.area:
            return self.source.read(rect)
        if len(chunks) == 1:
            pixels, valid = self._blocks[chunks[0]].get_view(rect.to_slices(chunks[0]))
            return Block(pixels.copy(), None if valid is None else valid.copy())
        block = self.profile.create_empty_block(rect)
        for chunk in chunks:
            paste_block(self._blocks[chunk], chunk, block, rect)
        return block.get_view(rect.to_slices(rect))


def cache_in_memory(rasters: Sequence[Raster], runner: Runner) -> list[Raster]:
    """Share the budget among those of `rasters` that are files with fast random access, and return the others as is.

    A file with a slow decoder is cached only if all fits, as a copy on disk is otherwise faster.
    """
    sources = {
        index: raster
        for index, raster in enumerate(rasters)
        if isinstance(raster, FileSource) and not raster.has_slow_random_access and runner.shares_memory
    }
    sizes = (
        source.profile.bounds.area * (source.profile.pixel_bytes + source.profile.supports_nodata)
        for source in sources.values()
    )
    fraction, cached = _MEMORY_CACHE_BYTES / max(sum(sizes), 1), list(rasters)
    for index, source in sources.items():
        if fraction >= (1 if source.has_slow_decoder else _MIN_CACHED_FRACTION):
            chunks = source.list_chunks()
            cached[index] = MemoryCachedRaster(source, chunks[: int(fraction * len(chunks))])
    return cached
