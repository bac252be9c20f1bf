"""The dark channel prior (He, Sun and Tang 2009), refined with their guided filter. It has no weights."""

import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.nets.architectures.base import Network


def compute_dark_channel(image: Tensor, patch: int) -> Tensor:
    dark = functional.pad(image.amin(1, keepdim=True), 4 * [patch // 2], "replicate")
    for _ in range(2):  # the filter is fastest along axis 2, so transpose between passes
        dark = dark.unfold(2, patch, 1).amin(4).mT.contiguous()
    return dark


def estimate_airlight(image: Tensor, patch: int = 15) -> Tensor:
    """Return the (N, 3, 1, 1) mean colour of the 0.1% of pixels with the brightest dark channel."""
    dark = compute_dark_channel(image, patch).flatten(2)
    # Include all ties: they are common, and each runtime's top-k would break them differently.
    haziest = (dark >= dark.topk(max(dark.shape[2] // 1000, 1)).values.amin(2, keepdim=True)).float()
    return ((image.flatten(2) * haziest).sum(2) / haziest.sum(2))[..., None, None]


def _apply_box_filter(values: Tensor, radius: int) -> Tensor:
    """Use cumulative sums, so that the cost is independent of `radius`."""
    for _ in range(2):
        length = values.shape[3]
        sums = functional.pad(values, (radius + 1, radius)).cumsum(3)
        indices = torch.arange(length, device=values.device)
        counts = indices.clamp_max(radius) + 1 + indices.flip(0).clamp_max(radius)
        values = ((sums[..., -length:] - sums[..., :length]) / counts).mT.contiguous()
    return values


def apply_guided_filter(guide: Tensor, source: Tensor, radius: int, epsilon: float) -> Tensor:
    moments = _apply_box_filter(torch.cat([guide, source, guide * guide, guide * source], 1), radius)
    guide_mean, source_mean, square, product = moments.chunk(4, 1)
    slope = (product - guide_mean * source_mean) / (square - guide_mean**2 + epsilon)
    slope, intercept = _apply_box_filter(
        torch.cat([slope, source_mean - slope * guide_mean], 1), radius
    ).chunk(2, 1)
    return slope * guide + intercept


class DarkChannelPrior(Network):
    loss_names = ()

    def __init__(
        self,
        patch: int = 15,
        omega: float = 0.95,
        floor: float = 0.1,
        radius: int = 30,
        epsilon: float = 1e-3,
    ) -> None:
        super().__init__()
        self.patch, self.omega, self.floor, self.radius, self.epsilon = patch, omega, floor, radius, epsilon

    def forward(self, hazy: Tensor) -> Tensor:
        airlight = estimate_airlight(hazy, self.patch).clamp_min(1 / 255)
        raw_transmission = 1 - self.omega * compute_dark_channel(hazy / airlight, self.patch)
        transmission = apply_guided_filter(
            hazy.mean(1, keepdim=True), raw_transmission, self.radius, self.epsilon
        )
        return airlight + (hazy - airlight) / transmission.clamp(self.floor, 1.0)
