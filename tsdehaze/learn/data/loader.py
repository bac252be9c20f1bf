"""Deterministic training and validation batches."""

import random

import torch

from tsdehaze.learn.data.batch import Batch, Sampler
from tsdehaze.learn.data.rng import BatchRng, derive_seed
from tsdehaze.learn.recipe import Recipe

_TRAINING, _VALIDATION, _NETWORK = range(3)  # streams of random numbers
_CYCLE_LENGTH = 5  # steps
# A sampler launches thousands of small kernels, so on a GPU its time barely depends on the batch size.
_PREFETCH_STEPS = {"cpu": 1, "cuda": 8}


class BatchLoader:
    """A batch depends only on the seed and the step index, so a resumed run matches an uninterrupted one."""

    def __init__(self, recipe: Recipe, sampler: Sampler, device: str) -> None:
        self._recipe, self._sampler, self._device = recipe, sampler, device
        self._prefetched: dict[int, Batch] = {}

    def get_batch(self, step: int) -> Batch:
        """Also seed torch's global generator, which networks and losses use."""
        if step not in self._prefetched:
            self._prefetch_batches(step)
        torch.manual_seed(derive_seed(_NETWORK, self._recipe.seed, step))
        return self._prefetched.pop(step)

    def _prefetch_batches(self, step: int) -> None:
        """Prefetched batches have one window size, so they are assigned to steps `_CYCLE_LENGTH` apart."""
        step_count = _PREFETCH_STEPS[self._device]
        first_step = step - step // _CYCLE_LENGTH % step_count * _CYCLE_LENGTH
        window, batch_size = _choose_batch_shape(self._recipe, first_step)
        rng = BatchRng.from_seeds(
            step_count * batch_size, _TRAINING, self._recipe.seed, first_step, device=self._device
        )
        batch = self._sampler(rng, window)
        for index in range(step_count):
            if (batch_step := first_step + index * _CYCLE_LENGTH) >= step:
                self._prefetched[batch_step] = batch.slice_windows(
                    index * batch_size, (index + 1) * batch_size
                )


def _choose_batch_shape(recipe: Recipe, step: int) -> tuple[int, int]:
    """Return (window size, batch size). With `least_window`, 3 steps per cycle use more, smaller windows."""
    if not 0 < recipe.least_window < recipe.window or step % _CYCLE_LENGTH in (0, 3):
        return recipe.window, recipe.batch
    size = recipe.least_window * (recipe.window / recipe.least_window) ** random.Random(step).random()
    window = int(size) // recipe.window_multiple * recipe.window_multiple
    return window, round(recipe.batch * (recipe.window / window) ** 1.7)


def sample_validation_batches(recipe: Recipe, sampler: Sampler, device: str) -> list[Batch]:
    total = recipe.validation_windows
    return [
        sampler(
            BatchRng.from_seeds(
                min(recipe.batch, total - first_index), _VALIDATION, first_index, device=device
            ),
            recipe.window,
        )
        for first_index in range(0, total, recipe.batch)
    ]
