"""Encoding a raster region by region into compressed tiles, overviews included."""

import struct
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tsdehaze.core.array_store import DirectoryArrayStore
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs.geotiff.codec import TileCodec
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.io.deflate_tiles import DeflateTileView
from tsdehaze.raster.io.disk_cache import DiskCachedRaster, is_block_saved, save_block
from tsdehaze.raster.pixel_ops import select_bands
from tsdehaze.raster.profile import Block, Raster, RasterProfile
from tsdehaze.raster.resample import downsample_block, fill_nearest_valid

# GDAL's COG layout puts a tile's length before it and repeats its last four bytes after it.
LEADER_SIZE = TRAILER_SIZE = 4


class ByteRange(NamedTuple):
    """A slice of the array stored under `name`."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Level:
    """The full-resolution image or an overview. `sizes` is (tile row, tile column, plane), framing included."""

    bounds: Rect
    sizes: np.ndarray
    array_store: DirectoryArrayStore
    byte_ranges: list[list[ByteRange]]  # for each row of tiles

    @property
    def byte_count(self) -> int:
        return int(self.sizes.sum(dtype=np.int64))


# Takes the full-resolution level and the number of its rows of tiles that are encoded.
type RowCallback = Callable[[Level, int], None]


@dataclass(frozen=True)
class _EncodingPass:
    """Encodes `depth` levels of each region, and stores a downsampled copy for the next pass, if any."""

    raster: Raster
    codec: TileCodec
    has_mask: bool
    array_store: DirectoryArrayStore
    depth: int
    next_pass_store: DirectoryArrayStore | None
    copied_rows: int  # pixel rows whose tiles were moved from `array_store` to the final file


def encode_levels(
    raster: Raster,
    has_mask: bool,
    codec: TileCodec,
    copied_rows: int,
    work: WorkDirectory,
    runner: Runner,
    coverage: Coverage,
    row_callback: RowCallback,
) -> list[Level]:
    """Return every level, full resolution first. `copied_rows` rows of its tiles are already assembled.

    `row_callback` is called after each row of regions but the last.
    """
    profile, tile = raster.profile, codec.creation_options.block_size
    # Down to one tile. Readers tell levels apart by their width, so a thin strip stops at one column.
    overview_count = min(profile.bounds.count_overview_levels(tile), (profile.width - 1).bit_length())
    level_count = 1 + overview_count * codec.creation_options.has_overviews
    max_depth = max(profile.region_size // tile, 1).bit_length()
    levels: list[Level] = []
    while True:
        first_level, depth = len(levels), min(max_depth, level_count - len(levels))
        next_pass_store = (
            work.create_array_store(f"level{first_level + depth}")
            if first_level + depth < level_count
            else None
        )
        # Most files need one pass; a subdirectory for it would slow a batch of small files.
        array_store = (
            work.create_array_store(f"regions{first_level}")
            if first_level
            else DirectoryArrayStore(work.path)
        )
        encoding_pass = _EncodingPass(
            raster,
            codec,
            has_mask,
            array_store,
            depth,
            next_pass_store,
            0 if first_level else copied_rows * tile,
        )
        bounds = raster.profile.bounds
        regions = list(bounds.split_on_grid(tile << (max_depth - 1)))
        data_regions = list(filter(coverage.intersects, regions))
        stage, pixels = (
            ("overviews", 0) if first_level else ("write", sum(region.area for region in data_regions))
        )
        nodata_sizes = _store_nodata_regions(encoding_pass, set(regions).difference(data_regions))
        encode_region = partial(_encode_and_store_region, encoding_pass)
        pass_levels = _create_levels(encoding_pass)
        with closing(runner.iter_results(stage, encode_region, data_regions, pixels)) as data_sizes:
            for region in regions:
                _index_region(
                    pass_levels,
                    tile,
                    region,
                    nodata_sizes[region] if region in nodata_sizes else next(data_sizes),
                )
                if not first_level and region.right == bounds.right and region.bottom < bounds.bottom:
                    row_callback(pass_levels[0], region.bottom // tile)
        levels += pass_levels
        if next_pass_store is None:
            return levels
        downsampled_rect = bounds.scale_down(2**depth)
        index = RectIndex([region.scale_down(2**depth) for region in data_regions])
        coverage = Coverage(index)
        raster = DiskCachedRaster(
            replace(profile, height=downsampled_rect.height, width=downsampled_rect.width),
            next_pass_store,
            index,
        )


def _get_region_keys(region: Rect) -> tuple[str, str, str]:
    """Return the keys of the tiles of the pass's first level, of those of its other levels, and of their sizes."""
    return f"tiles_{region.name}", f"overviews_{region.name}", f"sizes_{region.name}"


