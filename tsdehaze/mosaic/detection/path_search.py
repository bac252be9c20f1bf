"""The cheapest path down each of a batch of square patches, by dynamic programming over the rows.

Totals are fixed-point integers whose low bits hold their previous column, so a minimum also yields its argument.
"""

from functools import cache

import numpy as np

_COLUMN_MASK = 2**7 - 1
_STEPS_PER_COST = 256  # totals of up to 65,536 then fit 32 bits


def accumulate_columns(costs: np.ndarray) -> np.ndarray:
    """Return, for each pixel edge of a row, the sum of the costs to its left."""
    return costs @ _get_prefix_matrix(costs.shape[-1])  # several times faster than np.cumsum


@cache
def _get_prefix_matrix(size: int) -> np.ndarray:
    return np.triu(np.ones((size, size + 1), np.float32), 1)


def _convert_to_fixed_point(costs: np.ndarray) -> np.ndarray:
    """Also move the rows to the first axis."""
    steps = np.empty(costs.swapaxes(0, 1).shape, np.int32)
    np.multiply(costs.swapaxes(0, 1), _STEPS_PER_COST * (_COLUMN_MASK + 1), out=steps, casting="unsafe")
    steps &= ~_COLUMN_MASK
    return steps


def find_cheapest_paths(
    column_costs: np.ndarray, left_costs: np.ndarray, right_costs: np.ndarray
) -> np.ndarray:
    """Return the (N, row) pixel edges of the paths.

    `column_costs` is (N, row, pixel edge). Between a row and the next, a path runs left or right at the
    (N, row, pixel) `left_costs` or `right_costs` of the pixels that it passes.
    """
    totals = _convert_to_fixed_point(column_costs)
    leftward, rightward = (
        _convert_to_fixed_point(accumulate_columns(each)) for each in (left_costs, right_costs)
    )
    patch_count, row_count, column_count = column_costs.shape
    # Adding a departure to a total whose low bits are all set replaces them with the column.
    columns = np.arange(column_count, dtype=np.int32) - _COLUMN_MASK
    right_departures, left_departures = columns - rightward, columns + leftward
    rightward[:-1] += totals[1:]
    leftward[:-1] -= totals[1:]
    for row in range(row_count - 1):
        previous = totals[row] | _COLUMN_MASK
        from_left = np.minimum.accumulate(previous + right_departures[row], 1)
        from_right = np.minimum.accumulate((previous + left_departures[row])[:, ::-1], 1)[:, ::-1]
        np.minimum(from_left + rightward[row], from_right - leftward[row], out=totals[row + 1])
    paths, indices = [totals[-1].argmin(1)], np.arange(patch_count)
    for row in range(row_count - 1, 0, -1):
        paths.append(totals[row, indices, paths[-1]] & _COLUMN_MASK)
    return np.stack(paths[::-1], 1)
