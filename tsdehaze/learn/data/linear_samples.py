"""Training windows of linear reflectance. Before the exposure, 1 is a reflectance of about 0.4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tsdehaze.learn.data.augmentation import add_synthetic_surfaces, jitter_colour
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.cell_dataset import CellDataset
from tsdehaze.learn.data.cell_samples import build_batch, mirror_edges, observe_haze, sample_scales
from tsdehaze.learn.data.cells import scale_cell_contrast
from tsdehaze.learn.data.exposure import GainSampler
from tsdehaze.learn.data.haze import (
    HazeMixture,
    generate_aerosol,
    generate_coloured_smoke,
    generate_identity,
    generate_rayleigh,
    generate_thin_cloud,
    get_wavelengths,
)
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE

LINEAR_HAZE = HazeMixture(
    {
        generate_coloured_smoke: 0.48,
        generate_aerosol: 0.1,
        generate_rayleigh: 0.1,
        generate_thin_cloud: 0.07,
        generate_identity: 0.25,
    }
)
# By manifest label; otherwise 1. Satellite scenes show far less city than collections of aerial tiles do.
LINEAR_TERRAIN_WEIGHTS = {"forest": 4.0, "farmland": 4.0, "mountain": 2.0, "desert": 1.5}
_CANOPY_COLOUR = (0.045, 0.08, 0.05)  # the darkest land in a surface reflectance product


def sample_linear_ground(rng: BatchRng, dataset: CellDataset, size: int, scale: Tensor) -> Tensor:
    """Sample clear windows and render them as reflectance: dark, without deep shadows, and with little blue."""
    display = jitter_colour(rng, dataset.sample_windows(rng, size, scale))
    display = add_synthetic_surfaces(rng, display, 512 / CELL_SIZE)
    # Pixels of 10 m or more mix sunlit and shaded surfaces, which narrows the range within a cell.
    display = scale_cell_contrast(display, 2 ** rng.uniform(-1.2, 0.4).clamp_max(0))
    red, _, blue = display[0].mean((2, 3), keepdim=True).split(1, 1)
    warmth = ((blue / (red + 1e-3) - 0.55) / 0.3).clamp(0, 1) * rng.uniform(0, 1.1)
    linear = (display + 1e-4) ** (rng.uniform(1.2, 2.2) * get_wavelengths(rng) ** (-0.7 * warmth))
    canopy = torch.tensor(_CANOPY_COLOUR, device=rng.device).view(1, 3, 1, 1)
    floor = canopy * rng.uniform(0.1, 1.1) * rng.uniform(0.85, 1.15, 3)
    return (floor + linear * 2 ** rng.uniform(-1.3, 0)).clamp_max(1)


def build_linear_batch(
    rng: BatchRng,
    sample_gain: GainSampler,
    scale: Tensor,
    observed: Tensor,
    hazy: Tensor,
    clear: Tensor,
    weights: Tensor | None = None,
) -> Batch:
    """Apply one exposure to the hazy and clear windows alike."""
    gain = sample_gain(rng, observed)
    batch = build_batch(rng, scale, (observed * gain).clamp_max(1), hazy * gain, clear * gain)
    # A cell that is clipped in the input gives no evidence of its correction.
    is_unclipped = batch.hazy[0].amax(1, keepdim=True) <= 1
    return batch._replace(weights=(0.05 + 0.95 * is_unclipped) * (1 if weights is None else weights))


@dataclass(frozen=True)
class ReflectanceSampler:
    dataset: CellDataset
    max_scale: int
    sample_gain: GainSampler

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        size, scale = window // CELL_SIZE, sample_scales(rng, self.max_scale)
        clear = sample_linear_ground(rng, self.dataset, size, scale)
        observed, hazy = observe_haze(rng, LINEAR_HAZE(rng, (size, size), CELL_SIZE * scale), clear)
        mirror_edges(rng, observed, hazy, clear)
        return build_linear_batch(rng, self.sample_gain, scale, observed, hazy, clear)