def _encode_and_store_region(encoding_pass: _EncodingPass, region: Rect) -> np.ndarray:
    """Return the framed size of each tile and mask tile, in storage order."""
    array_store, keys = encoding_pass.array_store, _get_region_keys(region)
    downsampled_rect = region.scale_down(2**encoding_pass.depth)
    required_keys = keys[1:] if region.bottom <= encoding_pass.copied_rows else keys
    if all(map(array_store.contains_key, required_keys)) and (
        not encoding_pass.next_pass_store or is_block_saved(encoding_pass.next_pass_store, downsampled_rect)
    ):
        return np.array(array_store.get(keys[-1]))
    arrays, block = _encode_region(encoding_pass, *_read_region(encoding_pass, region))
    if encoding_pass.next_pass_store:
        save_block(
            encoding_pass.next_pass_store,
            downsampled_rect,
            downsample_block(block, encoding_pass.raster.profile),
        )
    return _store_region(encoding_pass, region, arrays)


def _store_region(encoding_pass: _EncodingPass, region: Rect, arrays: list[np.ndarray]) -> np.ndarray:
    """Store the arrays of `_get_region_keys`, and return the last."""
    for key, array in zip(_get_region_keys(region), arrays, strict=True):
        encoding_pass.array_store.put(key, array)
    return arrays[-1]


def _read_region(encoding_pass: _EncodingPass, region: Rect) -> tuple[Block, dict[Rect, bytes]]:
    """Also return, by their rectangles in the block, the tiles that can be copied from the input."""
    raster, layout = encoding_pass.raster, encoding_pass.codec.copyable_layout
    if not (layout and isinstance(raster, DeflateTileView)):
        return raster.read(region), {}
    block, tiles = raster.read_with_tiles(region, layout)
    return block, {
        tile.intersect(region).translate(-region.top, -region.left): data for tile, data in tiles.items()
    }


def _store_nodata_regions(encoding_pass: _EncodingPass, regions: set[Rect]) -> dict[Rect, np.ndarray]:
    """Store regions without a valid pixel: nothing is read, and each shape is encoded once."""
    samples = {region.shape: region for region in regions}
    encoded = {
        shape: _encode_region(encoding_pass, encoding_pass.raster.profile.create_empty_block(region), {})[0]
        for shape, region in samples.items()
    }
    return {region: _store_region(encoding_pass, region, encoded[region.shape]) for region in regions}


def _encode_region(
    encoding_pass: _EncodingPass, block: Block, copied_tiles: dict[Rect, bytes]
) -> tuple[list[np.ndarray], Block]:
    """Return the arrays of `_get_region_keys`, and the block of the last level."""
    profile, codec = encoding_pass.raster.profile, encoding_pass.codec
    first_level, other_levels = list[bytes](), list[bytes]()
    for step in range(encoding_pass.depth):
        block, encoded = (downsample_block(block, profile), other_levels) if step else (block, first_level)
        bounds = Rect.from_size(*block.pixels.shape[:2])
        for tile in bounds.split_on_grid(codec.creation_options.block_size):
            view = block.get_view(tile.to_slices(bounds))
            encoded.append((None if step else copied_tiles.get(tile)) or _encode_tile(view, profile, codec))
            if encoding_pass.has_mask:
                encoded.append(codec.encode_mask(view.valid))
    sizes = np.array(
        [LEADER_SIZE + len(data) + TRAILER_SIZE for data in first_level + other_levels], np.uint32
    )
    return [_frame_tiles(first_level), _frame_tiles(other_levels), sizes], block


def _frame_tiles(tiles: list[bytes]) -> np.ndarray:
    parts = (part for data in tiles for part in (struct.pack("<I", len(data)), data, data[-TRAILER_SIZE:]))
    return np.frombuffer(b"".join(parts), np.uint8)


def _encode_tile(tile: Block, profile: RasterProfile, codec: TileCodec) -> bytes:
    pixels = tile.pixels
    if codec.creation_options.is_lossy:
        pixels = fill_nearest_valid(tile, profile)
        if codec.band_count < len(profile.bands):
            pixels = select_bands(
                pixels, [band for band in range(len(profile.bands)) if band != profile.alpha_band]
            )
    return codec.encode(pixels)


def _create_levels(encoding_pass: _EncodingPass) -> list[Level]:
    tile, plane_count = encoding_pass.codec.creation_options.block_size, 1 + encoding_pass.has_mask
    levels = []
    for step in range(encoding_pass.depth):
        bounds = encoding_pass.raster.profile.bounds.scale_down(2**step)
        grid = bounds.scale_down(tile)
        table = np.zeros((*grid.shape, plane_count), np.uint32)
        levels.append(Level(bounds, table, encoding_pass.array_store, [[] for _ in range(grid.height)]))
    return levels


def _index_region(levels: list[Level], tile_size: int, region: Rect, sizes: np.ndarray) -> None:
    """Add a region's tiles to `levels`. Regions must be added in row-major order."""
    ends: Counter[str] = Counter()
    for step, level in enumerate(levels):
        key, tiles = _get_region_keys(region)[min(step, 1)], region.scale_down(tile_size << step)
        for row in range(tiles.top, tiles.bottom):
            row_sizes = level.sizes[row, tiles.left : tiles.right]
            row_sizes.flat, sizes = sizes[: row_sizes.size], sizes[row_sizes.size :]
            start = ends[key]
            ends[key] += int(row_sizes.sum())
            level.byte_ranges[row].append(ByteRange(key, start, ends[key]))
