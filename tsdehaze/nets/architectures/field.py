"""The default network, which maps cell statistics to a gain and an offset per cell."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.architectures.blocks import (
    GatedLargeKernelAttention,
    MultiScaleFusion,
    ResidualBlock,
    create_same_conv,
)
from tsdehaze.nets.architectures.unet import UNet
from tsdehaze.nets.model import CELL_SIZE

_MIN_CHANGE = 8  # grey levels; comparable to the differences between providers of clear imagery


class GlobalContextBlock(nn.Module):
    """Add a function of the window's global mean and maximum to every cell."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            create_same_conv(2 * width, width, 1), nn.ReLU(), create_same_conv(width, width, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        pooled = [features.mean((2, 3), keepdim=True), features.amax((2, 3), keepdim=True)]
        return features + self.mix(torch.cat(pooled, 1))


class FieldNetwork(Network):
    """`Model` documents the input and output channels.

    `physical` constrains the output to haze removal. `summaries` adds global context to the middle levels as
    well as the bottleneck. `cautious` suppresses, in evaluation mode, the correction of textureless and
    nearly clear windows. `min_texture` is the RMS range within cells, in grey levels, below which it takes
    haze and terrain to be indistinguishable.
    """

    model_type = "field"
    input_channels = 10
    cell_size = CELL_SIZE
    loss_names = ("field", "steady-field")

    def __init__(
        self,
        widths: Sequence[int] = (16, 32, 64, 96),
        depths: Sequence[int] = (1, 1, 2, 2),
        physical: bool = False,
        summaries: bool = False,
        cautious: bool = False,
        min_texture: float = 3.0,
    ) -> None:
        super().__init__()
        self.physical, self.cautious, self.min_texture = physical, cautious, min_texture

        def create_blocks(level: int) -> list[nn.Module]:
            width, stage = widths[level], list[nn.Module]()
            for _ in range(depths[level]):
                if level < 2:
                    stage.append(ResidualBlock(width))
                else:
                    stage += [
                        MultiScaleFusion(width, light=True),
                        GatedLargeKernelAttention(width, light=True),
                    ]
            return [*stage, GlobalContextBlock(width)] if summaries and level in (1, 2) else stage

        self.unet = UNet(16, 7, widths, create_blocks, GlobalContextBlock(widths[-1]))

    def forward(self, cells: Tensor) -> Tensor:
        colours, log_scale = cells[:, :9], cells[:, 9:]
        # Haze scales contrast; the logarithm keeps that measurable over water and snow.
        log_contrast = ((cells[:, 6:9] - cells[:, 3:6]).relu() + 0.01).log()
        # Under white haze, 1 - minimum is proportional to the transmission.
        log_headroom = ((1 - cells[:, 3:6]).relu() + 0.02).log()
        features = [4 * colours - 2, log_scale / 2, log_contrast / 2 + 1, log_headroom + 0.7]
        raw = self.unet(torch.cat(features, 1)).float()
        gain = raw[:, 3:6].clamp(-2.0, 2.5).exp()
        offset = 0.5 + gain * (raw[:, :3] - 0.5)
        if self.physical:
            # Clamp offset <= 0 and white point >= 1, which makes the identity exactly attainable.
            # Under thick cloud the white point may fall below 1; otherwise small errors become colour casts.
            white, offset = gain + offset, offset.clamp_max(0.0)
            white = torch.maximum(white, 1 + 0.4 * (offset + 0.7).clamp_max(0.0))
            gain = white - offset
        log_sigma = raw[:, 6:] - 3
        if self.cautious and not self.training:
            offset, gain, log_sigma = _gate_correction(colours, offset, gain, log_sigma, self.min_texture)
        return torch.cat([offset, gain, log_sigma], 1)


def _gate_correction(
    colours: Tensor, offset: Tensor, gain: Tensor, log_sigma: Tensor, min_texture: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean, low, high = colours.split(3, 1)
    texture = (high - low).square().mean((1, 2, 3), keepdim=True).sqrt()
    # The L4 norm keeps a small plume significant in an otherwise clear window.
    change = (offset + (gain - 1) * mean).square().mean(1, keepdim=True).square().mean((2, 3), keepdim=True)
    evidence = _apply_ramp(texture, min_texture)
    weight = evidence * _apply_ramp(change.sqrt().sqrt(), _MIN_CHANGE)
    # Raising log_sigma gives a textureless window a low weight when windows and scales are fused.
    return offset * weight, 1 + (gain - 1) * weight, log_sigma - (0.99 * evidence + 0.01).log() / 2


def _apply_ramp(values: Tensor, threshold: float) -> Tensor:
    """Return 0 up to `threshold` grey levels, and 1 from twice as many."""
    return (values * (255 / threshold) - 1).clamp(0, 1)
