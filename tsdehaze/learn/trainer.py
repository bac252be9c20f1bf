"""The optimisation step and its resumable state."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from tsdehaze.core.errors import ModelError, OptionError
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.losses import LOSSES
from tsdehaze.learn.optimisers import OPTIMISERS
from tsdehaze.learn.recipe import Recipe
from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.checkpoint import ModelConfig
from tsdehaze.nets.networks import build_network, load_network
from tsdehaze.nets.registry import find_checkpoint

_WARMUP_FRACTION = 0.03
_MAX_GRADIENT_NORM = 0.5


def _has_cpu_bfloat16() -> bool:
    """Without these instructions torch emulates it, at a tenth of the speed of float32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def _initialise_network(recipe: Recipe) -> Network:
    torch.manual_seed(recipe.seed)
    try:
        network = build_network(ModelConfig(recipe.architecture, recipe.options))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise OptionError(
            f"The options {recipe.options} are invalid for the {recipe.architecture} architecture ({error})."
        ) from error
    if recipe.start:
        try:
            network.load_state_dict(load_network(find_checkpoint(recipe.start)).state_dict())
        except RuntimeError as error:
            raise ModelError(
                f"The start checkpoint {recipe.start} does not match architecture={recipe.architecture!r} "
                f"and options={recipe.options}; correct them, or pass --set start= to train from scratch."
            ) from error
    return network


class Trainer:
    """`ema_network` holds the exponential moving average of the weights; it is validated and saved."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        self._recipe = recipe
        self._device = device
        self._use_bfloat16 = device == "cuda" or (recipe.half_on_cpu and _has_cpu_bfloat16())
        self._network = _initialise_network(recipe).to(device).train()
        self.ema_network = deepcopy(self._network).eval().requires_grad_(False)
        for module in self._network.modules():
            if recipe.freeze_norm and isinstance(module, nn.BatchNorm2d):
                module.eval()
        self._start_network = None
        if recipe.anchor and recipe.start:
            self._start_network = deepcopy(self.ema_network)
            self._start_network.training = True  # not its layers: this only turns off the `cautious` gates
        self._optimisers = OPTIMISERS[recipe.optimiser](self._network, recipe.rate, recipe.weight_decay)

    def train_step(self, batch: Batch, step: int, progress: float) -> Tensor:
        """Run one step and return its loss. `progress` is the fraction of the budget used."""
        recipe = self._recipe
        rate_factor = (
            min(progress / _WARMUP_FRACTION + 0.01, 1 - progress) if recipe.schedule == "linear" else 1
        )
        inputs = batch.inputs.contiguous(memory_format=torch.channels_last)
        with torch.autocast(self._device, torch.bfloat16, self._use_bfloat16):
            batch = self._add_anchor_field(batch._replace(inputs=inputs))
            loss = LOSSES[recipe.loss](self._network, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = recipe.rate * rate_factor
            optimiser.step()
            optimiser.zero_grad()
        self._update_ema(1 / min(recipe.average_steps, 1 + step / 4))
        return loss.detach()

    def _add_anchor_field(self, batch: Batch) -> Batch:
        """Run the `start` network on the windows that have an anchor weight."""
        if self._start_network is None or batch.anchor_weights is None or not batch.anchor_weights.any():
            return batch
        is_anchored = batch.anchor_weights > 0
        output = self._start_network(batch.inputs[is_anchored].contiguous(memory_format=torch.channels_last))
        field = output.new_zeros(len(is_anchored), *output.shape[1:])
        field[is_anchored] = output
        return batch._replace(anchor_field=field)

    @torch.no_grad()
    def _update_ema(self, weight: float) -> None:
        torch._foreach_lerp_(list(self.ema_network.parameters()), list(self._network.parameters()), weight)
        for average, latest in zip(self.ema_network.buffers(), self._network.buffers(), strict=True):
            average.copy_(latest)

    def state_dict(self) -> dict[str, np.ndarray]:
        tensors = self._network.state_dict(prefix="network/") | self.ema_network.state_dict(
            prefix="averaged/"
        )
        for optimiser_index, optimiser in enumerate(self._optimisers):
            for weight, slots in optimiser.state_dict()["state"].items():
                tensors |= {
                    f"optimiser{optimiser_index}/{weight}/{name}": value for name, value in slots.items()
                }
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): torch.tensor(value)
                for name, value in state.items()
                if name.startswith(prefix)
            }

        self._network.load_state_dict(select_tensors("network/"))
        self.ema_network.load_state_dict(select_tensors("averaged/"))
        for optimiser_index, optimiser in enumerate(self._optimisers):
            for index, weight in enumerate(optimiser.param_groups[0]["params"]):
                for name, value in select_tensors(f"optimiser{optimiser_index}/{index}/").items():
                    # A fused optimiser needs its state laid out in memory as the weight is.
                    buffer = torch.empty_like(weight) if value.ndim else value.to(self._device)
                    optimiser.state[weight][name] = buffer.copy_(value)
