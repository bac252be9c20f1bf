"""An in-memory raster."""

from dataclasses import dataclass

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.pixel_ops import compute_valid_mask
from tsdehaze.raster.profile import Block, RasterProfile


@dataclass(frozen=True)
class ArrayRaster:
    """`pixels` is (row, column, band); `mask`, if any, is (row, column) and zero where invalid."""

    profile: RasterProfile
    pixels: np.ndarray
    mask: np.ndarray | None = None

    def read(self, rect: Rect) -> Block:
        index = rect.to_slices(self.profile.bounds)
        pixels = np.array(self.pixels[index], self.profile.dtype, order="C")
        return Block(
            pixels, compute_valid_mask(pixels, self.profile, None if self.mask is None else self.mask[index])
        )
