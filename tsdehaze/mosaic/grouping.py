"""Grouping regions into acquisitions: sheets that were cut from one image have no step between them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from tsdehaze.core.array_store import MemoryArrayStore
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.core.union_find import UnionFind
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.regions import Region
from tsdehaze.mosaic.ties import Ties, collect_ties, read_sample
from tsdehaze.raster.profile import RasterProfile

_SAMPLE_SIZE = 128  # cells on a side of one sample of the contact between two regions
_MAX_SAMPLE_COUNT = 4
_MIN_OVERLAP_STEP, _MIN_BORDER_STEP = 0.8 / 255, 1.5 / 255
_MIN_TIE_COUNT = 4
_CORRELATED_TIE_COUNT = 4  # along a border, per independent measurement
# Of the differences across a border, after one gain and offset. More indicates edges of the terrain.
_MAX_UNEXPLAINED_FRACTION = 0.8


def group_regions(regions: Sequence[Region], profile: RasterProfile, runner: Runner) -> list[list[Region]]:
    """Return the regions of each acquisition, in their order. Different labels stay separate."""
    index = RectIndex([region.cell_rect for region in regions])
    pairs = [
        (first, second)
        for first, region in enumerate(regions)
        for second in index.find_intersecting(region.cell_rect.pad(1))
        if first < second
    ]
    pairs = [
        pair
        for pair in pairs
        if len({(regions[member].is_labelled, regions[member].label) for member in pair}) == 1
    ]
    steps = runner.map("joins", partial(_test_pair, regions, profile), pairs) if pairs else []
    groups = UnionFind(len(regions))
    groups.add_conflicts([list(pair) for pair, has_step in zip(pairs, steps, strict=True) if has_step])
    for pair, has_step in zip(pairs, steps, strict=True):
        if has_step is False:
            groups.join(*pair)
    merged = _merge_by_majority(groups.list_groups(), pairs, steps)
    return [[regions[member] for member in group] for group in merged]


def _merge_by_majority(
    groups: list[list[int]], pairs: Sequence[tuple[int, int]], steps: Sequence[bool | None]
) -> list[list[int]]:
    """Merge groups if most of their contacts have no step: an edge of the terrain can follow one sheet's edge."""
    while True:
        owners = {member: index for index, group in enumerate(groups) for member in group}
        votes: Counter[tuple[int, ...]] = Counter()
        for pair, has_step in zip(pairs, steps, strict=True):
            if has_step is not None and owners[pair[0]] != owners[pair[1]]:
                votes[tuple(sorted(owners[member] for member in pair))] += -1 if has_step else 1
        merged, used = UnionFind(len(groups)), set[int]()
        for pair_of_groups, vote in votes.most_common():
            if vote > 0 and used.isdisjoint(pair_of_groups):  # a merge changes the votes of both groups
                merged.join(*pair_of_groups)
                used.update(pair_of_groups)
        if not used:
            return groups
        groups = [
            sorted(member for index in indices for member in groups[index])
            for indices in merged.list_groups()
        ]


def _test_pair(regions: Sequence[Region], profile: RasterProfile, pair: tuple[int, int]) -> bool | None:
    """Return whether the values step between two regions, or None if the evidence is inconclusive."""
    contact = regions[pair[0]].cell_rect.pad(1).intersect(regions[pair[1]].cell_rect.pad(1))
    if max(contact.shape) < _MIN_TIE_COUNT:  # only corners meet, as in half the pairs of a grid of sheets
        return None
    statistics = [CellStatistics(profile, regions[member].cells, MemoryArrayStore()) for member in pair]
    rects = [
        rect.translate(contact.top, contact.left)
        for rect in Rect.from_size(*contact.shape).split_on_grid(_SAMPLE_SIZE)
    ]
    parts: list[Ties] = []
    for position in np.argsort(np.arange(len(rects)) * 0.6180339887 % 1):  # spread evenly, in any prefix
        samples = [read_sample(side, statistics[side], None, rects[position]) for side in (0, 1)]
        if (ties := collect_ties(samples, rects[position], 1)).tie_count:
            parts.append(ties)
        if len(parts) == _MAX_SAMPLE_COUNT:
            break
    ties = Ties.concatenate(parts)
    if np.count_nonzero(is_overlap := ties.weights == 1) >= _MIN_TIE_COUNT:
        return bool(np.abs(np.diff(ties.values[is_overlap], axis=1)).mean() > _MIN_OVERLAP_STEP)
    return _has_border_step(ties) if ties.tie_count >= _MIN_TIE_COUNT else None


def _has_border_step(ties: Ties) -> bool | None:
    """Test whether one gain and offset explain a significant part of the differences across a border.

    About 1% of 256 px borders within one image seem to have a step. Such a marginal result is None, so that the other
    borders of the two sheets decide.
    """
    differences, levels = ties.values[:, 1] - ties.values[:, 0], ties.values.mean(axis=1)
    levels = levels - np.median(levels, axis=0)
    residuals = differences - np.median(differences, axis=0)
    for _ in range(4):  # least absolute deviations, by reweighting
        weights = 1 / (np.abs(residuals) + 0.004)
        level_mean, difference_mean = (
            np.average(values, axis=0, weights=weights) for values in (levels, differences)
        )
        centred = levels - level_mean
        slope = (weights * centred * differences).sum(axis=0) / ((weights * centred**2).sum(axis=0) + 1e-3)
        residuals = differences - difference_mean - slope * centred
    step, remainder, total = (
        np.abs(values).mean(axis=0) for values in (differences - residuals, residuals, differences)
    )
    standard_error = remainder / np.sqrt(ties.tie_count / _CORRELATED_TIE_COUNT)
    if ((step > 2 * _MIN_BORDER_STEP) & (step > 7 * standard_error)).any():
        return True
    is_significant = (remainder < _MAX_UNEXPLAINED_FRACTION * total) | (step > 4 * standard_error)
    return None if ((step > _MIN_BORDER_STEP) & is_significant).any() else False
