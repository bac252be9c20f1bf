"""Training windows for the seamline network: clear imagery cut into acquisitions by synthetic cutlines.

Windows are composed from subcells of half the cell size, so that a cell on a cutline has realistic extremes.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.learn.data.augmentation import add_synthetic_surfaces, jitter_colour
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.cell_dataset import CellDataset
from tsdehaze.learn.data.cells import composite_cells, downsample_cells, scale_cell_contrast
from tsdehaze.learn.data.date_stacks import read_date_stack, sample_date_pairs
from tsdehaze.learn.data.haze import get_wavelengths
from tsdehaze.learn.data.noise import generate_fractal_noise
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE, MAX_FEATHER_WIDTH

_SUBCELL_SIZE = CELL_SIZE // 2
_SCALE_WEIGHTS = {0.5: 0.7, 1.0: 0.2, 2.0: 0.1}
_VARIANT_COUNT = 4  # windows per draw of clear imagery, which is the slowest step
_CUTLINE_PROBABILITIES = (0.65, 0.35)
_MAX_PARCEL_COUNT, _PARCEL_PROBABILITY = 3, 0.22
_REAL_FRACTION, _FEATHERED_FRACTION = 0.07, 0.3
_VISIBLE_STEP = 4 / 255  # a smaller step has a proportionally smaller target


class SeamlineSampler:
    """`Batch.clear` holds the target: (1, N, 2, H, W), the network's outputs as probabilities."""

    def __init__(
        self, dataset: CellDataset, stacks: Sequence[Sequence[Path]] = (), device: str = "cpu"
    ) -> None:
        self._dataset = dataset
        self._stacks = [read_date_stack(paths, _SUBCELL_SIZE, device) for paths in stacks]

    def __call__(self, rng: BatchRng, window_size: int) -> Batch:
        size = window_size // _SUBCELL_SIZE
        clear = self._sample_clear_stats(rng, size)
        stats = _sample_acquisition(rng, clear)
        is_real = self._insert_real_dates(rng, stats, clear)
        target = torch.zeros_like(stats[0, :, :2])
        for probability in _CUTLINE_PROBABILITIES:
            indices, subset_rng = rng.select_subset(rng.sample_bernoulli(probability))
            if subset_rng.count:
                other = _sample_other_date(subset_rng, clear[:, indices], stats[:, indices])
                other = torch.where(is_real[indices], clear[:, indices], other)
                stats[:, indices], target[indices] = _add_acquisition(
                    subset_rng, other, stats[:, indices], target[indices]
                )
                is_real[indices] = False  # a second cutline needs a third date
        cells = _add_sensor_effects(rng, downsample_cells(stats, 2))
        valid = _sample_validity(rng, size // 2)
        target = functional.avg_pool2d(target, 2) * valid
        return Batch(torch.cat([*(cells * valid), valid], 1), cells, target[None])

    def _insert_real_dates(self, rng: BatchRng, first: Tensor, second: Tensor) -> Tensor:
        """Replace some windows of `first` and `second` with two real dates, and return which."""
        is_real = rng.sample_bernoulli(0)
        for stack in self._stacks:
            indices, subset_rng = rng.select_subset(rng.sample_bernoulli(_REAL_FRACTION / len(self._stacks)))
            if subset_rng.count:
                first[:, indices], second[:, indices] = sample_date_pairs(subset_rng, stack, first.shape[-1])
                is_real[indices] = True
        return is_real

    def _sample_clear_stats(self, rng: BatchRng, size: int) -> Tensor:
        draw_rng = BatchRng(rng.generator, -(-rng.count // _VARIANT_COUNT))
        scales, weights = (torch.tensor(column) for column in zip(*_SCALE_WEIGHTS.items(), strict=True))
        scale = scales.to(rng.device)[draw_rng.sample_index(weights)].view(-1, 1, 1, 1)
        stats = jitter_colour(draw_rng, self._dataset.sample_windows(draw_rng, size, scale))
        stats = add_synthetic_surfaces(draw_rng, stats, 512 / _SUBCELL_SIZE)
        for _ in range(_MAX_PARCEL_COUNT):
            indices, subset_rng = draw_rng.select_subset(draw_rng.sample_bernoulli(_PARCEL_PROBABILITY))
            if subset_rng.count:
                stats[:, indices] = _add_parcel(subset_rng, stats[:, indices])
        variants = [stats, stats.flip(-1), stats.mT.flip(-1), stats.mT.flip(-2)]
        return torch.cat(variants, 1)[:, : rng.count]


def _sample_acquisition(rng: BatchRng, clear: Tensor) -> Tensor:
    """Return `clear` under the haze, cloud shadow, exposure and colour cast of one date."""
    size = clear.shape[-1]
    noise = generate_fractal_noise(rng, (size // 4, size // 4), size * 2 ** rng.uniform(-3.5, 1), (0, 0.6))
    depth = 0.85 * rng.uniform(-0.25, 1).relu() ** 1.3 * (noise * 0.6 * rng.uniform() ** 3).exp()
    transmission = (-depth * get_wavelengths(rng) ** -rng.uniform(0, 1.3)).exp()
    airlight = rng.uniform(0.6, 0.95) + (1 - get_wavelengths(rng)) * rng.uniform(-0.25, 0.55)
    exposure = 2 ** ((rng.uniform(-0.4, 0.2) + rng.uniform(-0.1, 0.1, 3)) * rng.sample_bernoulli(0.6))
    shadow = (
        (noise.flip(-1) * rng.uniform(1, 5) - 2).sigmoid()
        * rng.uniform(0.2, 0.6)
        * rng.sample_bernoulli(0.05)
    )
    veil, gain = (
        functional.interpolate(part * exposure, (size, size), mode="bilinear")
        for part in (airlight * (1 - transmission), transmission * (1 - shadow))
    )
    return torch.addcmul(veil, gain, clear)


def _change_season(rng: BatchRng, clear: Tensor) -> Tensor:
    """Return `clear` with other vegetation colours, tone curve and sharpness, misregistered by up to 4 px."""
    red, green, blue = clear[0].split(1, 1)
    greenness = ((2 * green - red - blue) / (green + 0.05)).clamp(0, 0.5)
    clear = clear * (1 + greenness * (rng.uniform(-0.5, 0.8) + rng.uniform(-0.3, 0.3, 3)))
    clear = clear.lerp(clear.roll(1, -1), rng.uniform(-0.5, 1).relu()).clamp(1e-4, 1)
    return scale_cell_contrast(clear**2 ** rng.uniform(-0.25, 0.25), 2 ** rng.uniform(-0.6, 0.3))


def _sample_cutline(rng: BatchRng, size: int) -> Tensor:
    """Return the signed distance, in subcells, from a line, a corner or an inset; straight or winding."""
    angle = torch.pi / 2 * (rng.uniform(0, 4).floor() + rng.uniform() * rng.sample_bernoulli(0.7))
    along, across = (
        axis + size * rng.uniform(-0.4, 0.4) for axis in rng.sample_rotated_axes((size, size), angle)
    )
    corner_angle = torch.pi / 2 + rng.uniform(-1, 0.7) * rng.sample_bernoulli(0.4)
    corner = torch.minimum(along, along * corner_angle.cos() + across * corner_angle.sin())
    inset = torch.minimum(rng.uniform(35, 70) - along.abs(), rng.uniform(35, 70) - across.abs())
    shape = rng.uniform()
    distance = torch.where(shape < 0.7, along, torch.where(shape < 0.93, corner, inset))
    wavelength = 2 ** rng.uniform(5, 8)
    amplitude = wavelength * rng.uniform(0.03, 0.25) * rng.sample_bernoulli(0.55)
    noise = generate_fractal_noise(rng, (size // 4, size // 4), wavelength / 4)
    distance = distance + amplitude * functional.interpolate(noise, (size, size), mode="bilinear")
    return distance / torch.hypot(*torch.gradient(distance, dim=(2, 3))).clamp_min(0.7)


def _add_parcel(rng: BatchRng, clear: Tensor) -> Tensor:
    """Add a real edge with the shape of a cutline: a field or an apron, in a colour that `clear` already has."""
    size = clear.shape[-1]
    colours = clear[0].flatten(2)
    colour = colours.gather(2, (rng.uniform() * (size**2 - 1)).long()[:, 0].expand(-1, 3, 1))[..., None]
    texture = (clear - clear[0].mean((2, 3), keepdim=True)).flip(-1, -2) * rng.uniform(0.2, 1) ** 2
    surface = colour * 2 ** (rng.uniform(-0.3, 0.5) + rng.uniform(-0.1, 0.1, 3)) + texture
    distance = _sample_cutline(rng, size)
    distance = torch.minimum(distance, 2 ** rng.uniform(3.5, 8.5) - distance)
    return composite_cells(clear, surface.clamp(0, 1), (distance + 0.5).clamp(0, 1))


def _sample_other_date(rng: BatchRng, clear: Tensor, stats: Tensor) -> Tensor:
    """Return another acquisition of `clear`, which is often close to `stats`, so that its seamline is faint."""
    indices, subset_rng = rng.select_subset(rng.sample_bernoulli(0.25))
    if subset_rng.count:
        clear[:, indices] = _change_season(subset_rng, clear[:, indices])
    return stats.lerp(_sample_acquisition(rng, clear), rng.uniform(0.25, 1.6).clamp_max(1))


def _add_acquisition(rng: BatchRng, other: Tensor, stats: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Composite `other` over `stats` beyond a cutline, and return the new stats and target."""
    distance = _sample_cutline(rng, stats.shape[-1])
    is_feathered = rng.sample_bernoulli(_FEATHERED_FRACTION)
    feather_width = rng.uniform(4, MAX_FEATHER_WIDTH) * is_feathered
    cover = (distance / (feather_width / _SUBCELL_SIZE).clamp_min(1) + 0.5).clamp(0, 1)
    composite = torch.where(is_feathered, stats.lerp(other, cover), composite_cells(stats, other, cover))
    ridge = (1.5 - distance.abs() / (2 + feather_width / MAX_FEATHER_WIDTH)).clamp(0, 1)
    squared_step = (other[0] - stats[0]).square().mean(1, keepdim=True)
    step = ((squared_step * ridge).sum((2, 3), keepdim=True) / (ridge.sum((2, 3), keepdim=True) + 1)).sqrt()
    probability = torch.maximum(target[:, :1] * (distance < 0), ridge * (step / _VISIBLE_STEP).clamp_max(1))
    width = torch.where(distance > -6, feather_width / MAX_FEATHER_WIDTH, target[:, 1:])
    return composite, torch.cat([probability, width], 1)


def _add_sensor_effects(rng: BatchRng, cells: Tensor) -> Tensor:
    """Add noise, the block offsets and ringing of JPEG, and quantisation. A few windows become grey."""
    noise = rng.sample_normal(3, *cells.shape[-2:]) * rng.uniform() ** 3 / 255
    overshoot = (cells[2] - cells[1]) * rng.uniform(-0.3, 0.1).relu() + rng.uniform() ** 3 * 4 / 255
    extremes = torch.stack([cells[1] - overshoot, cells[2] + overshoot]) + noise
    cells = torch.cat([cells[:1] + noise, (extremes * 255).round() / 255]).clamp(0, 1)
    return torch.where(rng.sample_bernoulli(0.04), cells.mean(2, keepdim=True), cells)


def _sample_validity(rng: BatchRng, size: int) -> Tensor:
    """Return 0 for the cells of a collar, which some windows have, and 1 for the others."""
    along, _ = rng.sample_rotated_axes((size, size), rng.uniform(0, 2 * torch.pi) * rng.sample_bernoulli(0.7))
    return ((along < size * rng.uniform(0, 0.5)) | rng.sample_bernoulli(0.8)).float()
