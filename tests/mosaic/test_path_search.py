"""The dynamic programme that traces seamlines."""

from itertools import pairwise, product

import numpy as np
import pytest

from tsdehaze.mosaic.detection.path_search import find_cheapest_paths

SIZE = 4


def compute_path_cost(path, column_costs, left_costs, right_costs):
    moves = (
        right_costs[row, start:end].sum() + left_costs[row, end:start].sum()
        for row, (start, end) in enumerate(pairwise(path))
    )
    return column_costs[range(SIZE), path].sum() + sum(moves)


@pytest.mark.parametrize("seed", range(3))
def test_paths_cost_no_more_than_the_best_of_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    costs = [rng.uniform(-3, 5, (3, SIZE, width)).astype(np.float32) for width in (SIZE + 1, SIZE, SIZE)]
    for path, *patch_costs in zip(find_cheapest_paths(*costs), *costs, strict=True):
        candidates = product(range(SIZE + 1), repeat=SIZE)
        expected = min(compute_path_cost(candidate, *patch_costs) for candidate in candidates)
        assert compute_path_cost(path, *patch_costs) == pytest.approx(expected, abs=0.05)
