"""Cell statistics in training: `stats` has shape (3, N, 3, H, W), for mean, minimum and maximum.

Pixels use the same layout with shape (1, N, 3, H, W).
"""

import torch
from torch import Tensor
from torch.nn import functional


def downsample_cells(stats: Tensor, factor: int) -> Tensor:
    """Aggregate blocks of `factor` x `factor` pixels or cells."""
    mean, low, high = stats.expand(3, -1, -1, -1, -1)
    return torch.stack(
        [
            functional.avg_pool2d(mean, factor, ceil_mode=True),
            -functional.max_pool2d(-low, factor, ceil_mode=True),
            functional.max_pool2d(high, factor, ceil_mode=True),
        ]
    )


def composite_cells(lower: Tensor, upper: Tensor, coverage: Tensor) -> Tensor:
    """Composite `upper` over the fraction `coverage` of each cell. Mixed cells get the extremes of both."""
    mixed = lower.lerp(upper, coverage)
    if len(mixed) == 3:
        # A small fraction of a cell rarely contains the extreme pixel, so its weight ramps up to 1/8
        # coverage.
        mostly_upper, mostly_lower = (8 * coverage).clamp_max(1), (8 * coverage - 7).clamp_min(0)
        for statistic, extreme in ((1, torch.minimum), (2, torch.maximum)):
            extremes = lower[statistic], upper[statistic]
            mixed[statistic] = extreme(
                torch.lerp(*extremes, mostly_upper), torch.lerp(*extremes, mostly_lower)
            )
    return mixed


def scale_cell_contrast(stats: Tensor, exponent: Tensor) -> Tensor:
    """Move the extremes away from the mean (`exponent` > 1) or towards it, within [0, 1]."""
    mean, low, high = stats
    dark, light = mean + 1e-3, 1.001 - mean
    stats[1] = dark * (((low + 1e-3) / dark).log() * exponent).exp() - 1e-3
    stats[2] = 1.001 - light * (((1.001 - high) / light).log() * exponent).exp()
    return stats.clamp(0, 1)


def build_network_input(stats: Tensor, scale: Tensor) -> Tensor:
    """The ten channels that a field network reads."""
    return torch.cat([*stats, scale.log2().expand_as(stats[0, :, :1])], 1)


def reflect_indices(index: Tensor, length: Tensor) -> Tensor:
    """Map integer positions into [0, length) by symmetric reflection."""
    folded = index - 2 * length * (index / (2 * length)).floor()
    return torch.minimum(folded, 2 * length - 1 - folded)
