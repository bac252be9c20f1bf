"""A small U-Net that marks the cells that lie on a seamline."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.model import CELL_SIZE

_FEATURE_COUNT = 28  # nine statistics, their differences along both axes, and validity


def _build_layer(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _compute_features(cells: Tensor) -> Tensor:
    """Differences are compressed by a square root, so that a faint step on water has a usable magnitude."""
    statistics, valid = cells[:, :9], cells[:, 9:]
    padded = functional.pad(cells, (0, 1, 0, 1))
    features = [(4 * statistics - 2) * valid, valid]
    for neighbour in (padded[..., :-1, 1:], padded[..., 1:, :-1]):
        difference = neighbour[:, :9] - statistics
        features.append(difference * (difference.abs() + 0.01).rsqrt() * (5 * valid * neighbour[:, 9:]))
    return torch.cat(features, 1)


class SeamlineNetwork(Network):
    """Maps (N, 10, H, W) cells (mean, minimum and maximum RGB, then validity) to (N, 2, H, W) logits.

    The first is for a seamline in the cell, the second for its feather width as a fraction of `MAX_FEATHER_WIDTH`.
    The finest level has half the resolution of the cells, and each further entry of `widths` halves it again.
    """

    model_type = "seamline"
    input_channels = 10
    cell_size = CELL_SIZE
    loss_names = ("cross-entropy",)

    def __init__(self, widths: Sequence[int] = (24, 48, 64), bottleneck_depth: int = 2) -> None:
        super().__init__()
        entries = [_build_layer(_FEATURE_COUNT, widths[0], 2, 2)]
        entries += [_build_layer(finer, coarser, 3, 2) for finer, coarser in pairwise(widths)]
        self.encoders = nn.ModuleList(
            nn.Sequential(entry, _build_layer(width, width))
            for entry, width in zip(entries, widths, strict=True)
        )
        self.bottleneck = nn.ModuleList(_build_layer(widths[-1], widths[-1]) for _ in range(bottleneck_depth))
        self.reducers = nn.ModuleList(nn.Conv2d(coarser, finer, 1) for finer, coarser in pairwise(widths))
        self.decoders = nn.ModuleList(_build_layer(width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], 8, 3, padding=1)

    def forward(self, cells: Tensor) -> Tensor:
        features, skips = _compute_features(cells), []
        for encoder in self.encoders:
            features = encoder(features)
            skips.append(features)
        for layer in self.bottleneck:
            features = features + layer(features)
        for level in reversed(range(len(self.decoders))):
            upsampled = functional.interpolate(self.reducers[level](features), scale_factor=2.0)
            features = self.decoders[level](upsampled + skips[level])
        return functional.pixel_shuffle(self.head(features), 2).float() - 3  # few cells are on a seamline
