"""The pass over the statistics that chooses layers for `--composite clearest` and measures unfilled cloud."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.mosaic.clearest import HALO, Appearance, choose_clearest, measure_appearance
from tsdehaze.mosaic.composite import CompositeRaster
from tsdehaze.nets.model import CELL_SIZE

_CHUNK_SIZE = 128  # units


def select_layers(
    raster: CompositeRaster, is_clearest: bool, array_store: ArrayStore, runner: Runner
) -> tuple[CompositeRaster, float]:
    """Return `raster`, with preferences if `is_clearest`, and the fraction of it that stays under cloud."""
    rects = [rect.scale_down(CELL_SIZE * raster.unit) for rect in raster.index.rects]
    chunks = sorted({tile for rect in rects for tile in rect.iter_grid_tiles(_CHUNK_SIZE)})
    results = runner.map("select", partial(_select_in_chunk, raster, is_clearest, array_store), chunks)
    if is_clearest:
        keys: list[dict[str, Rect]] = [{} for _ in raster.layers]
        for chunk, (indices, _, _) in zip(chunks, results, strict=True):
            for index in indices:
                keys[index][f"preference_{index}_{chunk.name}"] = chunk
        layers = [
            replace(layer, preference=ChunkedArray.from_store(array_store, chunk_rects))
            for layer, chunk_rects in zip(raster.layers, keys, strict=True)
        ]
        raster = replace(raster, layers=layers)
    return raster, sum(result[1] for result in results) / max(sum(result[2] for result in results), 1)


def _select_in_chunk(
    raster: CompositeRaster, is_clearest: bool, array_store: ArrayStore, chunk: Rect
) -> tuple[Sequence[int], int, int]:
    """Store the preferences. Return the layer indices, and the numbers of cloudy and of covered units."""
    padded, unit_size = chunk.pad(HALO if is_clearest else 0), CELL_SIZE * raster.unit
    indices, core = raster.index.find_intersecting(padded.scale_up(unit_size)), chunk.to_slices(padded)
    appearances: list[Appearance] = []
    is_masked = np.zeros(chunk.shape, bool)
    for layer in (raster.layers[index] for index in indices):
        regions = [(region, field) for region, _, field in layer.regions.values()]
        appearances.append(measure_appearance(regions, raster.profile.value_range, padded, raster.unit))
        if layer.layer.cloud_mask and (rect := chunk.scale_up(unit_size).intersect(layer.layer.rect)).area:
            mask = layer.layer.read_cloud_mask(rect)[::unit_size, ::unit_size]
            top, left = rect.top // unit_size, rect.left // unit_size
            is_masked[Rect.from_size(mask.shape[0], mask.shape[1], top, left).to_slices(chunk)] |= mask
    is_covered = np.any([appearance.coverage[core] > 0.5 for appearance in appearances], axis=0)
    is_cloudy = is_masked & ~is_covered
    if is_clearest:
        preferences = choose_clearest(appearances)
        for index, preference in zip(indices, preferences, strict=True):
            array_store.put(f"preference_{index}_{chunk.name}", preference[None, *core])
        is_white = (preferences * [appearance.is_white for appearance in appearances]).sum(axis=0) > 0.5
        # The opening removes white roofs, which are smaller than clouds.
        is_cloudy |= (
            cv2.morphologyEx(is_white.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))[core] > 0
        )
    return indices, int(is_cloudy.sum()), int((is_covered | is_masked).sum())
