"""Ties: pairs of values of two acquisitions that show the same place, and so should agree."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.field import GAIN, OFFSET, Field, compute_opacity
from tsdehaze.dehaze.statistics.cells import COUNT, SUM
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.borders import COLUMN, GRADIENT_SUM, PIXEL_COUNT, PIXEL_SUM, ROW, pair_borders
from tsdehaze.mosaic.regions import read_borders
from tsdehaze.nets.model import CELL_SIZE

REFERENCE = -1  # the index of the fixed --match reference, which is always a tie's second side
_GRADIENT_SCALE = 0.015  # the texture at which a border tie has half its weight
_BORDER_WEIGHT = 2.0  # of a tie over 8 pixel edges, relative to one over a full unit of overlap
_PARTIAL_CELL_WEIGHT = 0.5  # two partly valid cells may cover different pixels
_BAND_DEVIATION, _MIN_BAND_SUPPORT = 0.02, 0.002
_BOUNDARY_RADIUS = 2  # units
_MAX_OVERLAP_PAIRS = 3  # per acquisition and chunk, so that a time series does not cost its square


class Ties(NamedTuple):
    """One row per tie. The second axis of `acquisitions`, `values` and `opacities` is the side."""

    positions: np.ndarray  # (tie, 2): row and column, in cells
    acquisitions: np.ndarray  # (tie, 2), in ascending order of priority
    weights: np.ndarray
    values: np.ndarray  # (tie, 2, band), on the normalised value range
    opacities: np.ndarray  # (tie, 2)
    is_on_boundary: np.ndarray  # whether the tie is near the edge of the second acquisition

    @classmethod
    def from_table(cls, table: np.ndarray) -> "Ties":
        values = table[:, 5:11].reshape(-1, 2, 3).copy()
        return cls(
            table[:, :2], table[:, 2:4].astype(int), table[:, 4], values, table[:, 11:13], table[:, 13] > 0
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Ties"]) -> "Ties":
        return cls.from_table(np.concatenate([np.empty((0, 14)), *(part.to_table() for part in parts)]))

    @property
    def tie_count(self) -> int:
        return len(self.weights)

    def to_table(self) -> np.ndarray:
        return np.column_stack(self._replace(values=self.values.reshape(-1, 6)))

    def select_rows(self, rows: np.ndarray) -> "Ties":
        return Ties(*(column[rows] for column in self))

    def group_by_pair(self) -> list[np.ndarray]:
        """Return the row indices of each pair of acquisitions."""
        codes = self.acquisitions @ (2**31, 1)
        order = np.argsort(codes, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else []

    def subsample(self, max_count: int) -> "Ties":
        """Keep at most `max_count` evenly spread ties of each pair, with the pair's total weight."""
        parts = []
        for rows in self.group_by_pair():
            fraction = min(max_count / len(rows), 1)
            # Multiples of the golden ratio never fall into step with the rows of a grid.
            part = self.select_rows(rows[np.arange(len(rows)) * 0.6180339887 % 1 < fraction])
            parts.append(part._replace(weights=part.weights / fraction))
        return Ties.concatenate(parts)


class Sample(NamedTuple):
    """One acquisition over one chunk of cells. `means` is (band, row, column), dehazed if there is a `field`."""

    acquisition: int
    counts: np.ndarray
    means: np.ndarray
    opacity: np.ndarray
    borders: np.ndarray


def read_sample(acquisition: int, statistics: CellStatistics, field: Field | None, cell_rect: Rect) -> Sample:
    padded_cells, borders = (
        statistics.read_cells(cell_rect.pad(1)),
        read_borders(statistics.chunks, cell_rect),
    )
    cells = padded_cells[:, 1:-1, 1:-1]
    index = (borders[:, [ROW, COLUMN]] - cell_rect[:2]).astype(int).T
    means, opacity = cells[SUM] / np.maximum(cells[COUNT], 1), np.zeros(cell_rect.shape, np.float32)
    values = statistics.profile.value_range.normalise_values(
        borders[:, PIXEL_SUM] / borders[:, PIXEL_COUNT, None]
    )
    borders[:, GRADIENT_SUM] /= borders[:, PIXEL_COUNT] * statistics.profile.value_range.width
    if field:
        planes = field.read(cell_rect)
        means, opacity = means * planes[GAIN] + planes[OFFSET], compute_opacity(planes)
        values = values * planes[GAIN, *index].T + planes[OFFSET, *index].T
        borders[:, GRADIENT_SUM] *= planes[GAIN, *index].mean(axis=0)
    borders[:, PIXEL_SUM] = values
    # Undeclared fill has border pixels but no statistics. An edge's own cell may lie just outside the region.
    has_imagery = (
        cv2.dilate((padded_cells[COUNT] > 0).view(np.uint8), np.ones((3, 3), np.uint8))[*index + 1] > 0
    )
    return Sample(acquisition, cells[COUNT], means, opacity, borders[has_imagery])


def collect_ties(samples: Sequence[Sample], cell_rect: Rect, unit: int) -> Ties:
    """Return the ties among `samples`. Overlaps give one per square of `unit` cells, which divides `cell_rect`."""
    return Ties.concatenate(list(_iter_pair_ties(samples, cell_rect, unit)))


