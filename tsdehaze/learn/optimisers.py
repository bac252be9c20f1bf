"""The optimisers that a recipe can name."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer


def _orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, with the coefficients of Jordan et al. 2024."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise_matrices(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-9)
    for _ in range(5):
        gram = matrices @ matrices.mT
        factor = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
        matrices = matrices.baddbmm(factor, matrices, beta=3.4445)
    return matrices


class Muon(Optimizer):
    """Muon for 4-D convolution weights, which `torch.optim.Muon` rejects. Step sizes match AdamW's."""

    def __init__(self, weights: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__([{"params": list(weights)}], {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        # Batch the weights by shape: on a GPU, kernel launch overhead exceeds the time per weight.
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            weights_by_shape[weight.shape].append(weight)
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        for shape, weights in weights_by_shape.items():
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 0.05)
            directions = torch.stack(torch._foreach_lerp(gradients, momenta, 0.95)).flatten(2)
            updates = _orthogonalise_matrices(directions).reshape(-1, *shape)
            updates = updates.movedim(2, -1).contiguous().movedim(-1, 2)  # channels-last, like the weights
            step_scale = 0.2 * max(directions.shape[1:]) ** 0.5
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, updates.unbind(), alpha=group["lr"] * step_scale)


def _create_muon_optimisers(network: nn.Module, learning_rate: float, weight_decay: float) -> list[Optimizer]:
    dense_weights: list[Tensor] = []
    other_weights: list[Tensor] = []
    for weight in network.parameters():
        (dense_weights if weight.ndim == 4 and min(weight.shape[:2]) >= 16 else other_weights).append(weight)
    return [
        Muon(dense_weights, learning_rate, weight_decay),
        AdamW(other_weights, learning_rate, (0.9, 0.98), weight_decay=0, fused=True),
    ]


OPTIMISERS: dict[str, Callable[[nn.Module, float, float], list[Optimizer]]] = {
    "muon": _create_muon_optimisers,
    "adamw": lambda network, learning_rate, weight_decay: [
        AdamW(network.parameters(), learning_rate, weight_decay=weight_decay)
    ],
    "sgd": lambda network, learning_rate, weight_decay: [
        SGD(network.parameters(), learning_rate, momentum=0.9, weight_decay=weight_decay)
    ],
}
