"""Training windows for a field network, synthesised directly from cell statistics."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tsdehaze.learn.data.augmentation import (
    add_synthetic_surfaces,
    jitter_colour,
    simulate_pansharpening,
    simulate_reflectance,
)
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.cell_dataset import CellDataset
from tsdehaze.learn.data.cells import build_network_input, composite_cells, reflect_indices
from tsdehaze.learn.data.haze import (
    Haze,
    HazeGenerator,
    HazeMixture,
    generate_rayleigh,
    generate_thin_cloud,
    quantise_to_8bit,
)
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE

_SCALE_WEIGHTS = {1: 0.42, 2: 0.13, 4: 0.19, 8: 0.16, 16: 0.10}
_SEAMLINE_PROBABILITY = 0.1
_GREY_PROBABILITY = 0.03
_MIRROR_PROBABILITY = 0.2
# Weights of (reflectance, pan-sharpened, unchanged). Rayleigh veils and thin cloud occur only in satellite
# imagery, so those samples are mostly rendered as satellite products.
_DEFAULT_RENDERING_WEIGHTS = 0.06, 0.11, 0.83
_RENDERING_WEIGHTS: dict[HazeGenerator, tuple[float, float, float]] = {
    generate_rayleigh: (0.7, 0.04, 0.26),
    generate_thin_cloud: (0.06, 0.6, 0.34),
}


@dataclass(frozen=True)
class CellSampler:
    dataset: CellDataset
    haze: HazeMixture
    max_scale: int

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        size = window // CELL_SIZE
        scale = sample_scales(rng, self.max_scale)
        components = self.haze.sample_components(rng)
        clear = add_synthetic_surfaces(
            rng, self._sample_clear_cells(rng, size, scale, components), 512 / CELL_SIZE
        )
        observed, hazy = self._apply_haze(rng, clear, scale, components)
        self._add_seamlines(rng, scale, observed, hazy, clear)
        _add_sensor_effects(rng, observed, hazy, clear)
        mirror_edges(rng, observed, hazy, clear)
        return Batch(build_network_input(observed, scale), hazy, clear)

    def _sample_clear_cells(self, rng: BatchRng, size: int, scale: Tensor, components: Tensor) -> Tensor:
        clear = jitter_colour(rng, self.dataset.sample_windows(rng, size, scale))
        weights = [
            _RENDERING_WEIGHTS.get(generate_haze, _DEFAULT_RENDERING_WEIGHTS)
            for generate_haze in self.haze.weights
        ]
        renderings = torch.multinomial(
            torch.tensor(weights, device=rng.device)[components], 1, generator=rng.generator
        )
        for index, render in enumerate((simulate_reflectance, simulate_pansharpening)):
            indices, subset_rng = rng.select_subset(renderings == index)
            if subset_rng.count:
                clear[:, indices] = render(subset_rng, clear[:, indices])
        return clear

    def _apply_haze(
        self, rng: BatchRng, clear: Tensor, scale: Tensor, components: Tensor
    ) -> tuple[Tensor, Tensor]:
        shape = clear.shape[-2], clear.shape[-1]
        return observe_haze(
            rng, self.haze.generate_components(components, rng, shape, CELL_SIZE * scale), clear
        )

    def _add_seamlines(
        self, rng: BatchRng, scale: Tensor, observed: Tensor, hazy: Tensor, clear: Tensor
    ) -> None:
        """Simulate a second acquisition, clear or with different haze, beyond a straight edge or a corner."""
        indices, rng = rng.select_subset(rng.sample_bernoulli(_SEAMLINE_PROBABILITY))
        if not rng.count:
            return
        size = clear.shape[-1]
        along, across = (
            axis + size * rng.uniform(-0.4, 0.4) for axis in rng.sample_rotated_axes((size, size))
        )
        coverage = (torch.where(rng.sample_bernoulli(0.2), torch.minimum(along, across), along) + 0.5).clamp(
            0, 1
        )
        other = torch.where(
            rng.sample_bernoulli(0.3), jitter_colour(rng, clear[:, indices]), clear[:, indices]
        )
        is_other_clear = rng.sample_bernoulli(0.6)
        other_observed, other_hazy = (
            torch.where(is_other_clear, other, stats)
            for stats in self._apply_haze(rng, other, scale[indices], self.haze.sample_components(rng))
        )
        observed[:, indices] = composite_cells(observed[:, indices], other_observed, coverage)
        # A cell on the seamline takes its target from a random side, so the network predicts a large error
        # there.
        is_other_side = rng.uniform(bands=size * size).view_as(coverage) < coverage
        hazy[:, indices] = torch.where(is_other_side, other_hazy, hazy[:, indices])
        clear[:, indices] = torch.where(is_other_side, other, clear[:, indices])


def sample_scales(rng: BatchRng, max_scale: int) -> Tensor:
    weights = torch.tensor([weight for scale, weight in _SCALE_WEIGHTS.items() if scale <= max_scale])
    return 2.0 ** rng.sample_index(weights).view(-1, 1, 1, 1)


def observe_haze(rng: BatchRng, haze: Haze, clear: Tensor) -> tuple[Tensor, Tensor]:
    """Return the observed statistics, and the statistics under the haze at each cell's centre."""
    hazy = haze.apply_to_image(clear)
    # Haze that changes across a cell pushes its extremes apart.
    slopes = (torch.gradient(values[:, 1:2], dim=(2, 3)) for values in (haze.transmission, haze.veil))
    down, right = ((dimming * clear[1:, :, 1:2] + veil).abs() for dimming, veil in zip(*slopes, strict=True))
    spread = (down + right) * rng.uniform(0.1, 0.4)
    return torch.stack([hazy[0], hazy[1] - spread[0], hazy[2] + spread[1]]), hazy


