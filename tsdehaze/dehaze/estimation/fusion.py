"""Blending the network's windows, and fusing the scales, by the inverse of the variance that it predicts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.field import LOG_SIGMA, create_identity_field, get_source_rect, upsample_planes

# Accumulator planes, summed over windows: 6 x (correction * inverse variance * weight), inverse variance * weight,
# and weight.
_INVERSE_VARIANCE, _WEIGHT, ACCUMULATOR_PLANE_COUNT = 6, 7, 8


def accumulate_window(sums: np.ndarray, field: np.ndarray, weights: np.ndarray) -> None:
    inverse_variance = np.exp(-2 * field[LOG_SIGMA]) * weights
    sums[:_INVERSE_VARIANCE] += field[:LOG_SIGMA] * inverse_variance
    sums[_INVERSE_VARIANCE] += inverse_variance
    sums[_WEIGHT] += weights


class ScaleAccumulator(NamedTuple):
    """The blended windows of one scale."""

    scale: int
    weight: float
    sums: ChunkedArray
    covered_rect: Rect

    def read(self, rect: Rect) -> np.ndarray:
        """Return corrections * inverse variance, and inverse variance. Both are zero where no window was run."""
        clipped_rect = rect.clamp_to(self.covered_rect)
        sums = self.sums.sum_chunks(clipped_rect, ACCUMULATOR_PLANE_COUNT)
        if clipped_rect != rect:  # interpolation needs cells beyond the last window
            sums = sums.take(np.arange(rect.top, rect.bottom) - clipped_rect.top, axis=1, mode="clip")
            sums = sums.take(np.arange(rect.left, rect.right) - clipped_rect.left, axis=2, mode="clip")
        return sums[:_WEIGHT] * (np.float32(self.weight) / np.maximum(sums[_WEIGHT], np.float32(1e-20)))


@dataclass(frozen=True)
class FusedField:
    """The inverse-variance weighted mean of several scales."""

    accumulators: tuple[ScaleAccumulator, ...]

    @property
    def scale(self) -> int:
        return self.accumulators[0].scale

    def read(self, rect: Rect) -> np.ndarray:
        return upsample_planes(self.fuse_scales(get_source_rect(rect, self.scale)), rect, self.scale)

    def fuse_scales(self, coarse: Rect) -> np.ndarray:
        """Return the field for the rectangle `coarse`, in cells of `self.scale`."""
        finest = self.scale
        total = sum(
            upsample_planes(
                accumulator.read(get_source_rect(coarse, accumulator.scale // finest)),
                coarse,
                accumulator.scale // finest,
            )
            for accumulator in self.accumulators
        )
        assert isinstance(total, np.ndarray)
        inverse_variance = total[_INVERSE_VARIANCE] / sum(
            accumulator.weight for accumulator in self.accumulators
        )
        has_estimate = inverse_variance > 0
        field = create_identity_field(coarse.shape)
        np.divide(
            total[:_INVERSE_VARIANCE], total[_INVERSE_VARIANCE], out=field[:LOG_SIGMA], where=has_estimate
        )
        np.log(inverse_variance, out=field[LOG_SIGMA], where=has_estimate)
        field[LOG_SIGMA] *= -0.5
        return field
