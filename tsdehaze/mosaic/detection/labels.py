"""The result of detection, as a source of pixel labels."""

from dataclasses import dataclass

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.mosaic.detection.candidates import LABEL, Candidates
from tsdehaze.mosaic.detection.snapping import get_keys, view_as_cells
from tsdehaze.nets.model import CELL_SIZE


@dataclass(frozen=True)
class DetectedLabels:
    """The candidates' cell labels, overlaid with the stored pixel labels of the cells that a seamline crosses.

    Candidate region `n` is acquisition `acquisitions[n]`. The last entry is for pixels outside every chunk.
    """

    candidates: Candidates
    acquisitions: np.ndarray
    array_store: ArrayStore
    extent: Rect  # of the raster, in global pixel coordinates

    @property
    def acquisition_count(self) -> int:
        return int(self.acquisitions.max()) + 1

    def read(self, rect: Rect) -> np.ndarray | int:
        global_rect = rect.translate(self.extent.top, self.extent.left)
        cell_rect, chunk_index = global_rect.scale_down(CELL_SIZE), self.candidates.chunks.index
        acquisitions = self.acquisitions.astype(np.min_scalar_type(self.acquisition_count))
        cells = acquisitions[self.candidates.read(cell_rect, LABEL + 1)[LABEL]]
        overlays = []
        for chunk in (chunk_index.rects[index] for index in chunk_index.find_intersecting(cell_rect)):
            positions, blocks = map(self.array_store.get, get_keys(chunk)[:2])
            is_inside = cell_rect.contains_points(positions)
            overlays.append((positions[is_inside] - cell_rect[:2], acquisitions[blocks[is_inside]]))
        if all((part == cells[0, 0]).all() for part in (cells, *(blocks for _, blocks in overlays))):
            return int(cells[0, 0])
        labels = cells.repeat(CELL_SIZE, 1).repeat(CELL_SIZE, 0)
        for positions, blocks in overlays:
            view_as_cells(labels)[*positions.T] = blocks
        return labels[global_rect.to_slices(cell_rect.scale_up(CELL_SIZE))]
