"""The encoder and decoder of Liu et al. 2024, eq. 1-2."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.architectures.blocks import create_same_conv


class UNet(nn.Module):
    """`create_blocks(level)` builds one stage; level 0 is the finest. The untrained output is zero."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int],
        create_blocks: Callable[[int], list[nn.Module]],
        bottleneck: nn.Module,
    ) -> None:
        super().__init__()
        self.encoders = nn.ModuleList()
        for level, width in enumerate(widths):
            input_conv = nn.Conv2d(
                widths[level - 1] if level else in_channels, width, 3, 2 if level else 1, 1
            )
            self.encoders.append(nn.Sequential(input_conv, *create_blocks(level)))
        self.bottleneck = bottleneck
        self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList()
        for level in reversed(range(len(widths) - 1)):
            expansion_conv = create_same_conv(widths[level + 1], 4 * widths[level], 1)
            self.upsamplers.append(nn.Sequential(expansion_conv, nn.PixelShuffle(2)))
            self.decoders.append(nn.Sequential(*create_blocks(level)))
        self.head = create_same_conv(widths[0], out_channels, 3)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        size_multiple = 2 ** (len(self.encoders) - 1)
        if size_multiple <= Network.size_multiple:
            return self._run_layers(features)
        height, width = features.shape[-2:]
        return self._run_layers(_pad_symmetric(features, size_multiple))[..., :height, :width]

    def _run_layers(self, features: Tensor) -> Tensor:
        encoded = []
        for encoder in self.encoders:
            features = encoder(features)
            encoded.append(features)
        features = self.bottleneck(features)
        for upsampler, decoder, skip in zip(self.upsamplers, self.decoders, encoded[-2::-1], strict=True):
            features = decoder(upsampler(features) + skip)
        return self.head(features)


def _pad_symmetric(features: Tensor, size_multiple: int) -> Tensor:
    """Mirror at the bottom and right. Unlike torch's "reflect" mode, the padding may exceed the input."""
    for axis in (2, 3):
        length = features.shape[axis]
        if length % size_multiple:
            indices = torch.arange(length + -length % size_multiple, device=features.device) % (2 * length)
            features = features.index_select(axis, torch.minimum(indices, 2 * length - 1 - indices))
    return features.contiguous(memory_format=torch.channels_last)
