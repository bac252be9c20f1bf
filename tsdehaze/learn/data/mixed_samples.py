"""Batches that mix several sources of windows for a field network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tsdehaze.learn.data.batch import Batch, Sampler
from tsdehaze.learn.data.rng import BatchRng


class WeightedSource(NamedTuple):
    """`anchor_weight` applies to the source's hazy windows."""

    sampler: Sampler
    share: float
    anchor_weight: float = 0.0


@dataclass(frozen=True)
class MixedSampler:
    sources: Sequence[WeightedSource]

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        source_indices = rng.sample_index(torch.tensor([float(source.share) for source in self.sources]))
        parts = []
        for source_index, source in enumerate(self.sources):
            indices, subset_rng = rng.select_subset(source_indices == source_index)
            if subset_rng.count:
                batch = source.sampler(subset_rng, window)
                weights = torch.ones_like(batch.inputs[:, :1]) if batch.weights is None else batch.weights
                is_hazy = (batch.hazy[0] != batch.clear[0]).flatten(1).any(1)
                parts.append((indices, *batch[:3], weights, is_hazy * source.anchor_weight))
        all_indices, inputs, hazy, clear, all_weights, anchor_weights = zip(*parts, strict=True)
        # Restore the random order, so that every slice of the batch is a mixture too.
        order = torch.cat(all_indices).argsort()
        return Batch(
            torch.cat(inputs)[order],
            torch.cat(hazy, 1)[:, order],
            torch.cat(clear, 1)[:, order],
            torch.cat(all_weights)[order],
            torch.cat(anchor_weights)[order],
        )
