"""Seeded random values, one per sample of a batch."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


def derive_seed(*seeds: int) -> int:
    return int(np.random.SeedSequence(seeds).generate_state(1)[0])


@dataclass(frozen=True)
class BatchRng:
    """Uniform values have shape (count, bands, 1, 1), so that they broadcast over a batch of images."""

    generator: torch.Generator
    count: int

    @classmethod
    def from_seeds(cls, count: int, *seeds: int, device: str = "cpu") -> "BatchRng":
        return cls(torch.Generator(device).manual_seed(derive_seed(*seeds)), count)

    @property
    def device(self) -> torch.device:
        return self.generator.device

    def uniform(self, low: float | Tensor = 0.0, high: float | Tensor = 1.0, bands: int = 1) -> Tensor:
        values = torch.rand(self.count, bands, 1, 1, generator=self.generator, device=self.device)
        return low + (high - low) * values

    def sample_bernoulli(self, probability: float | Tensor) -> Tensor:
        return self.uniform() < probability

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(self.count, *shape, generator=self.generator, device=self.device)

    def sample_index(self, weights: Tensor) -> Tensor:
        """An index into `weights` for each sample, shape (count,)."""
        return torch.multinomial(weights.to(self.device), self.count, True, generator=self.generator)

    def select_subset(self, mask: Tensor) -> tuple[Tensor, "BatchRng"]:
        """Return the indices where `mask` is true, and a `BatchRng` of that size on the same generator."""
        indices = mask.flatten().nonzero()[:, 0]
        return indices, replace(self, count=len(indices))

    def sample_rotated_axes(
        self, shape: tuple[int, int], angle: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Coordinates about the centre of a grid, along a random direction and across it."""
        angle = self.uniform(0, 2 * torch.pi) if angle is None else angle
        rows, cols = (torch.arange(size, device=self.device) - (size - 1) / 2 for size in shape)
        return cols * angle.cos() + rows[:, None] * angle.sin(), rows[
            :, None
        ] * angle.cos() - cols * angle.sin()
