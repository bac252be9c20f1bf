"""The properties that every architecture declares."""

from typing import ClassVar

from torch import nn

from tsdehaze.nets.checkpoint import ModelType


class Network(nn.Module):
    """Base class of the architectures. The defaults describe an RGB-to-RGB network.

    `save_network` stores `model_type`, `input_channels` and `size_multiple` in the checkpoint.
    """

    model_type: ClassVar[ModelType] = "pixels"
    input_channels: ClassVar[int] = 3
    size_multiple: ClassVar[int] = 8  # the input's height and width must be multiples of this
    cell_size: ClassVar[int] = 1  # image pixels per input sample along one axis, at scale 1
    loss_names: ClassVar[tuple[str, ...]] = ("l1", "mse", "psnr")  # empty if the network is not trainable
