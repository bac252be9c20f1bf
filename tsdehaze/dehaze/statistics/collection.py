"""Reads every pixel once to collect cell statistics and a sample for the value range.

Positions are on the global grid (pixel coordinates plus `get_global_offset`), so that a location falls into the
same cell and windows in every job.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.statistics.cells import (
    COUNT,
    MAX,
    MIN,
    SUM,
    compute_cell_statistics,
    create_empty_statistics,
    downsample_cells,
    erase_cells,
    merge_cells,
)
from tsdehaze.dehaze.statistics.collar import COLLAR_RADIUS, CollarDetector
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.geo.global_grid import to_global_rect
from tsdehaze.raster.pixel_ops import select_bands
from tsdehaze.raster.profile import Block, Raster, RasterProfile
from tsdehaze.raster.sampling import compute_sampling_step, fit_value_range, select_valid_values
from tsdehaze.raster.value_range import ValueRange

_OVERVIEW_CHUNK_SIZE = 256  # side length, in cells, of one overview task


@dataclass(frozen=True)
class CellStatistics:
    """`profile` has the job's value range. `overview` holds precomputed, normalised cells of `overview_scale`."""

    profile: RasterProfile
    chunks: ChunkedArray
    array_store: ArrayStore  # also stores everything derived from these cells
    overview: ChunkedArray | None = None
    overview_scale: int = 1

    def read_cells(self, rect: Rect, scale: int = 1) -> np.ndarray:
        """Return normalised statistics, with collars excluded, for a `rect` of cells at `scale`."""
        if self.overview and scale >= self.overview_scale:
            factor = scale // self.overview_scale
            return downsample_cells(_merge_chunks(self.overview, rect.scale_up(factor)), factor)
        fine = rect.scale_up(scale)
        padded = fine.pad(COLLAR_RADIUS)
        cells = _merge_chunks(self.chunks, padded)
        excluded = CollarDetector.from_profile(self.profile).compute_cell_mask(cells) | (cells[COUNT] == 0)
        value_range = self.profile.value_range
        if value_range.black:
            cells[SUM] -= value_range.black * cells[COUNT]
            cells[MIN.start :] -= value_range.black
        if excluded.any():
            erase_cells(cells, excluded)
        for planes in (SUM, MIN, MAX):
            cells[planes] *= np.float32(1 / value_range.width)
        return downsample_cells(cells[:, *fine.to_slices(padded)], scale)

    def build_overview(self, scale: int, runner: Runner) -> "CellStatistics":
        """Return a copy with an overview that speeds up reads at `scale` and coarser."""
        if scale == 1:
            return self
        chunks = sorted(
            {
                chunk
                for rect in self.chunks.index.rects
                for chunk in rect.iter_grid_tiles(_OVERVIEW_CHUNK_SIZE)
            }
        )
        rects = [chunk.scale_down(scale) for chunk in chunks]
        keys = runner.map("summarise", partial(_store_overview_chunk, self, scale), rects)
        overview = ChunkedArray.from_store(self.array_store, dict(zip(keys, rects, strict=True)))
        return replace(self, overview=overview, overview_scale=scale)


def collect_cell_statistics(
    raster: Raster,
    chunks: Sequence[Rect],
    value_range: ValueRange | None,
    array_store: ArrayStore,
    runner: Runner,
) -> CellStatistics:
    """Read the disjoint `chunks` of `raster`. If `value_range` is None, it is fitted to the pixels."""
    area = sum(chunk.area for chunk in chunks)
    step = 0 if value_range else compute_sampling_step(area)
    results = runner.map("survey", partial(_process_chunk, raster, step, array_store), chunks, area)
    chunk_rects = {
        f"cells_{chunk.name}": to_global_rect(chunk, raster.profile).scale_down(CELL_SIZE)
        for chunk, (has_valid_pixels, _) in zip(chunks, results, strict=True)
        if has_valid_pixels
    }
    value_range = value_range or fit_value_range(
        np.concatenate([sample for _, sample in results]), raster.profile
    )
    return CellStatistics(
        replace(raster.profile, value_range=value_range),
        ChunkedArray.from_store(array_store, chunk_rects),
        array_store,
    )


def _process_chunk(
    raster: Raster, step: int, array_store: ArrayStore, chunk: Rect
) -> tuple[bool, np.ndarray]:
    """Store the chunk's statistics. Return whether it has valid pixels, and a sample of them at `step` (0: none)."""
    profile = raster.profile
    cells_key, sample_key = f"cells_{chunk.name}", f"sample_{chunk.name}"
    sample = np.empty((0, len(profile.colour_bands)), profile.dtype)
    if array_store.contains_key(cells_key) and (not step or array_store.contains_key(sample_key)):
        return True, np.array(array_store.get(sample_key)) if step else sample
    block = raster.read(chunk)
    if block.is_empty:
        return False, sample
    imagery = select_imagery(block, profile)
    array_store.put(cells_key, compute_cell_statistics(*imagery, to_global_rect(chunk, profile)))
    if step:
        sample_index = slice(-chunk.top % step, None, step), slice(-chunk.left % step, None, step)
        sample = select_valid_values(imagery.get_view(sample_index))
        array_store.put(sample_key, sample)
    return True, sample


def select_imagery(block: Block, profile: RasterProfile) -> Block:
    """Return the colour bands. Nearly transparent pixels, which are often fill, are invalid."""
    pixels, valid = block
    if profile.alpha_band is not None:
        is_visible = pixels[..., profile.alpha_band] >= profile.opaque_alpha / 4
        if not is_visible.all():
            valid = is_visible if valid is None else valid & is_visible
    return Block(select_bands(pixels, profile.colour_bands), valid)


def _store_overview_chunk(statistics: CellStatistics, scale: int, rect: Rect) -> str:
    key = f"summary{scale}_{rect.name}"
    if not statistics.array_store.contains_key(key):
        statistics.array_store.put(key, statistics.read_cells(rect, scale))
    return key


def _merge_chunks(chunks: ChunkedArray, rect: Rect) -> np.ndarray:
    cells = create_empty_statistics(rect.shape)
    for index, part in chunks.iter_chunks(rect):
        merge_cells(cells[:, *index], part)
    return cells
