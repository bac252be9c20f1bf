"""Pixel values along the border of a region, which tie it to regions that adjoin it without overlap.

Cell means on the two sides of a seamline are 8 px apart, and differ by more than the step to be measured.
"""

from collections.abc import Sequence

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.nets.model import CELL_SIZE

# A border table has a row for each cell and direction. The direction's low bit is the side of the pixel edge on which
# the region lies, and its high bit is the axis.
# GRADIENT_SUM is the texture across the edge, which predicts the noise of a tie.
ROW, COLUMN, DIRECTION, PIXEL_COUNT, PIXEL_SUM, GRADIENT_SUM = 0, 1, 2, 3, slice(4, 7), 7
_KEY_COLUMNS, _COLUMN_COUNT = 3, 8


def measure_borders(colour: np.ndarray, valid: np.ndarray | None, rect: Rect, inset: int) -> np.ndarray:
    """Return the border table of a block, from the pixels `inset` pixels inside the border.

    The block's outer edges count as borders, since another region may adjoin there.
    """
    tables = []
    for axis in (0, 1):
        for side, (rows, columns) in enumerate(_find_edges(valid, rect.shape, axis)):
            index, samples = [rows, columns], []
            index[axis] = index[axis] + side - 1
            for _ in range(inset + 2):
                samples.append(colour[*index].astype(np.float32))
                previous = index[axis]
                index[axis] = (previous + 2 * side - 1).clip(0, rect.shape[axis] - 1)
                if valid is not None:
                    index[axis] = np.where(valid[*index], index[axis], previous)
            table = np.empty((len(rows), _COLUMN_COUNT))
            table[:, ROW], table[:, COLUMN] = (
                (rows + rect.top) // CELL_SIZE,
                (columns + rect.left) // CELL_SIZE,
            )
            table[:, DIRECTION], table[:, PIXEL_COUNT], table[:, PIXEL_SUM] = (
                2 * axis + side,
                1,
                samples[inset],
            )
            table[:, GRADIENT_SUM] = np.abs(samples[-1] - samples[0]).mean(axis=1)
            tables.append(table)
    return merge_borders(tables)


def merge_borders(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Sum the rows that have the same cell and direction."""
    table = np.concatenate([np.empty((0, _COLUMN_COUNT)), *tables])
    _, first_rows, inverse = np.unique(_encode_keys(table), return_index=True, return_inverse=True)
    merged = table[first_rows]
    for column in range(_KEY_COLUMNS, _COLUMN_COUNT):
        merged[:, column] = np.bincount(inverse, table[:, column], len(merged))
    return merged


def pair_borders(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of two merged tables that describe the two sides of the same pixel edges."""
    _, first_rows, second_rows = np.intersect1d(
        _encode_keys(first), _encode_keys(second) ^ 1, assume_unique=True, return_indices=True
    )
    first, second = first[first_rows], second[second_rows]
    is_same_edge = first[:, PIXEL_COUNT] == second[:, PIXEL_COUNT]
    return first[is_same_edge], second[is_same_edge]


def _find_edges(valid: np.ndarray | None, shape: tuple[int, int], axis: int) -> list[tuple[np.ndarray, ...]]:
    """Return the (rows, columns) of the edges that end a run of valid pixels along `axis`, and of those that start one.

    An edge has the index of the pixel after it.
    """
    if valid is None:
        along = np.arange(shape[1 - axis])
        edges = [(np.full_like(along, position), along) for position in (shape[axis], 0)]
        return [edge[:: -1 if axis else 1] for edge in edges]
    padded = np.pad(valid, ((1 - axis, 1 - axis), (axis, axis)))
    before, after = (padded[:, :-1], padded[:, 1:]) if axis else (padded[:-1], padded[1:])
    rows, columns = np.divmod(np.flatnonzero(before != after), before.shape[1])
    is_start = after[rows, columns]
    return [(rows[selected], columns[selected]) for selected in (~is_start, is_start)]


def _encode_keys(table: np.ndarray) -> np.ndarray:
    """Rows and columns wrap at 2**24 cells, which is far beyond the extent of any table."""
    rows, columns, directions = table[:, :_KEY_COLUMNS].astype(np.int64).T
    return (rows % 2**24) << 26 | (columns % 2**24) << 2 | directions
