"""Statistics of square cells of pixels, the only input of a field network.

Arrays are (plane, row, column). Sums, counts and extrema merge exactly, so a cell can span several blocks. A coarse
cell retains its darkest pixel, and with it the small shadows that indicate the absence of haze.
"""

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.pixel_ops import copy_masked_pixels

SUM, COUNT, MIN, MAX = slice(0, 3), 3, slice(4, 7), slice(7, 10)
_MERGE_OPERATIONS = ((slice(0, 4), np.add), (MIN, np.minimum), (MAX, np.maximum))


def create_empty_statistics(shape: tuple[int, int]) -> np.ndarray:
    """Return the identity element of `merge_cells`."""
    cells = np.zeros((10, *shape), np.float32)
    cells[MIN], cells[MAX] = np.inf, -np.inf
    return cells


def erase_cells(cells: np.ndarray, where: np.ndarray) -> None:
    np.copyto(cells, create_empty_statistics((1, 1)), where=where)


def merge_cells(cells: np.ndarray, other: np.ndarray) -> None:
    for planes, operation in _MERGE_OPERATIONS:
        operation(cells[planes], other[planes], out=cells[planes])


def downsample_cells(cells: np.ndarray, factor: int) -> np.ndarray:
    """Merge groups of `factor` x `factor` cells. `factor` is a power of two that divides both dimensions."""
    while factor > 1:
        rows = cells[:, ::2].copy()
        merge_cells(rows, cells[:, 1::2])
        cells, factor = rows[:, :, ::2].copy(), factor // 2
        merge_cells(cells, rows[:, :, 1::2])
    return cells


def compute_cell_statistics(colour: np.ndarray, valid: np.ndarray | None, rect: Rect) -> np.ndarray:
    """Return the statistics of the cells that intersect `rect`, from its RGB or grey pixels.

    The dtype is uint16 for uint8 pixels, which halves the size on disk, and float32 otherwise.
    """
    if colour.dtype not in ("uint8", "uint16", "int16"):
        with np.errstate(over="ignore"):  # the lowest float64, a common nodata value, is masked below
            colour = colour.astype(np.float32, copy=False)
    stored_dtype = np.dtype(np.uint16 if colour.dtype == np.uint8 else np.float32)
    limits = np.finfo(colour.dtype) if colour.dtype.kind == "f" else np.iinfo(colour.dtype)

    def reduce_valid(operation: np.ufunc, neutral: float, dtype: np.dtype) -> np.ndarray:
        values = colour
        if valid is not None:
            values = np.full_like(colour, neutral)
            copy_masked_pixels(values, colour, valid)
        return _reduce_cells(values, rect, operation, dtype)

    cells = np.empty((10, *rect.scale_down(CELL_SIZE).shape), stored_dtype)
    cells[SUM] = reduce_valid(np.add, 0, stored_dtype if colour.itemsize != 2 else np.dtype(np.int32))
    cells[MIN] = reduce_valid(np.minimum, limits.max, colour.dtype)
    cells[MAX] = reduce_valid(np.maximum, limits.min, colour.dtype)
    if valid is None:
        cells[COUNT] = np.outer(
            _compute_cell_lengths(rect.top, rect.bottom), _compute_cell_lengths(rect.left, rect.right)
        )
    else:
        cells[COUNT] = _reduce_cells(valid.view(np.uint8)[..., None], rect, np.add, np.dtype(np.uint8))[0]
    return cells


def build_network_input(cells: np.ndarray, scale: int) -> np.ndarray:
    """Return the mean, minimum, maximum and log2(`scale`) planes. Values of empty cells are undefined."""
    mean = cells[SUM] / np.maximum(cells[COUNT], 1)
    planes = np.concatenate([mean, cells[MIN], cells[MAX], mean[:1]]).clip(0, 1)
    planes[-1] = np.log2(scale)
    return planes


def _compute_cell_lengths(start: int, end: int) -> np.ndarray:
    return np.diff(np.arange(start // CELL_SIZE * CELL_SIZE, end + CELL_SIZE, CELL_SIZE).clip(start, end))


def _reduce_cells(values: np.ndarray, rect: Rect, operation: np.ufunc, dtype: np.dtype) -> np.ndarray:
    """Return (band, cell row, cell column) values. NumPy is fast only at reducing rows, hence the transposition."""
    rows = _reduce_rows(values, rect.top, operation, dtype)
    columns = cv2.transpose(rows).reshape(rows.shape[1], rows.shape[0], -1)
    return _reduce_rows(columns, rect.left, operation, dtype).T


def _reduce_rows(values: np.ndarray, first: int, operation: np.ufunc, dtype: np.dtype) -> np.ndarray:
    head = min(-first % CELL_SIZE, len(values))
    tail = len(values) - (len(values) - head) % CELL_SIZE
    groups = (
        values[None, :head],
        values[head:tail].reshape(-1, CELL_SIZE, *values.shape[1:]),
        values[None, tail:],
    )
    return np.concatenate([operation.reduce(group, axis=1, dtype=dtype) for group in groups if group.size])
