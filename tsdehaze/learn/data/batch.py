"""The batch type and the sampler interface."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tsdehaze.learn.data.rng import BatchRng


class Batch(NamedTuple):
    """The network's output for `inputs` should map `hazy` to `clear`, both in the layout of `cells.py`."""

    inputs: Tensor
    hazy: Tensor
    clear: Tensor
    weights: Tensor | None = None  # (N, 1, H, W), of each cell's error; low where the ground has changed
    anchor_weights: Tensor | None = None  # (N,), of each window's squared distance to `anchor_field`
    anchor_field: Tensor | None = None  # the output of the recipe's `start`; set by the trainer

    def slice_windows(self, start: int, end: int) -> "Batch":
        inputs, hazy, clear, *optional = self
        return Batch(
            inputs[start:end],
            hazy[:, start:end],
            clear[:, start:end],
            *(None if values is None else values[start:end] for values in optional),
        )


# Maps (rng, window size in pixels) to a batch.
type Sampler = Callable[[BatchRng, int], Batch]
