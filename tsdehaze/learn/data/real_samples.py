"""Training windows with real haze: pairs as they are, and their veils over other ground."""

from dataclasses import dataclass

import torch

from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.cell_dataset import CellDataset
from tsdehaze.learn.data.cell_samples import observe_haze, sample_scales
from tsdehaze.learn.data.exposure import GainSampler, compute_level
from tsdehaze.learn.data.haze import Haze
from tsdehaze.learn.data.linear_samples import LINEAR_HAZE, build_linear_batch, sample_linear_ground
from tsdehaze.learn.data.real_pairs import PairDataset
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE

_SYNTHETIC_HAZE_PROBABILITY = 0.4


@dataclass(frozen=True)
class RealPairSampler:
    """Some windows get synthetic haze or none instead, so that the ground does not predict the haze."""

    pairs: PairDataset
    max_scale: int
    sample_gain: GainSampler

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        size, scale = window // CELL_SIZE, sample_scales(rng, self.max_scale)
        hazy, clear, _, weights = self.pairs.sample_windows(rng, size, scale)
        gain = 2 ** (rng.uniform(-0.6, 0.2) + rng.uniform(-0.12, 0.12, 3))
        hazy, clear = clear.lerp(hazy, rng.uniform(0.3, 1.6).clamp_max(1)) * gain, clear * gain
        synthetic = observe_haze(rng, LINEAR_HAZE(rng, (size, size), CELL_SIZE * scale), clear)
        is_synthetic = rng.sample_bernoulli(_SYNTHETIC_HAZE_PROBABILITY)
        observed, hazy = (torch.where(is_synthetic, stats, hazy) for stats in synthetic)
        return build_linear_batch(
            rng, self.sample_gain, scale, observed, hazy, clear, torch.where(is_synthetic, 1.0, weights)
        )


@dataclass(frozen=True)
class RealVeilSampler:
    """The ground is scaled to about the level of the pair's own, since the pair's units are unknown."""

    pairs: PairDataset
    dataset: CellDataset
    max_scale: int
    sample_gain: GainSampler

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        size, scale = window // CELL_SIZE, sample_scales(rng, self.max_scale)
        windows = self.pairs.sample_windows(rng, size, scale)
        clear = sample_linear_ground(rng, self.dataset, size, scale)
        clear = clear * (compute_level(windows.clear) / compute_level(clear) * 2 ** rng.uniform(-0.5, 0.8))
        thickness, (transmission, veil, gamma) = rng.uniform(0.4, 1.15), windows.haze
        tint = 2 ** rng.uniform(-0.12, 0.12, 3)
        haze = Haze((1 + (transmission - 1) * thickness).clamp_min(0.1), veil * thickness * tint, gamma)
        return build_linear_batch(rng, self.sample_gain, scale, *observe_haze(rng, haze, clear), clear)
