"""Grouping sheets into layers: sets of connected sheets in which no two have the same footprint."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tsdehaze.core.union_find import UnionFind
from tsdehaze.jobs.batch.catalog import InputFile

_MAX_GAP = 2  # pixels
_MAX_OVERLAP_FRACTION = (
    0.9  # of the larger sheet; above it, two sheets are a time series or bands of one scene
)

type Overlaps = dict[str, list[InputFile]]
type RepeatMode = Literal["by_name", "by_depth", "joined"]


def find_layers(sheets: Sequence[InputFile], repeat_mode: RepeatMode = "by_name") -> list[list[InputFile]]:
    """Assign each of `sheets`, which are sorted by priority, to exactly one layer. The order is deterministic.

    `repeat_mode` applies to sheets with the same footprint. "by_name" puts each with the neighbours that have the
    most similar names. "by_depth" puts the last of every footprint together, above the earlier ones.
    """
    by_grid = defaultdict(list)
    for index, sheet in enumerate(sheets):
        if sheet.grid_signature.grid_key:
            by_grid[sheet.grid_signature.grid_key].append(index)
    groups, depths = UnionFind(len(sheets)), np.zeros(len(sheets), np.int64)
    for indices in by_grid.values():
        pairs, repeats = (
            np.array(indices)[pairs] for pairs in find_neighbours([sheets[index] for index in indices])
        )
        if repeat_mode == "joined":
            pairs = np.concatenate([pairs, repeats])
        elif repeat_mode == "by_depth":
            for first, second in repeats[::-1].tolist():
                depths[first] = max(depths[first], depths[second] + 1)
            pairs = pairs[depths[pairs[:, 0]] == depths[pairs[:, 1]]]
        elif len(repeats):
            groups.add_conflicts(repeats.tolist())
            tokens = {index: _tokenise_name(sheets[index]) for index in indices}
            distances = [
                _compute_name_distance(tokens[first], tokens[second]) for first, second in pairs.tolist()
            ]
            pairs = pairs[sorted(range(len(pairs)), key=distances.__getitem__)]
        for first, second in pairs.tolist():
            groups.join(first, second)
    layers = sorted(groups.list_groups(), key=lambda group: -depths[group[0]])
    return [[sheets[index] for index in group] for group in layers]


def find_overlapping(sheets: Sequence[InputFile]) -> Overlaps:
    """Return, by path, the other `sheets` that share pixels with each one, in their order. All are on one grid."""
    if len(sheets) < 2:
        return {}
    pairs, overlap_shapes, _ = _measure_nearby_pairs(sheets)
    overlaps = defaultdict(list)
    for first, second in pairs[overlap_shapes.min(axis=1) > 0].tolist():
        overlaps[sheets[first].path].append(sheets[second])
        overlaps[sheets[second].path].append(sheets[first])
    return dict(overlaps)


def find_neighbours(sheets: Sequence[InputFile]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted index pairs of sheets that adjoin or overlap, and apart those with the same footprint."""
    pairs, overlap_shapes, larger_areas = _measure_nearby_pairs(sheets)
    is_repeat = overlap_shapes.clip(0).prod(axis=1) > _MAX_OVERLAP_FRACTION * larger_areas
    is_touching = (overlap_shapes.min(axis=1) >= -_MAX_GAP) & (overlap_shapes.max(axis=1) > _MAX_GAP)
    return pairs[is_touching & ~is_repeat], pairs[is_repeat]


def _measure_nearby_pairs(sheets: Sequence[InputFile]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return index pairs, the shapes of their intersections (negative for a gap), and their larger areas."""
    boxes = np.array([sheet.global_rect for sheet in sheets], np.int64)
    pairs = _find_nearby_pairs(boxes)
    first, second = boxes[pairs[:, 0]], boxes[pairs[:, 1]]
    overlap_shapes = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    return pairs, overlap_shapes, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)[pairs].max(axis=1)


def _find_nearby_pairs(boxes: np.ndarray) -> np.ndarray:
    """Return the index pairs of `boxes` that intersect a common tile of a coarse grid."""
    tile_size = np.sqrt(((boxes[:, 2:] - boxes[:, :2]) ** 2.0).mean(axis=0)).astype(np.int64) + 2 * _MAX_GAP
    low, high = boxes[:, :2] // tile_size, (boxes[:, 2:] + _MAX_GAP) // tile_size
    spans = high - low + 1
    counts = spans.prod(axis=1)
    box_indices = np.repeat(np.arange(len(boxes)), counts)
    offsets = np.arange(len(box_indices)) - np.repeat(np.cumsum(counts) - counts, counts)
    tiles = low[box_indices] + np.column_stack(np.divmod(offsets, spans[box_indices, 1]))
    order = np.lexsort((box_indices, *tiles.T))
    box_indices, tiles = box_indices[order], tiles[order]
    codes, starts, distance = [np.zeros(0, np.int64)], np.arange(len(box_indices) - 1), 1
    while len(starts := starts[(tiles[starts] == tiles[starts + distance]).all(axis=1)]):
        codes.append(box_indices[starts] * len(boxes) + box_indices[starts + distance])
        distance += 1
        starts = starts[starts + distance < len(box_indices)]
    return np.column_stack(np.divmod(np.unique(np.concatenate(codes)), len(boxes)))


def _tokenise_name(sheet: InputFile) -> tuple[str, list[str]]:
    directory, name = os.path.split(sheet.stem)
    return directory, re.findall(r"\d+|[^\W\d_]+", name)


def _compute_name_distance(first: tuple[str, list[str]], second: tuple[str, list[str]]) -> tuple[bool, int]:
    mismatch_count = sum(a != b for a, b in zip(first[1], second[1], strict=False))
    return first[0] != second[0], mismatch_count + abs(len(first[1]) - len(second[1]))
