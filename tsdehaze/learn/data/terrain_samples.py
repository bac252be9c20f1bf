"""Training windows of terrain that resembles haze: desert, snow and water."""

from dataclasses import dataclass

import torch

from tsdehaze.learn.data.augmentation import add_synthetic_surfaces, jitter_colour
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.cell_dataset import CellDataset
from tsdehaze.learn.data.cell_samples import build_batch, mirror_edges, observe_haze, sample_scales
from tsdehaze.learn.data.cells import scale_cell_contrast
from tsdehaze.learn.data.exposure import sample_display_gain
from tsdehaze.learn.data.haze import (
    HazeMixture,
    generate_aerosol,
    generate_edge_haze,
    generate_even_haze,
    generate_identity,
    generate_smooth_haze,
    generate_thin_cloud,
)
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE

TERRAIN_WEIGHTS = {"desert": 5.0, "snow": 10.0, "coast": 3.0, "water": 5.0}  # by manifest label; otherwise 1
_HAZE = HazeMixture(
    {
        generate_even_haze: 0.1,
        generate_smooth_haze: 0.1,
        generate_edge_haze: 0.1,
        generate_aerosol: 0.15,
        generate_thin_cloud: 0.15,
        generate_identity: 0.4,
    }
)


@dataclass(frozen=True)
class TerrainSampler:
    """`dataset` is weighted by `TERRAIN_WEIGHTS`."""

    dataset: CellDataset
    max_scale: int

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        size, scale = window // CELL_SIZE, sample_scales(rng, self.max_scale)
        clear = self.dataset.sample_windows(rng, size, scale)
        clear = torch.where(rng.sample_bernoulli(0.6), jitter_colour(rng, clear), clear)
        # An image that was enlarged, or taken with soft optics, has a narrow range within each cell.
        clear = scale_cell_contrast(clear, 2 ** rng.uniform(-0.8, 1.2).clamp_max(0))
        clear = add_synthetic_surfaces(rng, clear, 512 / CELL_SIZE)
        observed, hazy = observe_haze(rng, _HAZE(rng, (size, size), CELL_SIZE * scale), clear)
        mirror_edges(rng, observed, hazy, clear)
        gain = sample_display_gain(rng, observed)
        return build_batch(rng, scale, *((stats * gain).clamp_max(1) for stats in (observed, hazy, clear)))
