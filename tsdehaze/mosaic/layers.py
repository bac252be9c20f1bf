"""The inputs of a mosaic, on one pixel grid. Rectangles are in global pixel coordinates unless named local."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.correction.protection import Protection
from tsdehaze.raster.collar import COLLAR, IMAGERY, Collar
from tsdehaze.raster.profile import Block, Raster


class Labels(Protocol):
    """The acquisition of each pixel of an already joined mosaic. Picklable and thread-safe."""

    def read(self, rect: Rect) -> np.ndarray | int:
        """Return integer labels for a local `rect` of the raster, or one label if the rectangle is uniform."""
        ...


@dataclass(frozen=True)
class Layer:
    """One input. `local_chunks` cover its valid pixels once; `upsampling` is grid pixels per source pixel."""

    name: str
    raster: Raster
    rect: Rect
    local_chunks: Sequence[Rect]
    collar: Collar | None = None
    labels: Labels | None = None
    upsampling: float = 1.0
    cloud_mask: Protection | None = None  # on the layer's own pixel grid

    def read(self, rect: Rect) -> tuple[Block, np.ndarray | None]:
        """Return the block and its priorities (see `Collar.read_with_priority`). Masked cloud ranks as collar."""
        local_rect = rect.translate(-self.rect.top, -self.rect.left)
        if self.collar:
            block, priority = self.collar.read_with_priority(self.raster, local_rect)
        else:
            block, priority = self.raster.read(local_rect), None
        if self.cloud_mask and (is_cloud := self.read_cloud_mask(rect)).any():
            if priority is None:
                priority = np.uint8(IMAGERY) * (
                    np.ones(rect.shape, bool) if block.valid is None else block.valid
                )
            priority = np.where(is_cloud, np.minimum(priority, COLLAR), priority)
        return block, priority

    def read_cloud_mask(self, rect: Rect) -> np.ndarray:
        assert self.cloud_mask is not None
        return self.cloud_mask.area.compute_mask(rect.translate(-self.rect.top, -self.rect.left))

    def split_by_label(self, block: Block, rect: Rect) -> Iterator[tuple[int, Rect, Block]]:
        """Yield each label in `block`, its bounding rectangle, and a view in which only its pixels are valid."""
        labels = self.labels.read(rect.translate(-self.rect.top, -self.rect.left)) if self.labels else 0
        if isinstance(labels, int):
            yield labels, rect, block
            return
        # Every region starts at the first column or after a change of label, which is far cheaper than np.unique.
        rows, columns = np.divmod(np.flatnonzero(labels[:, 1:] != labels[:, :-1]), max(rect.width - 1, 1))
        for label in np.union1d(labels[:, 0], labels[rows, columns + 1]).tolist():
            mask = labels == label
            if block.valid is not None:
                mask &= block.valid
            if (bounds := find_mask_bounds(mask)).area:
                view = Block(block.pixels, mask).get_view(bounds.to_slices(Rect.from_size(*rect.shape)))
                yield label, bounds.translate(rect.top, rect.left), view


def find_mask_bounds(mask: np.ndarray) -> Rect:
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return Rect.from_size(height, width, top, left)