def _iter_pair_ties(samples: Sequence[Sample], cell_rect: Rect, unit: int) -> Iterator[Ties]:
    pair_counts = dict.fromkeys((sample.acquisition for sample in samples), 0)
    for first, second in combinations(samples, 2):
        if pair_counts[first.acquisition] < _MAX_OVERLAP_PAIRS:
            border_ties = _tie_borders(first, second, cell_rect)
            overlap_ties = _tie_overlap(first, second, cell_rect, unit, border_ties.tie_count > 0)
            pair_counts[first.acquisition] += overlap_ties.weights.sum() * unit**2 > cell_rect.area / 2
            yield from (border_ties, overlap_ties)


def _tie_borders(first: Sample, second: Sample, cell_rect: Rect) -> Ties:
    sides = pair_borders(first.borders, second.borders)
    cells = sides[0][:, [ROW, COLUMN]]
    index = (cells - cell_rect[:2]).astype(int).T
    # Inside an overlap, a border is only the edge of a chunk.
    is_seamline = np.minimum(first.counts[*index], second.counts[*index]) < CELL_SIZE**2
    gradients = (sides[0][:, GRADIENT_SUM] + sides[1][:, GRADIENT_SUM]) / 2
    return Ties(
        cells + 0.5,
        np.tile((first.acquisition, second.acquisition), (len(cells), 1)),
        sides[0][:, PIXEL_COUNT]
        * (_BORDER_WEIGHT / CELL_SIZE)
        / (1 + np.square(gradients / _GRADIENT_SCALE)),
        np.stack([side[:, PIXEL_SUM] for side in sides], axis=1),
        np.stack([first.opacity[*index], second.opacity[*index]], axis=1),
        np.ones(len(cells), bool),
    ).select_rows(is_seamline)


def tie_across_band(first: Sample, second: Sample, cell_rect: Rect, width: float) -> Ties:
    """Return ties along the middle of the feathered band, `width` cells wide, that is missing from both samples.

    They compare different ground, so they weigh little, and least where the ground varies.
    """
    sigma, sides, supports, variances = 0.5 + width / 5, [], [], []
    for sample in (first, second):
        weights = sample.counts / np.float32(CELL_SIZE**2)
        planes = (*sample.means, sample.opacity, np.square(sample.means).mean(0), np.float32(1))
        *sums, squares, support = (cv2.GaussianBlur(plane * weights, (0, 0), sigma) for plane in planes)
        sides.append(np.dstack(sums) / (support[..., None] + 1e-9))
        supports.append(support)
        variances.append(squares / (support + 1e-9) - np.square(sides[-1][..., :3]).mean(2))
    is_first = (supports[0] > supports[1]).view(np.uint8)
    is_middle = cv2.dilate(is_first, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) > is_first
    index = np.nonzero(is_middle & (np.minimum(*supports) > _MIN_BAND_SUPPORT))
    means = np.stack([side[index] for side in sides], 1)
    weights = 1 / (1 + (variances[0] + variances[1])[index].clip(0) / _BAND_DEVIATION**2)
    if len(means):  # the scatter of the differences shows their noise, which `width` adjacent ties share
        differences = means[:, 1, :3] - means[:, 0, :3]
        scatter = np.average(np.square(differences - np.median(differences, 0)).mean(1), weights=weights)
        weights *= 1 / (width * weights.mean() * (0.5 + scatter / _BAND_DEVIATION**2))
    return Ties(
        np.column_stack(index) + 0.5 + cell_rect[:2],
        np.tile((first.acquisition, second.acquisition), (len(means), 1)),
        weights,
        means[..., :3],
        means[..., 3],
        np.zeros(len(means), bool),
    )


def _tie_overlap(first: Sample, second: Sample, cell_rect: Rect, unit: int, has_border_ties: bool) -> Ties:
    common_counts = np.minimum(first.counts, second.counts)
    weights = (common_counts >= CELL_SIZE**2).astype(np.float32)
    if not has_border_ties and 2 * np.count_nonzero(weights) < np.count_nonzero(
        common_counts
    ):  # a thin overlap
        weights = np.maximum(weights, (common_counts > 0) * np.float32(_PARTIAL_CELL_WEIGHT))
    if not weights.any():
        return Ties.concatenate([])

    def average_units(plane: np.ndarray) -> np.ndarray:
        return cv2.resize(plane, None, fx=1 / unit, fy=1 / unit, interpolation=cv2.INTER_AREA)

    unit_weights = average_units(weights)
    index = np.nonzero(unit_weights)
    planes = [plane for sample in (first, second) for plane in (*sample.means, sample.opacity)]
    means = (
        np.stack([average_units(plane * weights)[index] for plane in planes], 1)
        / unit_weights[index][:, None]
    )
    is_exposed = average_units(((first.counts > 0) & (second.counts == 0)).astype(np.float32))
    is_on_boundary = cv2.dilate(is_exposed, np.ones((2 * _BOUNDARY_RADIUS + 1,) * 2, np.uint8)) > 0
    return Ties(
        (np.column_stack(index) + 0.5) * unit + cell_rect[:2],
        np.tile((first.acquisition, second.acquisition), (len(means), 1)),
        unit_weights[index],
        means.reshape(-1, 2, 4)[..., :3],
        means.reshape(-1, 2, 4)[..., 3],
        is_on_boundary[index],
    )
