"""Measuring the width over which the provider of a mosaic feathered each seamline. Widths are in cells."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.statistics.cells import COUNT, SUM
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.borders import COLUMN, PIXEL_COUNT, PIXEL_SUM, ROW, pair_borders
from tsdehaze.mosaic.regions import read_borders
from tsdehaze.nets.model import CELL_SIZE

_WIDTHS = (1.15, 1.4, 1.8, 2.4, 3, 4, 5, 6, 7.5)
_MAX_SAMPLE_COUNT, _SAMPLE_RADIUS, _MARGIN = 12, 14, 4
# Of the step between the two sides, the part within 3 px of a feathered seamline.
_MAX_SHARP_FRACTION = 0.45
# A provider feathers all its seamlines alike, so the others decide for one whose weight is below this.
_PRIOR_WEIGHT = 0.6


class _JoinEvidence(NamedTuple):
    """All are sums over samples. `weight` is the ratio of the step's energy to that of the terrain."""

    weight: float
    sharp_weight: float
    costs: np.ndarray  # the negative log-likelihood of each of `_WIDTHS`


def blur_counts(counts: np.ndarray, width: float) -> np.ndarray:
    """Turn a region's edge into a linear ramp of `width`."""
    radius = int(width / 2) + 1
    kernel = (width / 2 + 0.5 - np.abs(np.arange(-radius, radius + 1))).clip(0, 1) / width
    return cv2.sepFilter2D(counts, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)


def measure_join_widths(
    statistics: Sequence[CellStatistics], labels: Sequence[int | None], runner: Runner
) -> dict[tuple[int, int], float]:
    """Return the width of each feathered join, by the indices of its acquisitions. A label is None if there is none."""
    chunks = [
        (index, rect)
        for index, each in enumerate(statistics)
        for rect in (each.chunks.index.rects if labels[index] is not None else ())
    ]
    chunk_index, contacts = RectIndex([rect for _, rect in chunks]), defaultdict(list)
    for first, rect in chunks:
        for second, other_rect in (chunks[index] for index in chunk_index.find_intersecting(rect.pad(1))):
            if first < second and labels[first] != labels[second]:
                contacts[first, second].append(rect.pad(1).intersect(other_rect.pad(1)))
    if not contacts:
        return {}
    evidence = runner.map("join widths", partial(_measure_join, statistics), list(contacts.items()))
    weights, sharp_weights, costs = map(np.array, zip(*evidence, strict=True))
    prior = (sharp_weights.sum() + _PRIOR_WEIGHT / 12) / (weights.sum() + _PRIOR_WEIGHT / 12)
    is_feathered = sharp_weights + _PRIOR_WEIGHT * prior < _MAX_SHARP_FRACTION * (weights + _PRIOR_WEIGHT)
    costs += costs[is_feathered].sum(0) * _PRIOR_WEIGHT / (weights[is_feathered].sum() + 1e-9)
    return {
        pair: _WIDTHS[row.argmin()] for pair, row in compress(zip(contacts, costs, strict=True), is_feathered)
    }


def _measure_join(
    statistics: Sequence[CellStatistics], task: tuple[tuple[int, int], list[Rect]]
) -> _JoinEvidence:
    """Fit a ramp to the gradients of the cell means, and compare its height with the jump at the seamline."""
    sides, contacts = [statistics[index] for index in task[0]], sorted(task[1], key=lambda rect: -rect.area)
    tables = [
        pair_borders(*(read_borders(side.chunks, rect) for side in sides))
        for rect in contacts[:_MAX_SAMPLE_COUNT]
    ]
    first, second = (np.vstack(side) for side in zip(*tables, strict=True))
    cells = first[:, [ROW, COLUMN]].astype(int)
    value_width = sides[0].profile.value_range.width
    jumps = (second[:, PIXEL_SUM] - first[:, PIXEL_SUM]) / value_width
    count = min(len(cells) // _SAMPLE_RADIUS, _MAX_SAMPLE_COUNT)
    samples, near_steps = [], []
    for row, column in cells[((np.arange(count) + 0.5) * len(cells) / max(count, 1)).astype(int)].tolist():
        rect = Rect(row, column, row, column).pad(_SAMPLE_RADIUS)
        is_inside = rect.contains_points(cells)
        near_steps.append(jumps[is_inside].sum(0) / first[is_inside, PIXEL_COUNT].sum())
        samples.append([side.chunks.sum_chunks(rect.pad(_MARGIN), COUNT + 1) for side in sides])
    if not samples:
        return _JoinEvidence(0, 0, np.zeros(len(_WIDTHS)))
    steps, explained = _fit_ramps(np.array(samples), value_width)
    costs = np.log1p(-explained).sum(1)
    steps, explained = steps[costs.argmin()], explained[costs.argmin()]
    sharp_fractions = (np.array(near_steps) * steps).sum(1) / (np.square(steps).sum(1) + 1e-6)
    weights = explained / (1 - explained)
    return _JoinEvidence(weights.sum(), weights @ sharp_fractions, costs)


def _fit_ramps(samples: np.ndarray, value_width: float) -> tuple[np.ndarray, np.ndarray]:
    """From (sample, side, plane, row, column) sums and counts, return for each width and sample the step of each
    band, and the fraction of the gradients' energy that it explains.
    """
    counts, size = samples[:, :, COUNT], samples.shape[-1]
    means = samples[:, :, SUM].sum(1) / (np.maximum(counts.sum(1, keepdims=True), 1) * value_width)

    def subtract_neighbours(planes: np.ndarray, operation: np.ufunc = np.subtract) -> np.ndarray:
        inner, after = slice(_MARGIN, size - _MARGIN), slice(_MARGIN + 1, size - _MARGIN + 1)
        parts = [
            operation(planes[..., *index], planes[..., inner, inner])
            for index in ((inner, after), (after, inner))
        ]
        return np.concatenate(parts, -1).reshape(*planes.shape[:-2], -1)

    is_usable = subtract_neighbours(counts.sum(1) >= CELL_SIZE**2, np.logical_and)
    gradients = subtract_neighbours(means) * is_usable[:, None]
    energy = np.square(gradients).sum((1, 2)) + 1e-6
    steps, explained = [], []
    for width in _WIDTHS:
        # The samples are blurred as one image. Their margins keep them apart.
        blurred = blur_counts(counts.reshape(-1, size), width).reshape(counts.shape)
        ramps = subtract_neighbours(blurred[:, 1] / (blurred.sum(1) + 1e-6)) * is_usable
        products, norms = np.einsum("nbp,np->nb", gradients, ramps), np.square(ramps).sum(1) + 1e-6
        steps.append(products / norms[:, None])
        explained.append((steps[-1] * products).sum(1) / energy)
    return np.array(steps), np.array(explained).clip(0, 0.99)
