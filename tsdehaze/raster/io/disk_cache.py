"""A decoded on-disk copy of a source with slow random access: strips, JPEG 2000, HTTP."""

import shutil
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.raster.geo.warp import paste_block
from tsdehaze.raster.io.source import Source
from tsdehaze.raster.profile import Block, Raster, RasterProfile

_MAX_SLOW_DECODER_BYTES = 2**33  # bytes; beyond the page cache, a disk is no faster than decoding again
_ALL_VALID = np.ones(0, bool)


@dataclass(frozen=True)
class DiskCachedRaster:
    """A raster whose chunks are in `array_store`. Pixels outside the chunks are invalid."""

    profile: RasterProfile
    array_store: ArrayStore
    index: RectIndex

    def read(self, rect: Rect) -> Block:
        block = self.profile.create_empty_block(rect)
        for chunk_index in self.index.find_intersecting(rect):
            chunk = self.index.rects[chunk_index]
            mask = self.array_store.get(f"valid_{chunk.name}")
            pixels = self.array_store.get(f"pixels_{chunk.name}")
            paste_block(Block(pixels, mask if mask.size else None), chunk, block, rect)
        return block.get_view(rect.to_slices(rect))


def cache_source_on_disk(
    source: Source, work: WorkDirectory, runner: Runner, *, passes: int = 1, reserve: int = 0
) -> Raster:
    """Return a cached copy if that is faster and the disk has space for it plus `reserve` bytes, else `source`."""
    chunks = source.list_chunks()
    area = sum(chunk.area for chunk in chunks)
    required_bytes = area * (source.profile.pixel_bytes + 1)
    saves_decoding = source.has_slow_decoder and passes > 1 and required_bytes <= _MAX_SLOW_DECODER_BYTES
    if not (source.has_slow_random_access or saves_decoding) or len(chunks) == passes == 1:
        return source
    if not (work.path / "source").exists() and shutil.disk_usage(work.path).free < required_bytes + reserve:
        return source
    array_store = work.create_array_store("source")
    is_stored = runner.map("read", partial(_copy_chunk, source, array_store), chunks, area)
    return DiskCachedRaster(source.profile, array_store, RectIndex(list(compress(chunks, is_stored))))


def _copy_chunk(source: Source, array_store: ArrayStore, chunk: Rect) -> bool:
    """Store the chunk unless it equals an empty block. Return whether it is stored."""
    if is_block_saved(array_store, chunk):
        return True
    block = source.read(chunk)
    if block.is_empty and block.pixels.tobytes() == source.profile.create_empty_block(chunk).pixels.tobytes():
        return False
    save_block(array_store, chunk, block)
    return True


def save_block(array_store: ArrayStore, chunk: Rect, block: Block) -> None:
    array_store.put(f"pixels_{chunk.name}", block.pixels)
    array_store.put(f"valid_{chunk.name}", _ALL_VALID if block.valid is None else block.valid)


def is_block_saved(array_store: ArrayStore, chunk: Rect) -> bool:
    return array_store.contains_key(f"pixels_{chunk.name}") and array_store.contains_key(
        f"valid_{chunk.name}"
    )
