"""Testing the candidate boundaries of one chunk on the pixels, and moving them from cell edges to pixel edges."""

from dataclasses import dataclass

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.mosaic.detection.candidates import (
    FEATHER_WIDTH,
    LABEL,
    PROBABILITY,
    PROBABILITY_SCALE,
    STRENGTH,
    Candidates,
)
from tsdehaze.mosaic.detection.evidence import measure_evidence
from tsdehaze.mosaic.detection.graph import LENGTH, SCORE_SUM, sum_boundaries
from tsdehaze.mosaic.detection.patches import (
    PATCH_CELLS,
    Boundary,
    cut_patches,
    extract_patches,
    group_into_batches,
    iter_boundaries,
    read_patch_pixels,
    rotate_patches,
)
from tsdehaze.mosaic.detection.tracing import PATCH_SIZE, Trace, trace_paths
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.profile import Raster
from tsdehaze.raster.value_range import ValueRange

# A patch table has the columns of a boundary table, with a mean score, then these.
PIXEL_LOGIT, CENTRE = 4, slice(5, 7)

# In cells between patches. A sample is sparser where the network is certain.
_PATCH_SPACING, _SAMPLE_SPACING, _CERTAIN_SAMPLE_SPACING = 6, 8, 24
_CERTAIN_PROBABILITY = 0.85
_HALO = PATCH_CELLS + 2
_SNAPPED_VOTE_FACTOR = 32
_TAPER = np.minimum(np.arange(1, PATCH_SIZE + 1), np.arange(PATCH_SIZE, 0, -1)).astype(np.int32)
_VOTE_WEIGHTS = np.outer(_TAPER, _TAPER)


def get_keys(cell_rect: Rect) -> tuple[str, str, str]:
    """Return the keys of a chunk's changed cells, of the labels of their pixels, and of its patch table."""
    return f"changed_{cell_rect.name}", f"pixels_{cell_rect.name}", f"patches_{cell_rect.name}"


@dataclass(frozen=True)
class Snapper:
    raster: Raster
    value_range: ValueRange
    candidates: Candidates
    predictions: Candidates  # the first candidates, whose planes are the network's alone
    array_store: ArrayStore
    is_sample: bool  # whether only the evidence is needed, from patches that do not cover the boundaries

    def snap_chunk(self, cell_rect: Rect) -> np.ndarray:
        """Store the cells whose pixels change label and the patch table, and return a boundary table of scores."""
        keys = get_keys(cell_rect)
        if not all(map(self.array_store.contains_key, keys)):
            for key, array in zip(keys, self._compute_chunk(cell_rect), strict=True):
                self.array_store.put(key, array)
        table = np.array(self.array_store.get(keys[-1])[:, : SCORE_SUM + 1])
        table[:, SCORE_SUM] *= table[:, LENGTH]
        return sum_boundaries(table[table[:, LENGTH] > 0])

    def _compute_chunk(self, cell_rect: Rect) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        window = cell_rect.pad(_HALO)
        planes = self.candidates.read(window)
        planes[[STRENGTH, PROBABILITY]] = self.predictions.read(window)[[STRENGTH, PROBABILITY]]
        probabilities = planes[STRENGTH] / PROBABILITY_SCALE
        spacings = np.full(window.shape, _SAMPLE_SPACING if self.is_sample else _PATCH_SPACING)
        if self.is_sample:
            spacings[probabilities > _CERTAIN_PROBABILITY] = _CERTAIN_SAMPLE_SPACING
        boundaries, tables = list(iter_boundaries(planes, spacings)), [np.empty((0, CENTRE.stop))]
        centres = np.vstack([np.empty((0, 2), int), *(boundary.centres for boundary in boundaries)])
        labels = _PixelLabels(planes[LABEL], centres[:0] if self.is_sample else centres)
        block, end = read_patch_pixels(self.raster, centres + window[:2]), 0
        for batch in group_into_batches(boundaries):
            start, end = end, end + sum(len(boundary.centres) for boundary in batch)
            batch_block = block.get_view((slice(start, end), slice(None)))
            patches, turns = extract_patches(planes, batch_block, self.value_range, batch)
            trace, centres = trace_paths(patches), patches.centres // CELL_SIZE
            evidence, is_snapped = measure_evidence(
                trace, probabilities[*centres.T], planes[FEATHER_WIDTH, *centres.T]
            )
            evidence[:, 0] *= spacings[*centres.T] / _PATCH_SPACING
            pairs = np.array([boundary.pair for boundary in batch])[patches.boundaries]
            tables.append(np.column_stack([pairs, evidence, centres + window[:2]]))
            if not self.is_sample:
                votes = _compute_votes(trace, is_snapped, turns)
                for index, boundary in enumerate(batch):
                    labels.apply_votes(boundary, votes[patches.boundaries == index])
        table, cells = np.vstack(tables), labels.cells + window[:2]
        is_stored = cell_rect.contains_points(cells) & labels.find_changed_cells()
        return cells[is_stored], labels.blocks[is_stored], table[cell_rect.contains_points(table[:, CENTRE])]


def _compute_votes(trace: Trace, is_snapped: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Votes are positive for the second region, and weigh most at the centre of a snapped patch."""
    paths = np.where(is_snapped[:, None], trace.paths, trace.unsnapped_paths)
    votes = np.where(np.arange(PATCH_SIZE) >= paths[..., None], _VOTE_WEIGHTS, -_VOTE_WEIGHTS)
    votes[is_snapped] *= _SNAPPED_VOTE_FACTOR
    return rotate_patches(votes, -turns)


class _PixelLabels:
    """`blocks` has the labels of the pixels of `cells`, which are those in any patch."""

    def __init__(self, cell_labels: np.ndarray, centres: np.ndarray) -> None:
        indices = np.arange(cell_labels.size).reshape(cell_labels.shape)
        covered = np.unique(cut_patches(indices, centres))
        self._block_indices = np.zeros(cell_labels.shape, int)
        self._block_indices.flat[covered] = np.arange(len(covered))
        self._initial = cell_labels.ravel()[covered, None, None]
        self.cells = np.column_stack(np.unravel_index(covered, cell_labels.shape))
        self.blocks = np.tile(self._initial, (1, CELL_SIZE, CELL_SIZE))

    def apply_votes(self, boundary: Boundary, votes: np.ndarray) -> None:
        indices, positions = np.unique(
            cut_patches(self._block_indices, boundary.centres), return_inverse=True
        )
        blocks, totals = self.blocks[indices], np.zeros((len(indices), CELL_SIZE, CELL_SIZE), np.int32)
        for patch_positions, patch in zip(positions, votes, strict=True):
            totals[patch_positions] += view_as_cells(patch)
        first, second = boundary.pair
        is_movable = ((blocks == first) | (blocks == second)) & (totals != 0)
        self.blocks[indices] = np.where(is_movable, np.where(totals > 0, second, first), blocks)

    def find_changed_cells(self) -> np.ndarray:
        return (self.blocks != self._initial).any((1, 2))


def view_as_cells(labels: np.ndarray) -> np.ndarray:
    """Return a (cell row, cell column, row, column) view of contiguous `labels`."""
    return labels.reshape(-1, CELL_SIZE, labels.shape[1] // CELL_SIZE, CELL_SIZE).swapaxes(1, 2)
