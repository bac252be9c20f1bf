"""Training windows cropped from pixels: with synthetic haze, or from image pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tsdehaze.learn.data.augmentation import add_synthetic_surfaces, jitter_cells, jitter_colour
from tsdehaze.learn.data.batch import Batch, Sampler
from tsdehaze.learn.data.cells import build_network_input, downsample_cells, reflect_indices
from tsdehaze.learn.data.haze import HazeGenerator, add_haze, quantise_to_8bit
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE

_SMALL_CELL_SIZE = 4


def _sample_crops(rng: BatchRng, images: Sequence[Tensor], window: int) -> Tensor:
    """Sample square crops in [0, 1] in all eight orientations. Small images are mirror-padded."""
    indices = rng.sample_index(torch.tensor([float(image[0].numel()) for image in images])).tolist()
    crops = []
    for index, random_values in zip(indices, rng.uniform(bands=5).flatten(1).tolist(), strict=True):
        crop = images[index]
        for axis, position, flip in ((1, *random_values[:2]), (2, *random_values[2:4])):
            length = crop.shape[axis]
            if length >= window:
                crop = crop.narrow(axis, int(position * (length - window + 1)), window)
            else:
                positions = torch.arange(window, device=crop.device)
                crop = crop.index_select(axis, reflect_indices(positions, torch.tensor(length)).long())
            crop = crop.flip(axis) if flip < 0.5 else crop
        crops.append(crop.mT if random_values[4] < 0.5 else crop)
    return torch.stack(crops).float().div_(255)


@dataclass(frozen=True)
class HazingSampler:
    """`images` are clear, (3, H, W) uint8."""

    images: Sequence[Tensor]
    haze: HazeGenerator
    use_augmentation: bool

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        clear = _sample_crops(rng, self.images, window)
        if self.use_augmentation:
            clear = quantise_to_8bit(add_synthetic_surfaces(rng, jitter_colour(rng, clear[None]), 512)[0])
        hazy = add_haze(rng, clear, self.haze)
        return Batch(hazy, hazy[None], clear[None])


class SmallCellSampler:
    """A faster `HazingSampler` for field networks, which adds haze to the statistics of 4 px cells."""

    def __init__(self, images: Iterable[Tensor], haze: HazeGenerator, use_augmentation: bool) -> None:
        self._haze, self._use_augmentation = haze, use_augmentation
        self._images = [
            downsample_cells(image[None, None].float(), _SMALL_CELL_SIZE).flatten(0, 2).round().byte()
            for image in images
        ]

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        size = window // _SMALL_CELL_SIZE
        clear = _sample_crops(rng, self._images, size).unflatten(1, (3, 3)).transpose(0, 1).contiguous()
        clear = jitter_cells(rng, clear)
        if self._use_augmentation:
            clear = add_synthetic_surfaces(rng, jitter_colour(rng, clear), 512 / _SMALL_CELL_SIZE)
        ones = torch.ones(rng.count, 1, 1, 1, device=rng.device)
        hazy = self._haze(rng, (size, size), _SMALL_CELL_SIZE * ones).apply_to_image(clear)
        observed = downsample_cells(hazy, CELL_SIZE // _SMALL_CELL_SIZE)
        observed[1:] = quantise_to_8bit(observed[1:])
        return Batch(build_network_input(observed, ones), hazy, clear)


@dataclass(frozen=True)
class PairSampler:
    """`pairs` are (6, H, W) uint8: hazy RGB, then clear RGB."""

    pairs: Sequence[Tensor]

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        hazy, clear = _sample_crops(rng, self.pairs, window).chunk(2, 1)
        return Batch(hazy, hazy[None], clear[None])


@dataclass(frozen=True)
class CellStatisticsSampler:
    """Converts pixel windows to the cell statistics that a field network reads at scale 1."""

    pixel_sampler: Sampler

    def __call__(self, rng: BatchRng, window: int) -> Batch:
        hazy, clear = self.pixel_sampler(rng, window)[1:3]
        inputs = build_network_input(downsample_cells(hazy, CELL_SIZE), torch.ones(1, device=rng.device))
        # The field is smooth, so the loss needs only one pixel in sixteen.
        return Batch(inputs, hazy[..., 1::4, 2::4], clear[..., 1::4, 2::4])
