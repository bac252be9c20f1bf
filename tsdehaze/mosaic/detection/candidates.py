"""Candidate regions, from the cell statistics alone. Rectangles are in global cell coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.statistics.cells import COUNT, build_network_input
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.detection.graph import merge_regions, relabel_boundaries, sum_boundaries
from tsdehaze.nets.model import CELL_SIZE, MAX_FEATHER_WIDTH, Model

# In cells. The network's activations limit its chunks. Those of the later stages are larger, as threads that run many
# short NumPy calls spend their time handing over the GIL.
_NETWORK_CHUNK_SIZE, _CHUNK_SIZE = 256, 512
# The planes of a stored chunk. STRENGTH is the probability of a seamline within one cell.
LABEL, STRENGTH, PROBABILITY, FEATHER_WIDTH, IS_VALID = range(5)
PROBABILITY_SCALE = 2**16 - 1

_HALO = 16  # cells of context for the network
_NETWORK_STRIDE = 8
_RIDGE_PROBABILITY, _MIN_RIDGE_LENGTH = 0.35, 40  # the length is in cells
_SEED_SPACING = 16  # cells
_FLOOD_LEVELS = (0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.4, 0.55, 0.7, 0.85, np.inf)
_MIN_CHUNK_PROBABILITY = (
    0.08  # mean along a boundary; a weaker one is dissolved before other chunks are known
)
_PRIOR_LENGTH = 12  # cell edges of probability 0 added to each boundary, so that a short one needs more
MIN_REGION_AREA = 32**2  # cells
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class Prediction(NamedTuple):
    probability: np.ndarray
    feather_width: np.ndarray  # pixels
    valid: np.ndarray


@dataclass(frozen=True)
class Candidates:
    """Label `n` of chunk `i` belongs to region `region_labels[i][n]`. `boundaries` is a table of those regions."""

    chunks: ChunkedArray
    region_labels: tuple[np.ndarray, ...]
    boundaries: np.ndarray
    areas: np.ndarray

    def read(self, rect: Rect, plane_count: int = IS_VALID + 1) -> np.ndarray:
        """Return the first int32 planes of `rect`, with region labels. LABEL is -1 outside the chunks."""
        planes = np.zeros((plane_count, *rect.shape), np.int32)
        planes[LABEL] = -1
        parts = zip(self.chunks.index.find_intersecting(rect), self.chunks.iter_chunks(rect), strict=True)
        for chunk_index, (slices, part) in parts:
            planes[1:, *slices] = part[1:plane_count]
            planes[LABEL, *slices] = self.region_labels[chunk_index].take(part[LABEL])
        return planes

    def merge_below(self, min_probability: float) -> "Candidates":
        """Dissolve the boundaries along which the mean probability of a seamline is below `min_probability`."""
        labels = merge_regions(self.boundaries, self.areas, min_probability, _PRIOR_LENGTH, MIN_REGION_AREA)
        region_labels = tuple(labels[chunk_labels] for chunk_labels in self.region_labels)
        boundaries = relabel_boundaries(self.boundaries, labels)
        return Candidates(self.chunks, region_labels, boundaries, np.bincount(labels, self.areas))


def find_candidates(
    statistics: CellStatistics, model: Model, array_store: ArrayStore, runner: Runner
) -> Candidates | None:
    """Return None if the network sees no long ridge, which spares most images the segmentation."""
    extent = reduce(Rect.union, statistics.chunks.index.rects)

    def list_chunks(size: int) -> list[Rect]:
        tiles = {tile for rect in statistics.chunks.index.rects for tile in rect.iter_grid_tiles(size)}
        return [tile.intersect(extent) for tile in sorted(tiles)]

    rects = list_chunks(_NETWORK_CHUNK_SIZE)
    predict, area = (
        partial(_predict_chunk, statistics, model, extent, array_store),
        sum(rect.area for rect in rects),
    )
    if max(runner.map("find seamlines", predict, rects, area * CELL_SIZE**2)) < _MIN_RIDGE_LENGTH:
        return None
    predictions = ChunkedArray.from_store(array_store, {f"prediction_{rect.name}": rect for rect in rects})
    return segment_chunks(
        partial(_read_prediction, predictions), list_chunks(_CHUNK_SIZE), array_store, runner
    )


def _get_window(rect: Rect, extent: Rect) -> Rect:
    return rect.pad(_HALO).intersect(extent).scale_down(_NETWORK_STRIDE).scale_up(_NETWORK_STRIDE)


def _predict_chunk(
    statistics: CellStatistics, model: Model, extent: Rect, array_store: ArrayStore, rect: Rect
) -> int:
    """Store the chunk's prediction, and return the extent of the longest ridge in its window."""
    window, key, length_key = _get_window(rect, extent), f"prediction_{rect.name}", f"ridge_{rect.name}"
    if array_store.contains_key(key) and (length := array_store.load_checkpoint(length_key)) is not None:
        return int(length)
    probability, feather_width, valid = _predict_window(statistics, model, window)
    planes = np.stack(
        [probability * PROBABILITY_SCALE, feather_width, valid], dtype=np.uint16, casting="unsafe"
    )
    boxes = cv2.connectedComponentsWithStats((probability > _RIDGE_PROBABILITY).view(np.uint8))[2][1:]
    length = int(boxes[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(initial=0))
    array_store.put(key, planes[:, *rect.to_slices(window)])
    array_store.save_checkpoint(length_key, length)
    return length


def _read_prediction(predictions: ChunkedArray, window: Rect) -> Prediction:
    probability, feather_width, valid = predictions.sum_chunks(window, 3)
    return Prediction(probability / np.float32(PROBABILITY_SCALE), feather_width, valid > 0)


def _predict_window(statistics: CellStatistics, model: Model, window: Rect) -> Prediction:
    cells = statistics.read_cells(window)
    inputs, valid = build_network_input(cells, 1), cells[COUNT] > 0
    inputs[-1] = 1
    inputs *= valid
    probability, width = compute_sigmoid(model(inputs[None])[0]) * valid
    return Prediction(probability, width * MAX_FEATHER_WIDTH, valid)


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def segment_chunks(
    predict: Callable[[Rect], Prediction], rects: Sequence[Rect], array_store: ArrayStore, runner: Runner
) -> Candidates:
    """Segment each of `rects` alone. Only the graph of the regions is held in memory."""
    segment = partial(_segment_chunk, predict, reduce(Rect.union, rects), array_store)
    chunk_areas = runner.map("close regions", segment, rects)
    chunks = ChunkedArray.from_store(array_store, {_get_key(rect): rect for rect in rects})
    areas = np.concatenate(chunk_areas)
    splits = np.cumsum([len(each) for each in chunk_areas])[:-1]
    candidates = Candidates(chunks, tuple(np.split(np.arange(len(areas)), splits)), np.empty(0), areas)
    tables = runner.map("join regions", partial(_measure_chunk, candidates), rects)
    return replace(candidates, boundaries=sum_boundaries(np.vstack(tables)))


def _get_key(rect: Rect) -> str:
    return f"candidates_{rect.name}"


def _segment_chunk(
    predict: Callable[[Rect], Prediction], extent: Rect, array_store: ArrayStore, rect: Rect
) -> np.ndarray:
    """Store the planes of `rect`, and return the valid area of each of its labels."""
    if not array_store.contains_key(_get_key(rect)):
        window = _get_window(rect, extent)
        probability, feather_width, valid = predict(window)
        labels, strength = _segment_window(probability, valid)
        planes = [labels, strength * PROBABILITY_SCALE, probability * PROBABILITY_SCALE, feather_width, valid]
        core = np.stack([plane[rect.to_slices(window)].astype(np.uint16) for plane in planes])
        array_store.put(_get_key(rect), _compact_labels(core))
    stored = array_store.get(_get_key(rect))
    return np.bincount(stored[LABEL].ravel(), stored[IS_VALID].ravel())


def _compact_labels(planes: np.ndarray) -> np.ndarray:
    """Renumber the labels from 0, without those that lie only in the halo."""
    planes[LABEL] = (np.cumsum(np.bincount(planes[LABEL].ravel()) > 0) - 1)[planes[LABEL]]
    return planes


def _segment_window(probability: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return labels, and the probability that a seamline passes within one cell."""
    # The wide blur raises a gap in a seamline above the background, so that both sides are merged before it.
    coarse = cv2.GaussianBlur(
        cv2.resize(probability, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA), (0, 0), 2
    )
    surroundings = cv2.resize(coarse / 2, probability.shape[::-1])
    strength = np.maximum(cv2.dilate(probability, _CROSS), surroundings)
    if surroundings.max() < _MIN_CHUNK_PROBABILITY / 8:
        return np.zeros(probability.shape, np.int32), strength
    relief = np.maximum(cv2.GaussianBlur(probability, (0, 0), 0.8), surroundings)
    labels = _compute_watershed(relief)
    table = _measure_boundaries(labels, strength, valid)
    areas = np.bincount(labels.ravel(), valid.ravel())
    labels = merge_regions(table, areas, _MIN_CHUNK_PROBABILITY, min_area=_SEED_SPACING**2 / 4)[labels]
    return _fill_invalid(labels, valid), strength


def _compute_watershed(relief: np.ndarray) -> np.ndarray:
    """Return labels that grow level by level from the lowest cell of each square of `_SEED_SPACING` cells."""
    padded = np.pad(relief, [(0, -size % _SEED_SPACING) for size in relief.shape], constant_values=np.inf)
    row_count, column_count = (size // _SEED_SPACING for size in padded.shape)
    squares = padded.reshape(row_count, _SEED_SPACING, column_count, _SEED_SPACING).swapaxes(1, 2)
    rows, columns = np.divmod(squares.reshape(row_count, column_count, -1).argmin(2), _SEED_SPACING)
    origins = np.mgrid[:row_count, :column_count] * _SEED_SPACING
    labels = np.zeros(relief.shape, np.uint16)
    labels[origins[0] + rows, origins[1] + columns] = 1 + np.arange(rows.size).reshape(rows.shape)
    for level in _FLOOD_LEVELS:
        is_open = ((relief <= level) & (labels == 0)).view(np.uint8)
        open_count = -1
        while open_count != (open_count := cv2.countNonZero(is_open)):
            cv2.copyTo(cv2.dilate(labels, _CROSS), is_open, labels)
            is_open &= labels == 0
    return labels.astype(np.int32) - 1


def _fill_invalid(labels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Give each invalid cell the label of the nearest valid one."""
    if valid.all():
        return labels
    _, nearest = cv2.distanceTransformWithLabels(
        (~valid).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return labels[valid][nearest - 1]


def _measure_boundaries(
    labels: np.ndarray, probability: np.ndarray, valid: np.ndarray, skip: int = 0
) -> np.ndarray:
    """Return the boundary table of the edges between valid cells, with the sum of their probabilities.

    The first `skip` rows and columns (0 or 1) count only as the neighbours of the others.
    """
    tables = []
    for before, after in ((np.s_[skip:, :-1], np.s_[skip:, 1:]), (np.s_[:-1, skip:], np.s_[1:, skip:])):
        is_edge = (labels[before] != labels[after]) & valid[before] & valid[after]
        edges = np.divmod(np.flatnonzero(is_edge), is_edge.shape[1])
        mean = (probability[before][edges] + probability[after][edges]) / 2
        tables.append(
            np.column_stack([labels[before][edges], labels[after][edges], np.ones_like(mean), mean])
        )
    return sum_boundaries(np.vstack(tables))


def _measure_chunk(candidates: Candidates, rect: Rect) -> np.ndarray:
    planes = candidates.read(rect._replace(top=rect.top - 1, left=rect.left - 1))
    return _measure_boundaries(planes[LABEL], planes[STRENGTH] / PROBABILITY_SCALE, planes[IS_VALID] > 0, 1)
