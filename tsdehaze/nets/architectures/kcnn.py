"""The coarse and fine networks that estimate K(x) for UAV imagery."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tsdehaze.nets.architectures.aod import restore_with_k
from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.architectures.blocks import create_same_conv
from tsdehaze.nets.architectures.dcp import estimate_airlight


class _ExportableRReLU(nn.RReLU):
    """RReLU that evaluates as the equivalent leaky ReLU, which ONNX supports."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            return super().forward(input)
        return functional.leaky_relu(input, (self.lower + self.upper) / 2)


def _create_layer(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(
        create_same_conv(in_channels, out_channels, kernel_size),
        _ExportableRReLU(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
    )


class KNetwork(Network):
    """The paper's ablations are `fine=False`, and `transmission=True` with a dark-channel airlight."""

    loss_names = ("l1", "mse", "staged-mse")

    def __init__(self, fine: bool = True, transmission: bool = False) -> None:
        super().__init__()
        self.transmission = transmission
        self.coarse_in = nn.Sequential(_create_layer(3, 5, 11), _create_layer(5, 5, 9))
        self.shortcut = create_same_conv(3, 5, 1)
        self.coarse_out = nn.Sequential(_create_layer(5, 10, 7), create_same_conv(10, 1, 1))
        self.fine = nn.ModuleList()
        if fine:
            head = create_same_conv(10, 1 if transmission else 3, 1)
            self.fine += [
                _create_layer(3, 4, 7),
                nn.Sequential(_create_layer(5, 5, 5), _create_layer(5, 10, 3), head),
            ]
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
                nn.init.zeros_(module.bias)

    def estimate_maps(self, hazy: Tensor) -> list[Tensor]:
        """Return the K(x) or transmission map of each stage, coarse first."""
        centred = 2 * hazy - 1
        raw = [self.coarse_out(self.coarse_in(centred) + self.shortcut(centred))]
        if self.fine:
            raw.append(self.fine[1](torch.cat([self.fine[0](centred), raw[0]], 1)))
        return [
            0.1 + 0.9 * logits.float().sigmoid() if self.transmission else 1 + logits.float()
            for logits in raw
        ]

    def forward(self, hazy: Tensor, return_all_stages: bool = False) -> Tensor:
        """With `return_all_stages`, stack the results of the coarse and fine stages."""
        maps = self.estimate_maps(hazy)[0 if return_all_stages else -1 :]
        if self.transmission:
            airlight = estimate_airlight(hazy)
            results = [airlight + (hazy - airlight) / transmission for transmission in maps]
        else:
            results = [restore_with_k(hazy, k) for k in maps]
        return torch.stack(results) if return_all_stages else results[0]
