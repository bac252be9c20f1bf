"""`--composite clearest`: choosing, in large regions, the layer with the least haze and no cloud or cloud shadow.

Cloud and shadow are found by comparing dates after the block adjustment. Where one date is much brighter than another,
either it has cloud or the other has shadow. Both reduce the texture of their own date and stand out from
the surroundings, on which the dates agree.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.field import GAIN, OFFSET, Field, compute_veil
from tsdehaze.dehaze.statistics.cells import (
    COUNT,
    MAX,
    MIN,
    SUM,
    create_empty_statistics,
    downsample_cells,
    merge_cells,
)
from tsdehaze.mosaic.regions import Region
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.value_range import ValueRange

HALO = 48  # units beyond which nothing changes a choice
_HAZE_SIGMA = 5  # units
_PRIORITY_BONUS = 0.01  # of haze cost, by which a later layer wins a tie
_MIN_DIFFERENCE, _MIN_RATIO = 0.05, 1.3  # of brightness, for cloud or shadow
_MIN_CLOUD_BRIGHTNESS = 0.5
_MIN_CLOUD_VALUE = 0.7  # of a unit's darkest input pixel
_OBSTRUCTION_RADIUS = 3  # units around detected cloud or shadow that hold its faint edge
_MIN_BLUENESS = 0.1
_MAX_VEIL_RATIO = 3.5
_MIN_SHADOW_TEXTURE_RATIO = 1.1
_CONTEXT_SIGMA = 5  # units


class Appearance(NamedTuple):
    """One layer, per unit. `darkest` is from the input's values; the others are corrected."""

    coverage: np.ndarray  # the fraction of valid pixels
    brightness: np.ndarray
    blueness: np.ndarray  # the log ratio of blue to red
    texture: np.ndarray
    veil: np.ndarray
    darkest: np.ndarray

    @property
    def is_white(self) -> np.ndarray:
        return self.darkest > _MIN_CLOUD_VALUE


def measure_appearance(
    regions: Sequence[tuple[Region, Field]], value_range: ValueRange, unit_rect: Rect, unit: int
) -> Appearance:
    cell_rect = unit_rect.scale_up(unit)
    sums, merged = np.zeros((6, *unit_rect.shape), np.float32), create_empty_statistics(unit_rect.shape)
    for region, field in regions:
        if not (rect := region.cell_rect.scale_down(unit).scale_up(unit).intersect(cell_rect)).area:
            continue
        cells = create_empty_statistics(rect.shape)
        for index, chunk in region.cells.iter_chunks(rect):
            merge_cells(cells[:, *index], chunk)
        planes, counts = field.read(rect), cells[COUNT]
        totals = (cells[SUM] - value_range.black * counts) / value_range.width
        ranges = (
            np.subtract(cells[MAX], cells[MIN], out=np.zeros_like(totals), where=counts > 0)
            / value_range.width
        )
        weighted = (
            counts,
            *(planes[GAIN] * totals + planes[OFFSET] * counts),
            (planes[GAIN] * ranges).mean(axis=0) * counts,
            compute_veil(planes) * counts,
        )
        index = rect.scale_down(unit).to_slices(unit_rect)
        sums[:, *index] += [
            cv2.resize(plane, None, fx=1 / unit, fy=1 / unit, interpolation=cv2.INTER_AREA)
            for plane in weighted
        ]
        merge_cells(merged[:, *index], downsample_cells(cells, unit))
    darkest = value_range.normalise_values(np.where(merged[COUNT] > 0, merged[MIN], value_range.black)).mean(
        axis=0
    )
    red, green, blue, texture, veil = sums[1:] / np.maximum(sums[0], 1e-6)
    blueness = np.log((blue.clip(0) + 0.02) / (red.clip(0) + 0.02))
    return Appearance(sums[0] / CELL_SIZE**2, (red + green + blue) / 3, blueness, texture, veil, darkest)


