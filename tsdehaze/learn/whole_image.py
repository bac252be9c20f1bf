"""Single-pass inference on one image, using only torch."""

import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.learn.data.cells import build_network_input, downsample_cells
from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.model import CELL_SIZE


def create_padded_batch(image: Tensor, multiple: int) -> Tensor:
    """Convert a (3, H, W) uint8 image to a batch of one in [0, 1], padded to a multiple of `multiple`."""
    rows, cols = image.shape[1:]
    return functional.pad(image[None] / 255, (0, -cols % multiple, 0, -rows % multiple), "replicate")


@torch.no_grad()
def dehaze_image(network: Network, image: Tensor) -> Tensor:
    """(3, H, W) uint8 in and out."""
    hazy = create_padded_batch(image, 8 * CELL_SIZE)
    if network.model_type == "field":
        field = network(
            build_network_input(downsample_cells(hazy[None], CELL_SIZE), torch.ones(1, device=image.device))
        )
        field = functional.interpolate(field, hazy.shape[-2:], mode="bilinear")
        clear = field[:, :3] + field[:, 3:6] * hazy
    else:
        clear = network(hazy)
    return (clear[0, :, : image.shape[1], : image.shape[2]].clamp(0, 1) * 255).round().byte()
