"""The distance of each pixel from the outer edge of a raster's valid area, computed on a reduced mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import cv2
import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.field import get_source_rect, upsample_array
from tsdehaze.raster.profile import Raster

_MIN_RAMP_CELLS = 32  # a ramp spans up to twice as many cells of the mask
_MAX_UPSAMPLING = 256
_ALL_VALID = np.ones((1, 1), bool)  # stored for a chunk without invalid pixels


@dataclass(frozen=True)
class EdgeRamp:
    """A cell of `cell_size` pixels is inside if it has a valid pixel. Without `array_store`, all `chunks` are valid."""

    width: float  # pixels
    cell_size: int
    chunks: RectIndex  # in pixels
    array_store: ArrayStore | None

    def compute_weights(self, rect: Rect) -> np.ndarray | None:
        """Return weights that rise from 0 at the edge to 1 at `width`, or None if they are 1 throughout `rect`."""
        radius, cell_rect = math.ceil(self.width / self.cell_size) + 1, get_source_rect(rect, self.cell_size)
        window = cell_rect.pad(2 * radius + 1)
        if (is_inside := self._read_mask(window)).all():
            return None
        # A hole that is no larger than the ramp, such as a shadow with the nodata value, is not an edge.
        _, components, boxes, _ = cv2.connectedComponentsWithStats((~is_inside).view(np.uint8))
        is_small = boxes[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1) <= radius
        is_inside |= is_small[np.asarray(components, np.int32)]
        distances = cv2.distanceTransform(is_inside.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        # On average, the edge is one cell from the centre of the nearest outside cell.
        distances = distances[cell_rect.to_slices(window)].clip(max=radius + 1) * self.cell_size
        fractions = (distances - self.cell_size + 0.5) / np.float32(self.width)
        if fractions.min() >= 1:
            return None
        fractions = _upsample_linearly(fractions, rect, self.cell_size).clip(0, 1)
        return fractions * fractions * (3 - 2 * fractions)

    def _read_mask(self, cell_rect: Rect) -> np.ndarray:
        is_inside = np.zeros(cell_rect.shape, bool)
        for index in self.chunks.find_intersecting(cell_rect.scale_up(self.cell_size)):
            chunk = self.chunks.rects[index]
            cells = chunk.scale_down(self.cell_size)
            mask, common = (
                self.array_store.get(chunk.name) if self.array_store else _ALL_VALID,
                cells.intersect(cell_rect),
            )
            is_inside[common.to_slices(cell_rect)] |= np.broadcast_to(mask, cells.shape)[
                common.to_slices(cells)
            ]
        return is_inside


def _upsample_linearly(values: np.ndarray, rect: Rect, factor: int) -> np.ndarray:
    """`upsample_array`, in two stages if its intermediate array would be much larger than `rect`."""
    if factor <= _MAX_UPSAMPLING:
        return upsample_array(values, rect, factor)
    middle = get_source_rect(rect, _MAX_UPSAMPLING)
    return upsample_array(upsample_array(values, middle, factor // _MAX_UPSAMPLING), rect, _MAX_UPSAMPLING)


def create_edge_ramp(
    raster: Raster, chunks: Sequence[Rect], width: float, array_store: ArrayStore, runner: Runner
) -> EdgeRamp:
    """`chunks` cover the valid pixels. They are read once if the raster can have invalid ones."""
    cell_size = 2 ** max(math.floor(math.log2(width / _MIN_RAMP_CELLS)), 0)
    if not raster.profile.supports_nodata and np.dtype(raster.profile.dtype).kind != "f":
        return EdgeRamp(width, cell_size, RectIndex(chunks), None)
    area = sum(chunk.area for chunk in chunks)
    has_pixels = runner.map("edges", partial(_store_mask, raster, cell_size, array_store), chunks, area)
    return EdgeRamp(width, cell_size, RectIndex(list(compress(chunks, has_pixels))), array_store)


def _store_mask(raster: Raster, cell_size: int, array_store: ArrayStore, chunk: Rect) -> bool:
    """Store which cells of `chunk` have a valid pixel, and return whether any has."""
    if not array_store.contains_key(chunk.name):
        mask = raster.read(chunk).valid
        if mask is not None:
            for axis, (start, end) in enumerate(((chunk.top, chunk.bottom), (chunk.left, chunk.right))):
                starts = np.arange(start // cell_size * cell_size, end, cell_size) - start
                mask = np.logical_or.reduceat(mask, starts.clip(0), axis)
        array_store.put(
            chunk.name, _ALL_VALID if mask is None or mask.all() else mask if mask.any() else ~_ALL_VALID
        )
    return bool(array_store.get(chunk.name).any())
