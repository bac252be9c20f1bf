"""Correction of pixel blocks. Blocks are independent, so they can be processed in any order by any worker."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.correction.protection import Protection
from tsdehaze.dehaze.field import GAIN, OFFSET, Field, get_source_rect, upsample_array
from tsdehaze.dehaze.statistics.collar import CollarDetector
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.geo.global_grid import to_global_rect
from tsdehaze.raster.io.deflate_tiles import DeflateTileSource, TileLayout
from tsdehaze.raster.pixel_ops import (
    avoid_nodata_value,
    copy_bands,
    copy_masked_pixels,
    get_working_dtype,
    round_to_dtype,
    select_bands,
)
from tsdehaze.raster.profile import Block, Raster, RasterProfile
from tsdehaze.raster.value_range import ValueRange

type Index = tuple[slice, slice]

CHUNK_SHAPE = 256, 512  # the float buffers of one chunk fit the CPU cache


class Corrector(Protocol):
    def correct_block(
        self, colour: Block, global_rect: Rect, profile: RasterProfile, strength: float
    ) -> Iterator[tuple[Index, np.ndarray]]:
        """Yield chunks of `colour` as (index, dehazed floats in the raster's units). Omitted chunks are unchanged."""


@dataclass(frozen=True)
class DehazedRaster:
    """A dehazed view of `source`. `profile` is the source's, with the job's value range."""

    profile: RasterProfile
    source: Raster
    corrector: Corrector
    strength: float
    protection: Protection | None = None

    def read(self, rect: Rect) -> Block:
        return self.dehaze_block(self.source.read(rect), rect)

    def dehaze_block(self, block: Block, rect: Rect) -> Block:
        """Dehaze and grade `block`, which was read from `source` at `rect`, in place and return it."""
        self._correct_pixels(block, rect)
        return block

    def read_with_tiles(self, rect: Rect, layout: TileLayout) -> tuple[Block, dict[Rect, bytes]]:
        block, tiles = self.source.read(rect), dict[Rect, bytes]()
        changed_rects = self._correct_pixels(block, rect)
        if isinstance(self.source, DeflateTileSource):
            changed_tiles = {tile for part in changed_rects for tile in part.iter_grid_tiles(*layout[:2])}
            for tile in set(rect.iter_grid_tiles(*layout[:2])) - changed_tiles:
                tiles |= self.source.read_stored_tiles(tile, layout)
        return block, tiles

    def _correct_pixels(self, block: Block, rect: Rect) -> list[Rect]:
        """Return the parts of `rect` that may have changed."""
        profile, changed_rects = self.profile, list[Rect]()
        if block.is_empty or not (self.strength or profile.grade):
            return changed_rects
        colour = Block(select_bands(block.pixels, profile.colour_bands), block.valid)
        blend_weights = self.protection.compute_blend_weights(rect) if self.protection else None
        with np.errstate(over="ignore", invalid="ignore"):  # invalid pixels may have any value
            for index, clear in (
                self.corrector.correct_block(colour, to_global_rect(rect, profile), profile, self.strength)
                if self.strength
                else _iter_unchanged_chunks(colour.pixels)
            ):
                hazy, clear = colour.get_view(index), _apply_grade(clear, profile)
                if blend_weights is not None:
                    change = np.subtract(clear, hazy.pixels, dtype=get_working_dtype(profile.dtype))
                    clear = hazy.pixels + change * blend_weights[index][..., None]
                _clamp_and_store_pixels(clear, hazy, profile)
                changed = Rect(index[0].start, index[1].start, index[0].stop, index[1].stop)
                changed_rects.append(changed.translate(rect.top, rect.left))
        if colour.pixels is not block.pixels:
            copy_bands(colour.pixels, range(len(profile.colour_bands)), block.pixels, profile.colour_bands)
        return changed_rects


@dataclass(frozen=True)
class FieldCorrector:
    """Applies the field per pixel: a result depends only on the pixel's value and the field at its position."""

    field: Field

    def correct_block(
        self, colour: Block, global_rect: Rect, profile: RasterProfile, strength: float
    ) -> Iterator[tuple[Index, np.ndarray]]:
        cells = get_source_rect(global_rect, CELL_SIZE)
        gains, offsets = _convert_to_raster_units(self.field.read(cells), profile, strength)
        # Skip chunks whose integer values would round back to the input, as in most of a typical archive.
        may_skip = colour.pixels.dtype.kind != "f" and not profile.grade
        max_value, min_change = (profile.limits[1] + 1, 0.49) if may_skip else (1, 0)
        for local_rect in Rect.from_size(*global_rect.shape).split_on_grid(*CHUNK_SHAPE):
            chunk = local_rect.translate(global_rect.top, global_rect.left)
            hazy = colour.get_view(chunk.to_slices(global_rect))
            cell_index = get_source_rect(chunk, CELL_SIZE).to_slices(cells)
            if (
                not hazy.is_empty
                and np.abs(gains[cell_index] - 1).max() * max_value + np.abs(offsets[cell_index]).max()
                >= min_change
            ):
                clear = np.multiply(
                    hazy.pixels,
                    upsample_array(gains[cell_index], chunk, CELL_SIZE),
                    dtype=get_working_dtype(profile.dtype),
                )
                clear += upsample_array(offsets[cell_index], chunk, CELL_SIZE)
                yield chunk.to_slices(global_rect), clear


def _iter_unchanged_chunks(pixels: np.ndarray) -> Iterator[tuple[Index, np.ndarray]]:
    bounds = Rect.from_size(*pixels.shape[:2])
    for index in (chunk.to_slices(bounds) for chunk in bounds.split_on_grid(*CHUNK_SHAPE)):
        yield index, pixels[index].astype(get_working_dtype(pixels.dtype))


def _apply_grade(clear: np.ndarray, profile: RasterProfile) -> np.ndarray:
    """Return floats, or uint8 values that are already rounded."""
    if not profile.grade:
        return clear
    if profile.dtype == "uint8" and profile.value_range == ValueRange():
        return profile.grade.apply_to_uint8(clear)
    return profile.grade.apply_to(clear, profile.value_range, profile.display_curve)


def _convert_to_raster_units(
    field: np.ndarray, profile: RasterProfile, strength: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gains and offsets in the raster's units, as (row, column, band) arrays."""
    gain, offset = field[GAIN], field[OFFSET]
    if len(profile.colour_bands) == 1:
        gain, offset = gain.mean(axis=0, keepdims=True), offset.mean(axis=0, keepdims=True)
    gain_excess = (gain - 1) * strength
    offset = offset * (strength * profile.value_range.width) - profile.value_range.black * gain_excess
    return np.dstack(list(1 + gain_excess)), np.dstack(list(offset))


def _clamp_and_store_pixels(clear: np.ndarray, hazy: Block, profile: RasterProfile) -> None:
    """Overwrite `hazy.pixels` with `clear`, enforcing the invariants of every correction.

    Invalid and collar pixels are unchanged, a value within the value range stays within it, and no sample changes
    to or from nodata.
    """
    value_range, pixels = profile.value_range, hazy.pixels
    low, high = profile.limits
    if value_range.black > low:
        np.maximum(clear, np.minimum(pixels, clear.dtype.type(value_range.black)), out=clear)
    if value_range.saturates and value_range.white < high:
        np.minimum(clear, np.maximum(pixels, clear.dtype.type(value_range.white)), out=clear)
    result = clear if clear.dtype == np.uint8 else round_to_dtype(clear, profile)
    if profile.nodata is not None:
        avoid_nodata_value(result, profile)
        np.putmask(result, pixels == profile.nodata, profile.nodata)
    for preserved_mask in (
        CollarDetector.from_profile(profile).compute_pixel_mask(pixels),
        None if hazy.valid is None else ~hazy.valid,
    ):
        if preserved_mask is not None:
            copy_masked_pixels(result, pixels, preserved_mask)
    pixels[...] = result
