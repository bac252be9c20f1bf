"""Building, loading and saving torch networks."""

from dataclasses import replace
from pathlib import Path

import torch

from tsdehaze.core.errors import ModelError
from tsdehaze.nets.architectures.aod import AodNetwork
from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.architectures.dcp import DarkChannelPrior
from tsdehaze.nets.architectures.field import FieldNetwork
from tsdehaze.nets.architectures.kcnn import KNetwork
from tsdehaze.nets.architectures.msga import MsgaNetwork
from tsdehaze.nets.architectures.seamline import SeamlineNetwork
from tsdehaze.nets.checkpoint import ModelConfig, read_checkpoint, write_checkpoint

ARCHITECTURES: dict[str, type[Network]] = {
    "field": FieldNetwork,
    "msga": MsgaNetwork,
    "kcnn": KNetwork,
    "aod": AodNetwork,
    "dcp": DarkChannelPrior,
    "seamline": SeamlineNetwork,
}


def build_network(config: ModelConfig) -> Network:
    network = ARCHITECTURES[config.architecture](**config.options)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_network(path: Path) -> Network:
    config, tensors = read_checkpoint(path)
    try:
        with torch.random.fork_rng(devices=[]):  # initialisation draws from the global generator
            network = build_network(config)
        network.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in tensors.items()})
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} does not hold a {config.architecture!r} network that this tsdehaze can build; "
            "upgrade tsdehaze or train it again."
        ) from error
    return network.eval()


def save_network(path: Path, network: Network, config: ModelConfig) -> None:
    """Store parameters as float16. Batch-norm statistics, which can overflow it, keep their type."""
    weights = dict(network.named_parameters())
    tensors = {
        name: (tensor.half() if name in weights else tensor).contiguous().cpu().numpy()
        for name, tensor in network.state_dict().items()
    }
    config = replace(
        config,
        model_type=network.model_type,
        input_channels=network.input_channels,
        size_multiple=network.size_multiple,
    )
    write_checkpoint(path, config, tensors)
