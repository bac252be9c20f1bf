"""Compositing weights for `--composite last`: later layers cover earlier ones, blended inside the overlap."""

from collections.abc import Sequence

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.mosaic.regions import read_counts
from tsdehaze.nets.model import CELL_SIZE

# The weight of a layer that shows only where no preferred one has a valid pixel.
FALLBACK_WEIGHT = 1e-3
_MARGIN = 2  # cells between a layer's edge and its transition, which keeps interpolation inside the overlap


def compute_priority_weights(
    layer_cells: Sequence[ChunkedArray], cell_rect: Rect, transition_cells: float, may_be_translucent: bool
) -> list[np.ndarray]:
    """Return each layer's weight per cell, from the bottom layer up. It is 0 where the layer is certainly hidden."""
    padded = cell_rect.pad(_MARGIN + int(transition_cells) + 1)
    index, lower_counts, opacities = cell_rect.to_slices(padded), np.zeros(padded.shape, np.float32), []
    for cells in layer_cells:
        counts = read_counts(cells, padded)
        opacity = (counts[index] > 0).astype(np.float32)
        if (is_exposed := lower_counts > counts).any():
            distances = cv2.distanceTransform((~is_exposed).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)[
                index
            ]
            opacity *= np.where(
                lower_counts[index] > 0, ((distances - _MARGIN) / transition_cells).clip(0, 1), 1
            )
        opacities.append((opacity, (counts[index] < CELL_SIZE**2) | may_be_translucent))
        np.maximum(lower_counts, counts, out=lower_counts)
    weights, transparency = [], np.ones(cell_rect.shape, np.float32)
    for opacity, has_gaps in reversed(opacities):
        weights.append(transparency * np.maximum(opacity, FALLBACK_WEIGHT))
        # The lower limit keeps a deep stack of partial layers from underflowing.
        transparency = np.maximum(
            transparency * (1 - opacity),
            has_gaps * (transparency * FALLBACK_WEIGHT).clip(1e-20 * (transparency > 0)),
        )
    return weights[::-1]
