"""Precomputed cell statistics of a dataset at many cell sizes, and clear windows sampled from them.

A coarse window is larger than any tile, so it is a mosaic of tiles from one scene.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy

import torch
from torch import Tensor

from tsdehaze.learn.data.cells import downsample_cells, reflect_indices, scale_cell_contrast
from tsdehaze.learn.data.dataset import LabelledImage, read_rgb
from tsdehaze.learn.data.noise import generate_fractal_noise
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.nets.model import CELL_SIZE

_CELL_SIZES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_TYPICAL_TILE_SIZE = 512  # in pixels
_SOURCE_TILE_COUNT = 16  # per mosaic window
_PATCH_PERIOD = 16  # patches along one axis before the pattern repeats


def _build_pyramid(image: LabelledImage, device: str) -> list[Tensor]:
    """(rows, cols, 9) uint8 for each cell size."""
    pixels = torch.from_numpy(read_rgb(image.path)).to(device)[None].float()
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    levels = {2: downsample_cells(pixels[None], 2)}
    for size in _CELL_SIZES:
        finer_size = size // 2 if size // 2 in levels else 2
        levels[size] = downsample_cells(levels[finer_size], size // finer_size)
    return [levels[size].flatten(0, 2).permute(1, 2, 0).round().byte() for size in _CELL_SIZES]


def _encode_labels(labels: Sequence[str], device: str) -> Tensor:
    label_indices = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return torch.tensor([label_indices[label] for label in labels], device=device)


class CellDataset:
    def __init__(self, labelled_images: Sequence[LabelledImage], device: str) -> None:
        levels = [level for image in labelled_images for level in _build_pyramid(image, device)]
        self._cells = torch.cat([level.reshape(-1, 9) for level in levels])
        self._shapes = torch.tensor([level.shape[:2] for level in levels], device=device)
        areas = self._shapes.prod(1)
        self._starts = areas.cumsum(0) - areas
        self._scenes = _encode_labels([image.scene for image in labelled_images], device)
        self._sources = _encode_labels([image.source for image in labelled_images], device)
        # Tiles of one provider are correlated, so its weight grows sublinearly with its tile count.
        counts = Counter(image.source for image in labelled_images)
        source_weights = torch.tensor(
            [counts[image.source] ** -0.3 for image in labelled_images], device=device
        )
        self._tile_weights = areas[:: len(_CELL_SIZES)].sqrt() * source_weights
        self._terrains = [image.terrain.casefold() for image in labelled_images]

    def weight_by_terrain(self, weights: Mapping[str, float]) -> "CellDataset":
        """Return a view in which a tile is sampled `weights[terrain]` times as often."""
        view = copy(self)
        factors = [weights.get(terrain, 1.0) for terrain in self._terrains]
        view._tile_weights = self._tile_weights * self._tile_weights.new_tensor(factors)
        return view

    def sample_windows(self, rng: BatchRng, size: int, scale: Tensor) -> Tensor:
        """Sample clear statistics of `size` x `size` cells, at each sample's `scale`."""
        cell_size = CELL_SIZE * scale * 2 ** (rng.uniform(-1.1, 0.8) * rng.sample_bernoulli(0.5))
        # Mosaics lack large structures such as valleys and coasts; a finer level of one tile supplies them.
        single_tile_cell_size = _TYPICAL_TILE_SIZE / size * 2 ** rng.uniform(-0.3, 1.2)
        use_finer_level = rng.sample_bernoulli(0.5) & (single_tile_cell_size < cell_size / 1.5)
        cell_size = torch.where(use_finer_level, single_tile_cell_size, cell_size)
        sizes = torch.tensor(_CELL_SIZES, device=rng.device)
        level = (cell_size.view(-1, 1) / sizes).log().abs().argmin(1, keepdim=True)
        index = self._compute_cell_indices(
            rng, size, self._sample_source_tiles(rng) * len(_CELL_SIZES) + level
        )
        cells = self._cells.index_select(0, index.flatten()).view(rng.count, size, size, 3, 3)
        stats = cells.permute(3, 0, 4, 1, 2).contiguous() / 255
        random_exponent = 2 ** (rng.uniform(-0.6, 0.25) * rng.sample_bernoulli(0.4))
        contrast_exponent = torch.where(
            use_finer_level, (CELL_SIZE * scale / cell_size) ** rng.uniform(0.1, 0.45), random_exponent
        )
        return scale_cell_contrast(stats, contrast_exponent)

    def _sample_source_tiles(self, rng: BatchRng) -> Tensor:
        """Return (N, _SOURCE_TILE_COUNT) tile indices from one scene, or occasionally from its provider."""
        first_tile = rng.sample_index(self._tile_weights)
        same_scene, same_source = (
            group == group[first_tile, None] for group in (self._scenes, self._sources)
        )
        weights = same_scene + same_source * rng.sample_bernoulli(0.3).view(-1, 1) * 0.02
        return torch.multinomial(weights, _SOURCE_TILE_COUNT, True, generator=rng.generator)

    def _compute_cell_indices(self, rng: BatchRng, size: int, source_tiles: Tensor) -> Tensor:
        """Return the index into `_cells` of each cell of each window."""
        shape = (size, size)
        angle = torch.pi / 2 * (rng.uniform(0, 4).floor() + rng.uniform() * rng.sample_bernoulli(0.35))
        along, across = rng.sample_rotated_axes(shape, angle)
        along = torch.where(rng.sample_bernoulli(0.5), along, -along)
        extent = self._shapes[source_tiles[:, 0]].amin(1).view(-1, 1, 1, 1)
        # Mirror-padding a small tile would let the network separate terrain from haze by its periodicity.
        is_mosaic = extent < size * rng.uniform(0.65, 0.9)

        warp_noise = generate_fractal_noise(rng, shape, size * 2 ** rng.uniform(-1, 1), (0.5, 1))
        patch_size = extent * 2 ** rng.uniform(-0.8, 0.5)
        patch_row, patch_col = (
            ((axis / patch_size + warp_noise * rng.uniform(-1, 1) + rng.uniform()).floor() % _PATCH_PERIOD)
            for axis in rng.sample_rotated_axes(shape)
        )
        patch = ((patch_row * _PATCH_PERIOD + patch_col) * is_mosaic).long().flatten(1)
        shuffle, down, right = (
            rng.uniform(bands=_PATCH_PERIOD**2).flatten(1).gather(1, patch).view_as(along) for _ in range(3)
        )
        slot = (
            warp_noise * rng.uniform(0, 1.5) + shuffle * _SOURCE_TILE_COUNT ** rng.uniform(-0.3, 1)
        ).floor() % _SOURCE_TILE_COUNT
        slot = (slot * is_mosaic).long().flatten(1)
        start, rows, cols = (
            table[source_tiles].gather(1, slot).view_as(along) for table in (self._starts, *self._shapes.T)
        )

        def compute_position(axis: Tensor, length: Tensor, shift: Tensor) -> Tensor:
            shift_range = torch.where(is_mosaic, 2 * length, (length - size).abs() + 8)
            return reflect_indices(
                (axis + 0.25 + (length / 2 + (shift - 0.5) * shift_range).floor()).floor(), length
            ).long()

        return start + compute_position(across, rows, down) * cols + compute_position(along, cols, right)
