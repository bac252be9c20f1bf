"""Exposure applied after the haze, as a provider or the estimator applies it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tsdehaze.learn.data.batch import Batch, Sampler
from tsdehaze.learn.data.rng import BatchRng

# Maps (rng, observed statistics) to the (N, 1, 1, 1) gain of each window.
type GainSampler = Callable[[BatchRng, Tensor], Tensor]

# The level to which inference scales each window of linear data. It is low enough for the airlight of smoke
# to stay near white or below it, which a `physical` field network requires.
LINEAR_LEVEL = 0.25


def compute_level(stats: Tensor) -> Tensor:
    """Return the (N, 1, 1, 1) level of each window, as `dehaze.estimation.exposure` defines it.

    Only the bound by the upper quartile is left out, so that some windows with water train on clipped land.
    """
    brightness = stats[0].mean(1, keepdim=True).clamp_min(1e-6)
    level = brightness.sqrt().mean((2, 3), keepdim=True).square()
    return level.maximum(0.04 * brightness.amax((2, 3), keepdim=True))


def sample_normalising_gain(rng: BatchRng, observed: Tensor) -> Tensor:
    """Return a gain that normalises a window as inference does."""
    return LINEAR_LEVEL / compute_level(observed) * 2 ** rng.uniform(-0.2, 0.2)


def sample_rendering_gain(rng: BatchRng, observed: Tensor) -> Tensor:
    """Return the gain of an 8-bit rendering of linear data with a fixed white."""
    level = compute_level(observed)
    return (2 ** rng.uniform(-0.4, 1.0)).clamp(0.07 / level, 0.7 / level)


def sample_display_gain(rng: BatchRng, observed: Tensor) -> Tensor:
    """Return a gain towards mid-grey for three windows in ten, as automatic exposure gives, and otherwise 1."""
    gain = (0.48 / compute_level(observed)).clamp(0.6, 1.3) ** rng.uniform(0.3, 1)
    return torch.where(rng.sample_bernoulli(0.3), gain, 1.0)


@dataclass(frozen=True)
class NormalisedSampler:
    """Normalises the windows of a sampler of display imagery, which removes their white point."""

    sampler: Sampler

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        batch = self.sampler(rng, window)
        gain = sample_normalising_gain(rng, batch.hazy)
        inputs = torch.cat([(batch.inputs[:, :9] * gain).clamp_max(1), batch.inputs[:, 9:]], 1)
        return batch._replace(inputs=inputs, hazy=batch.hazy * gain, clear=batch.clear * gain)
