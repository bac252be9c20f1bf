"""The building blocks of Liu et al. 2024, and the lighter forms that the field network uses."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class DilatedConv(nn.Conv2d):
    """On a CPU, torch runs it as a plain convolution over interleaved grids.

    oneDNN's dilation is slow, and in bfloat16 its gradient is wrong for some widths.
    """

    def forward(self, input: Tensor) -> Tensor:
        batch_size, _, rows, cols = input.shape
        dilation = self.dilation[0]
        if torch.compiler.is_exporting() or not (input.is_cpu and cols > 2 * dilation):
            return super().forward(input)
        padded = functional.pad(input, (0, -cols % dilation, 0, -rows % dilation)).movedim(1, -1)
        grids = padded.unflatten(2, (-1, dilation)).unflatten(1, (-1, dilation)).permute(0, 2, 4, 1, 3, 5)
        stacked = grids.flatten(0, 2).movedim(-1, 1)
        result = functional.conv2d(
            stacked, self.weight, self.bias, 1, self.kernel_size[0] // 2, 1, self.groups
        )
        interleaved = (
            result.movedim(1, -1).unflatten(0, (batch_size, dilation, dilation)).permute(0, 3, 1, 4, 2, 5)
        )
        return interleaved.reshape(*padded.shape[:3], -1)[:, :rows, :cols].movedim(-1, 1)


def create_same_conv(
    in_channels: int, out_channels: int, kernel_size: int, dilation: int = 1, depthwise: bool = False
) -> nn.Conv2d:
    conv_class = DilatedConv if dilation > 1 else nn.Conv2d
    return conv_class(
        in_channels,
        out_channels,
        kernel_size,
        1,
        dilation * (kernel_size // 2),
        dilation,
        in_channels if depthwise else 1,
    )


class PixelLayerNorm(nn.LayerNorm):
    """Normalise each pixel over its channels, so that no statistic depends on the window's extent."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class MultiScaleFusion(nn.Module):
    """MSF, eq. 3-5. The light form has batch norm, depthwise branches and a skip."""

    def __init__(self, width: int, light: bool = False) -> None:
        super().__init__()
        self.light = light
        self.norm = nn.BatchNorm2d(width) if light else PixelLayerNorm(width)
        self.project_in = create_same_conv(width, width, 1)
        self.branches = nn.ModuleList(
            create_same_conv(width, width, 3, dilation, light) for dilation in (1, 3, 5)
        )
        self.project_out = create_same_conv(width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        projected = self.project_in(self.norm(features))
        near, middle, far = (branch(projected) for branch in self.branches)
        fused = self.project_out(near + middle + far).relu()
        return features + fused if self.light else fused


class GatedLargeKernelAttention(nn.Module):
    """GLKA, eq. 6-8, for k = 21 and d = 3. The light form has batch norm, small kernels and a sigmoid."""

    def __init__(self, width: int, light: bool = False) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width) if light else PixelLayerNorm(width)
        self.attention = nn.Sequential(
            create_same_conv(width, width, 1),
            create_same_conv(width, width, 3 if light else 5, depthwise=True),
            create_same_conv(width, width, 3 if light else 7, dilation=3, depthwise=True),
            create_same_conv(width, width, 1),
            nn.Sigmoid() if light else nn.Identity(),
        )
        self.value = nn.Sequential(
            create_same_conv(width, width, 1), create_same_conv(width, width, 3, depthwise=True)
        )
        self.project_out = create_same_conv(width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        normalised = self.norm(features)
        return features + self.project_out(self.attention(normalised) * self.value(normalised))


class ResidualBlock(nn.Module):
    """A residual pair of ordinary convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            create_same_conv(width, width, 3),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            create_same_conv(width, width, 3),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.residual(features)
