"""Restricting a mosaic to the footprints of the sheets that a run writes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.raster.profile import Block, Raster, RasterProfile


@dataclass(frozen=True)
class ClippedRaster:
    """A view of `source` that is invalid outside the rectangles of `index`."""

    profile: RasterProfile
    source: Raster
    index: RectIndex

    @classmethod
    def from_rects(cls, source: Raster, rects: Sequence[Rect]) -> "ClippedRaster":
        profile = (
            source.profile if source.profile.supports_nodata else replace(source.profile, has_mask_band=True)
        )
        return cls(profile, source, RectIndex(rects))

    def read(self, rect: Rect) -> Block:
        if not (indices := self.index.find_intersecting(rect)):
            return self.profile.create_empty_block(rect)
        block, is_inside = self.source.read(rect), np.zeros(rect.shape, bool)
        for index in indices:
            is_inside[self.index.rects[index].intersect(rect).to_slices(rect)] = True
        if is_inside.all():
            return block
        np.copyto(block.pixels, self.profile.create_empty_block(rect).pixels, where=~is_inside[..., None])
        return Block(block.pixels, is_inside if block.valid is None else is_inside & block.valid)
