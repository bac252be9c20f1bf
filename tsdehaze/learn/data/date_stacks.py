"""Real dates of the same ground, between which the seamline network's training windows are cut."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tsdehaze.core.errors import InputError
from tsdehaze.learn.data.cells import downsample_cells, reflect_indices
from tsdehaze.learn.data.dataset import list_image_files, read_rgb
from tsdehaze.learn.data.rng import BatchRng


def list_date_stacks(data_directory: Path) -> list[list[Path]]:
    """Return the images of each `data_directory`/stacks/SITE."""
    return [list_image_files(site) for site in sorted(data_directory.glob("stacks/*/"))]


def read_date_stack(paths: Sequence[Path], cell_size: int, device: str) -> Tensor:
    """Return cell statistics with one sample for each date."""
    images = [torch.from_numpy(read_rgb(path)) for path in paths]
    if len(images) < 2 or len({image.shape for image in images}) > 1:
        raise InputError(f"{paths[0].parent} must hold two or more dates on one pixel grid.")
    return downsample_cells(torch.stack(images).to(device)[None] / 255, cell_size)


def sample_date_pairs(rng: BatchRng, stack: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return windows of `size` x `size` cells of two different dates, with one tone curve for both."""
    _, date_count, _, height, width = stack.shape
    first_dates = (rng.uniform() * date_count).long()
    second_dates = (first_dates + 1 + (rng.uniform() * (date_count - 1)).long()) % date_count
    axes = rng.sample_rotated_axes((size, size), torch.pi / 2 * rng.uniform(0, 4).floor())
    rows, columns = (
        reflect_indices((axis + 0.25 + (rng.uniform(0.3, 0.7) * length).floor()).floor(), length).long()
        for axis, length in zip(axes, torch.tensor([height, width], device=rng.device), strict=True)
    )
    exponent, gain = 2 ** rng.uniform(-0.5, 0.4), 2 ** (rng.uniform(-0.3, 0.5) + rng.uniform(-0.15, 0.15, 3))
    bands = torch.arange(3, device=rng.device).view(1, 3, 1, 1)
    first, second = (
        (stack[:, dates, bands, rows, columns] ** exponent * gain).clamp_max(1)
        for dates in (first_dates, second_dates)
    )
    return first, second
