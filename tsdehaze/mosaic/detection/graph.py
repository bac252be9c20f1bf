"""Region adjacency graphs, and merging the regions that no seamline separates."""

import heapq
from collections import defaultdict
from collections.abc import Callable

import numpy as np

# A boundary table has a row for each pair of regions: their labels, a length, and the sum of a score over that length.
FIRST, SECOND, LENGTH, SCORE_SUM = range(4)

_LARGE_AREA = 96**2  # cells; a short boundary between regions this large runs between two junctions


def sum_boundaries(table: np.ndarray) -> np.ndarray:
    """Return one row for each unordered pair of different labels in `table`."""
    table = table[table[:, FIRST] != table[:, SECOND]]
    first, second = table[:, :LENGTH].astype(np.int64).T
    keys, inverse = np.unique(
        np.minimum(first, second) << 32 | np.maximum(first, second), return_inverse=True
    )
    sums = [np.bincount(inverse, column, len(keys)) for column in table[:, LENGTH:].T]
    return np.column_stack([*np.divmod(keys, 2**32), *sums]).astype(np.float64)


def relabel_boundaries(table: np.ndarray, new_labels: np.ndarray) -> np.ndarray:
    return sum_boundaries(np.hstack([new_labels[table[:, :LENGTH].astype(np.int64)], table[:, LENGTH:]]))


def merge_regions(
    table: np.ndarray, areas: np.ndarray, min_score: float, prior_length: float = 0, min_area: float = 0
) -> np.ndarray:
    """Dissolve boundaries from the lowest mean score up, and return each region's new label, counted from 0.

    The boundaries of merged regions are pooled, which closes a gap in a seamline and drops an edge that ends in the
    middle of a region. A boundary remains if its mean reaches `min_score`, also with `prior_length` of score 0 added,
    and both of its regions reach `min_area`.
    """

    def is_weak_or_small(length: float, score_sum: float, area: float) -> bool:
        return score_sum < min_score * length or area < min_area

    def is_short(length: float, score_sum: float, area: float) -> bool:
        return score_sum < min_score * (length + prior_length * (area < _LARGE_AREA))

    def compute_priority(length: float, score_sum: float) -> float:
        """A short boundary says little, so it waits until the regions on its sides have grown."""
        return (score_sum + min_score * prior_length / 2) / (length + prior_length / 2)

    labels = _dissolve_boundaries(table, areas, compute_priority, is_weak_or_small)
    # The prior applies only once boundaries have their full length.
    table, areas = relabel_boundaries(table, labels), np.bincount(labels, areas)
    return _dissolve_boundaries(table, areas, compute_priority, is_short)[labels]


def _dissolve_boundaries(
    table: np.ndarray,
    areas: np.ndarray,
    compute_priority: Callable[[float, float], float],
    should_dissolve: Callable[[float, float, float], bool],
) -> np.ndarray:
    """Both functions take a boundary's length and score sum. The second also takes the smaller region's area."""
    neighbours: dict[int, dict[int, tuple[float, float]]] = defaultdict(dict)
    queue: list[tuple[float, int, int, tuple[float, float]]] = []

    def add_boundary(first: int, second: int, length: float, score_sum: float) -> None:
        previous_length, previous_sum = neighbours[first].get(second, (0, 0))
        sums = neighbours[first][second] = neighbours[second][first] = (
            length + previous_length,
            score_sum + previous_sum,
        )
        heapq.heappush(queue, (compute_priority(*sums), first, second, sums))

    for first, second, length, score_sum in table.tolist():
        add_boundary(int(first), int(second), length, score_sum)
    parents, merged_areas = np.arange(len(areas)), areas.tolist()
    while queue:
        _, kept, removed, sums = heapq.heappop(queue)
        is_current = neighbours[kept].get(removed) is sums
        if not (is_current and should_dissolve(*sums, min(merged_areas[kept], merged_areas[removed]))):
            continue
        if len(neighbours[kept]) < len(neighbours[removed]):
            kept, removed = removed, kept
        parents[removed] = kept
        merged_areas[kept] += merged_areas[removed]
        for other, sums in neighbours.pop(removed).items():
            del neighbours[other][removed]
            if other != kept:
                add_boundary(kept, other, *sums)
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return np.unique(parents, return_inverse=True)[1]
