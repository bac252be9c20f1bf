"""AOD-Net (Li et al. 2017), a baseline of both papers."""

import torch
from torch import Tensor, nn

from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.architectures.blocks import create_same_conv


def restore_with_k(hazy: Tensor, k: Tensor) -> Tensor:
    """J = K I - K + b, with b = 1."""
    return k * (hazy - 1) + 1


class AodNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            create_same_conv(in_channels, 3, size)
            for in_channels, size in ((3, 1), (3, 3), (6, 5), (6, 7), (12, 3))
        )
        # Positive biases avoid dead ReLUs, each of which would cost a third of a layer. K starts near 1.
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.constant_(parameter, 1.0 if name.startswith("convs.4") else 0.5)

    def forward(self, hazy: Tensor) -> Tensor:
        maps: list[Tensor] = []
        for conv, sources in zip(self.convs, ((), (0,), (0, 1), (1, 2), (0, 1, 2, 3)), strict=True):
            maps.append(conv(torch.cat([maps[source] for source in sources] or [hazy], 1)).relu())
        return restore_with_k(hazy, maps[-1])
