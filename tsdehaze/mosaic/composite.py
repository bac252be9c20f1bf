"""Correcting each layer of a mosaic with its own fields, and compositing the results, one block at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.correction.corrector import DehazedRaster, FieldCorrector
from tsdehaze.dehaze.correction.protection import Protection
from tsdehaze.dehaze.field import Field, create_identity_field, get_source_rect, upsample_array
from tsdehaze.mosaic.layers import Layer, find_mask_bounds
from tsdehaze.mosaic.priority import FALLBACK_WEIGHT, compute_priority_weights
from tsdehaze.mosaic.regions import Region, read_counts
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.geo.global_grid import get_global_extent, to_global_rect
from tsdehaze.raster.mosaic import composite_block
from tsdehaze.raster.pixel_ops import avoid_nodata_value, copy_masked_pixels, round_to_dtype
from tsdehaze.raster.profile import Block, Raster, RasterProfile

_TILE_SIZE = 256  # pixels; only tiles in which layers meet are blended
_COLLAR_WEIGHTS = np.float32([0, 1e-12, 1e-6, 1])  # by collar priority


@dataclass(frozen=True)
class CorrectedLayer:
    """`regions` gives, by label, each region with the index and the field of its acquisition."""

    layer: Layer
    regions: Mapping[int, tuple[Region, int, Field]]
    preference: ChunkedArray | None = None  # its weight per unit under --composite clearest

    @cached_property
    def cells(self) -> ChunkedArray:
        return ChunkedArray.concatenate([region.cells for region, _, _ in self.regions.values()])


@dataclass(frozen=True)
class CompositeRaster:
    """The dehazed mosaic. `source` is the uncorrected one, with the last layer on top."""

    profile: RasterProfile
    source: Raster
    layers: Sequence[CorrectedLayer]
    index: RectIndex  # of the layers' rectangles
    unit: int
    transition_cells: float
    strength: float
    protection: Protection | None

    def read(self, rect: Rect) -> Block:
        block = self._composite_layers(to_global_rect(rect, self.profile))
        if self.protection and (weights := self.protection.compute_blend_weights(rect)) is not None:
            original = self.source.read(rect)
            is_affected = weights < 1 if original.valid is None else (weights < 1) & original.valid
            block.pixels[is_affected] = self._mix_pixels(
                original.pixels[is_affected], block.pixels[is_affected], weights[is_affected]
            )
        return block

    def read_acquisition_indices(self, cell_rect: Rect) -> np.ndarray:
        """Return the index of the acquisition that contributes most to each global cell, or -1."""
        indices, best = np.full(cell_rect.shape, -1), np.zeros(cell_rect.shape, np.float32)
        for layer, weights in self._compute_weights(cell_rect):
            for region, acquisition_index, _ in layer.regions.values():
                contribution = weights * read_counts(region.cells, cell_rect)
                indices[contribution > best] = acquisition_index
                np.maximum(best, contribution, out=best)
        return indices

    def _compute_weights(self, cell_rect: Rect) -> list[tuple[CorrectedLayer, np.ndarray]]:
        halo = cell_rect.pad(int(self.transition_cells) + 4).scale_up(CELL_SIZE)
        layers = [self.layers[index] for index in self.index.find_intersecting(halo)]
        if len(layers) == 1:
            return [(layers[0], np.ones(cell_rect.shape, np.float32))]
        has_alpha = self.profile.alpha_band is not None
        weights = compute_priority_weights(
            [layer.cells for layer in layers], cell_rect, self.transition_cells, has_alpha
        )
        if layers and all(layer.preference for layer in layers):
            unit_rect = get_source_rect(cell_rect, self.unit)
            preferences = [
                upsample_array(layer.preference.sum_chunks(unit_rect, 1)[0], cell_rect, self.unit)
                * (read_counts(layer.cells, cell_rect) >= CELL_SIZE**2)
                for layer in layers
                if layer.preference
            ]
            # Interpolation reaches half a cell further, so the fallback must cover one cell more.
            is_undecided = (
                cv2.dilate((np.sum(preferences, axis=0) < 0.5).view(np.uint8), np.ones((3, 3), np.uint8))
                | has_alpha
            )
            weights = [
                own + FALLBACK_WEIGHT * fallback * is_undecided
                for own, fallback in zip(preferences, weights, strict=True)
            ]
        return list(zip(layers, weights, strict=True))

    def _composite_layers(self, rect: Rect) -> Block:
        cell_rect, parts = get_source_rect(rect, CELL_SIZE), []
        for layer, weights in self._compute_weights(cell_rect):
            cells = find_mask_bounds(weights > 0).translate(cell_rect.top, cell_rect.left)
            bounds = cells.scale_up(CELL_SIZE).pad(CELL_SIZE // 2).intersect(rect).intersect(layer.layer.rect)
            if cells.area and bounds.area:
                parts.append((layer, weights, bounds))
        if len(parts) == 1 and parts[0][2] == rect:
            block = self._read_layer(parts[0][0], rect)[0]
            if block.valid is None or len(self.layers) == 1:
                return block
        result = self.profile.create_empty_block(rect)
        assert result.valid is not None
        total_weights = np.zeros(rect.shape, np.float32)
        for position, (layer, weights, bounds) in enumerate(parts):
            block, priority = self._read_layer(layer, bounds)
            others = [part[1:] for part in parts[:position] + parts[position + 1 :]]
            for tile in bounds.split_on_grid(_TILE_SIZE):
                cell_index, index = (
                    get_source_rect(tile, CELL_SIZE).to_slices(cell_rect),
                    tile.to_slices(rect),
                )
                view = block.get_view(tile.to_slices(bounds))
                if view.is_empty or not weights[cell_index].any():
                    continue
                target = Block(result.pixels[index], result.valid[index])
                if any(
                    other_bounds.intersect(tile).area and other[cell_index].any()
                    for other, other_bounds in others
                ):
                    pixel_weights = upsample_array(weights[cell_index], tile, CELL_SIZE)
                    if priority is not None:
                        pixel_weights = pixel_weights * _COLLAR_WEIGHTS[priority[tile.to_slices(bounds)]]
                    view = self._blend_tile(view, pixel_weights, target, total_weights[index])
                if self.profile.alpha_band is not None:
                    composite_block(view, layer.layer.raster.profile.opaque_alpha, target, self.profile)
                if view.valid is None:
                    target.pixels[:], result.valid[index] = view.pixels, True
                else:
                    copy_masked_pixels(target.pixels, view.pixels, view.valid)
                    result.valid[index] |= view.valid
        return result.get_view(rect.to_slices(rect))

    def _read_layer(self, layer: CorrectedLayer, rect: Rect) -> tuple[Block, np.ndarray | None]:
        block, priority = layer.layer.read(rect)
        origin = get_global_extent(self.profile)
        for label, bounds, view in () if block.is_empty else layer.layer.split_by_label(block, rect):
            if label in layer.regions:
                dehazed = DehazedRaster(
                    self.profile, self.source, FieldCorrector(layer.regions[label][2]), self.strength
                )
                dehazed.dehaze_block(view, bounds.translate(-origin.top, -origin.left))
        return block, priority

    def _blend_tile(
        self, tile: Block, weights: np.ndarray, target: Block, total_weights: np.ndarray
    ) -> Block:
        """Mix `target` into `tile` by their weights. Return `tile`, valid where it should replace `target`."""
        if tile.valid is not None:
            weights = weights * tile.valid
        total_weights += weights
        fractions = weights / np.maximum(total_weights, np.float32(1e-37))
        is_visible = fractions > 2 * FALLBACK_WEIGHT
        index = np.nonzero(is_visible & (fractions < 1 - 2 * FALLBACK_WEIGHT))
        tile.pixels[index] = self._mix_pixels(target.pixels[index], tile.pixels[index], fractions[index])
        return Block(tile.pixels, is_visible)

    def _mix_pixels(self, lower: np.ndarray, upper: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        """Interpolate the colour bands. Other bands may hold class codes, so they take the dominant pixel's value."""
        bands, fractions = list(self.profile.colour_bands), fractions[:, None]
        mixed = np.where(fractions > 0.5, upper, lower)
        colour = round_to_dtype(
            lower[:, bands] + (upper[:, bands].astype(np.float64) - lower[:, bands]) * fractions, self.profile
        )
        unchanged = colour == mixed[:, bands]
        avoid_nodata_value(colour, self.profile)
        mixed[:, bands] = np.where(unchanged, mixed[:, bands], colour)
        return mixed


@dataclass(frozen=True)
class CompositeField:
    """In each cell, the field of the acquisition that contributes most."""

    raster: CompositeRaster
    fields: Sequence[Field]

    def read(self, rect: Rect) -> np.ndarray:
        planes, indices = create_identity_field(rect.shape), self.raster.read_acquisition_indices(rect)
        for index in np.unique(indices[indices >= 0]):
            bounds = find_mask_bounds(indices == index)
            slices = bounds.to_slices(Rect.from_size(*rect.shape))
            field = self.fields[index].read(bounds.translate(rect.top, rect.left))
            np.copyto(planes[:, *slices], field, where=indices[slices] == index)
        return planes
