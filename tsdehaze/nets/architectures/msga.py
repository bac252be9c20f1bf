"""The full-resolution network of Liu et al. 2024."""

from collections.abc import Sequence

from torch import Tensor, nn

from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.architectures.blocks import GatedLargeKernelAttention, MultiScaleFusion, ResidualBlock
from tsdehaze.nets.architectures.unet import UNet


class MsgaNetwork(Network):
    """`msf=False` or `glka=False` substitutes a `ResidualBlock`, as in the paper's ablation."""

    def __init__(
        self, widths: Sequence[int] = (24, 48, 96, 192), msf: bool = True, glka: bool = True
    ) -> None:
        super().__init__()

        def create_blocks(level: int) -> list[nn.Module]:
            return [
                (MultiScaleFusion if msf else ResidualBlock)(widths[level]),
                (GatedLargeKernelAttention if glka else ResidualBlock)(widths[level]),
            ]

        self.unet = UNet(3, 3, widths, create_blocks, nn.Identity())

    def forward(self, hazy: Tensor) -> Tensor:
        return hazy + self.unet(2 * hazy - 1)
