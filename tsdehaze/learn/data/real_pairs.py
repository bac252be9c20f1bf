"""Real pairs of two dates: their cell statistics, and the haze that separates the dates."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.learn.data.cells import downsample_cells, reflect_indices
from tsdehaze.learn.data.haze import Haze
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE

_FIT_CELL_SIZE = 4  # pixels
_CELL_SIZES = (4, 8, 12, 16, 24, 32, 48, 64)
_PLANE_COUNTS = (9, 9, 3, 3, 1)  # hazy, clear, transmission, veil, weight
_MIN_TRANSMISSION = 0.15
_CHANGE_TOLERANCE = 0.25  # the residual, relative to the clear image's mean, at which a cell's weight is 1/2


class PairWindows(NamedTuple):
    """`hazy` and `clear` are cell statistics. `weights` is low where `haze` does not explain their difference."""

    hazy: Tensor
    clear: Tensor
    haze: Haze
    weights: Tensor


def _blur_maps(maps: Tensor, radius: int) -> Tensor:
    for _ in range(2):
        maps = functional.avg_pool2d(
            functional.pad(maps, (radius,) * 4, "replicate"), 2 * radius + 1, stride=1
        )
    return maps


def _apply_median_filter(maps: Tensor, radius: int) -> Tensor:
    """A separable approximation: the median along rows, then along columns."""
    maps = functional.pad(maps, (radius,) * 4, "replicate")
    for axis in (2, 3):
        maps = maps.unfold(axis, 2 * radius + 1, 1).median(-1).values
    return maps


def fit_haze(hazy: Tensor, clear: Tensor) -> tuple[Haze, Tensor]:
    """Return the smooth haze that maps the statistics `clear` to `hazy`, and each cell's weight.

    The transmission is the ratio of the ranges within cells, which misregistration does not bias, as it does
    a regression. A median filter keeps small changes of the ground out of the veil.
    """
    hazy_range, clear_range = (_blur_maps(stats[2] - stats[1], 4) + 1e-3 for stats in (hazy, clear))
    transmission = (hazy_range / clear_range).clamp(_MIN_TRANSMISSION, 1)
    residual = hazy[0] - transmission * clear[0]
    veil = _blur_maps(_apply_median_filter(residual, 4), 1).clamp_min(0)
    change = ((residual - veil) / transmission).square().mean(1, keepdim=True)
    tolerance = _CHANGE_TOLERANCE * clear[0].mean((1, 2, 3), keepdim=True) + 1e-3
    weights = 1 / (1 + _blur_maps(change, 1) / tolerance**2)
    return Haze(transmission, veil, torch.ones_like(tolerance)), weights


def _build_pyramid(pair: Tensor) -> list[Tensor]:
    """Return (rows, cols, plane) values for each of `_CELL_SIZES`."""
    hazy, clear = (downsample_cells(image[None, None] / 255, _FIT_CELL_SIZE) for image in pair.chunk(2))
    haze, weights = fit_haze(hazy, clear)
    maps = torch.cat([haze.transmission, haze.veil, weights], 1)
    levels = []
    for factor in (size // _FIT_CELL_SIZE for size in _CELL_SIZES):
        planes = [downsample_cells(stats, factor).flatten(0, 2) for stats in (hazy, clear)]
        planes.append(functional.avg_pool2d(maps, factor, ceil_mode=True)[0])
        levels.append(torch.cat(planes).permute(1, 2, 0).half())
    return levels


class PairDataset:
    """`pairs` are (6, H, W) uint8: hazy RGB, then clear RGB. Larger pairs are sampled more often."""

    def __init__(self, pairs: Iterable[Tensor]) -> None:
        levels = [level for pair in pairs for level in _build_pyramid(pair)]
        self._cells = torch.cat([level.flatten(0, 1) for level in levels])
        self._shapes = torch.tensor([level.shape[:2] for level in levels], device=self._cells.device)
        areas = self._shapes.prod(1)
        self._starts = areas.cumsum(0) - areas
        self._pair_weights = areas[:: len(_CELL_SIZES)].float()

    def sample_windows(self, rng: BatchRng, size: int, scale: Tensor) -> PairWindows:
        """Sample rotated windows of `size` x `size` cells. A small pair is enlarged and mirror-padded."""
        first_level = rng.sample_index(self._pair_weights) * len(_CELL_SIZES)
        extent = self._shapes[first_level].amin(1).view(-1, 1, 1, 1) * _FIT_CELL_SIZE
        cell_size = torch.minimum(CELL_SIZE * scale * 2 ** rng.uniform(-1, 1), 1.6 * extent / size)
        sizes = torch.tensor(_CELL_SIZES, device=rng.device)
        level = first_level + (cell_size.view(-1, 1) / sizes).log().abs().argmin(1)
        angle = torch.pi / 2 * (rng.uniform(0, 4).floor() + rng.uniform() * rng.sample_bernoulli(0.5))
        along, across = rng.sample_rotated_axes((size, size), angle)
        along = torch.where(rng.sample_bernoulli(0.5), along, -along)
        lengths = self._shapes[level].T[..., None, None, None]
        rows, cols = (
            reflect_indices((axis + 0.25 + (length * rng.uniform(0.1, 0.9)).floor()).floor(), length).long()
            for axis, length in zip((across, along), lengths, strict=True)
        )
        index = self._starts[level].view(-1, 1, 1, 1) + rows * lengths[1] + cols
        planes = self._cells[index[:, 0]].movedim(-1, 1).float()
        hazy, clear, transmission, veil, weights = planes.split(_PLANE_COUNTS, 1)
        hazy, clear = (stats.unflatten(1, (3, 3)).transpose(0, 1).contiguous() for stats in (hazy, clear))
        return PairWindows(hazy, clear, Haze(transmission, veil, torch.ones_like(scale)), weights)