def _add_sensor_effects(rng: BatchRng, observed: Tensor, hazy: Tensor, clear: Tensor) -> None:
    """Add noise to `observed`, quantise it, and make some windows grey, all in place."""
    # Sensor noise, sharpening and JPEG ringing are applied after the haze, so they can undershoot the veil.
    overshoot = (observed[2] - observed[1]) * rng.uniform(-0.45, 0.15).relu() + rng.uniform() ** 3 * 4 / 255
    observed[1], observed[2] = (
        quantise_to_8bit(observed[1] - overshoot),
        quantise_to_8bit(observed[2] + overshoot),
    )
    grey_indices, _ = rng.select_subset(rng.sample_bernoulli(_GREY_PROBABILITY))
    for stats in (observed, hazy, clear):
        stats[:, grey_indices] = stats[:, grey_indices].mean(2, keepdim=True)


def build_batch(rng: BatchRng, scale: Tensor, observed: Tensor, hazy: Tensor, clear: Tensor) -> Batch:
    """Add sensor effects to the statistics, in place, and return them as a batch."""
    _add_sensor_effects(rng, observed, hazy, clear)
    return Batch(build_network_input(observed, scale), hazy, clear)


def mirror_edges(rng: BatchRng, *batches: Tensor) -> None:
    """Mirror-pad some windows from a random crop, as inference does at image borders."""
    size = batches[0].shape[-1]
    indices, rng = rng.select_subset(rng.sample_bernoulli(_MIRROR_PROBABILITY))
    positions = torch.arange(size, device=rng.device)
    lengths = [(size * rng.uniform(0.3, 1.2)).floor().clamp_max(size) for _ in range(2)]
    rows, cols = (
        reflect_indices(axis - (rng.uniform() * (size - length)).floor(), length).long()
        for axis, length in zip((positions[:, None], positions), lengths, strict=True)
    )
    index = (rows * size + cols).flatten(2).expand(3, -1, 3, -1)
    for stats in batches:
        stats[:, indices] = stats[:, indices].flatten(3).gather(3, index).unflatten(3, (size, size))