def choose_clearest(layers: Sequence[Appearance]) -> np.ndarray:
    """Return (layer, row, column) weights. All are 0 where no layer is complete, so that priority decides."""
    obstructions = np.zeros((len(layers), *layers[0].coverage.shape), np.float32)
    for bright, dark in permutations(range(len(layers)), 2):
        is_cloud, is_shadow = _compare_layers(layers[bright], layers[dark])
        obstructions[bright] += is_cloud
        obstructions[dark] += is_shadow
    is_complete = np.array([layer.coverage > 0.999 for layer in layers])
    costs = np.empty_like(obstructions)
    # The darkest pixels show the haze that the network missed. Their mean over the dates stands for the terrain.
    terrain = (is_complete * [layer.darkest for layer in layers]).sum(axis=0) / is_complete.sum(axis=0).clip(
        1
    )
    for index, layer in enumerate(layers):
        support = is_complete[index] & (obstructions[index] == 0)
        haze = _blur_plane((layer.veil + layer.darkest - terrain) * support, _HAZE_SIGMA)
        haze /= _blur_plane(support, _HAZE_SIGMA) + 1e-9
        # An obstruction costs more at its core than in its margin, so that a margin never outweighs a real cloud.
        margin = _dilate_plane(obstructions[index], _OBSTRUCTION_RADIUS)
        near_edge = _dilate_plane((~is_complete[index]).astype(np.float32), 1)
        costs[index] = haze - _PRIORITY_BONUS * index + 2 * obstructions[index] + margin + 0.5 * near_edge
    costs[~is_complete] = np.inf
    chosen = costs.argmin(axis=0)
    return np.array(
        [
            _blur_plane((chosen == index) & is_complete[index], 0.6) * is_complete[index]
            for index in range(len(layers))
        ]
    )


def _compare_layers(bright: Appearance, dark: Appearance) -> tuple[np.ndarray, np.ndarray]:
    """Return where `bright` has cloud, and where `dark` has cloud shadow."""
    ratio = (bright.brightness.clip(0) + 0.02) / (dark.brightness.clip(0) + 0.02)
    differs = (bright.coverage > 0.5) & (dark.coverage > 0.5) & (ratio > _MIN_RATIO)
    differs &= bright.brightness - dark.brightness > _MIN_DIFFERENCE
    # A changed roof or field is smaller than a cloud.
    differs &= _dilate_plane(_blur_plane(differs, 1) > 0.6, 2) > 0
    agrees = (bright.coverage > 0.5) & (dark.coverage > 0.5) & ~differs
    surroundings = (_blur_plane(dark.brightness * agrees, _CONTEXT_SIGMA) + 1e-4) / (
        _blur_plane(agrees, _CONTEXT_SIGMA) + 1e-4
    )
    # Shadow is lit by the sky, so it is not redder than the same place in sunlight. Smoke makes the bright date bluer.
    is_veiled = (bright.blueness > dark.blueness + _MIN_BLUENESS) & (ratio < _MAX_VEIL_RATIO)
    is_flatter = bright.texture < _MIN_SHADOW_TEXTURE_RATIO * dark.texture
    fits_shadow = ~(bright.is_white | is_veiled | is_flatter) & (dark.brightness < 0.85 * surroundings)
    fits_shadow |= (dark.brightness < 0.55 * surroundings) & (bright.brightness < _MIN_RATIO * surroundings)
    is_conspicuous = (bright.brightness > _MIN_RATIO * surroundings) | (
        is_flatter & (bright.brightness > _MIN_CLOUD_BRIGHTNESS)
    )
    cloud_votes = (differs & ~fits_shadow) * np.maximum(3 * bright.is_white, is_veiled | is_conspicuous)
    cloud_support, shadow_support = (_blur_plane(votes, 3) for votes in (cloud_votes, differs & fits_shadow))
    return differs & (cloud_support > shadow_support), differs & (shadow_support > cloud_support)


def _blur_plane(plane: np.ndarray, sigma: float) -> np.ndarray:
    size = 2 * round(3 * sigma) + 1
    return cv2.GaussianBlur(plane.astype(np.float32), (size, size), sigma)


def _dilate_plane(plane: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(
        plane.astype(np.float32), cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    )
