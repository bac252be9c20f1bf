"""Smooth random maps for haze, shorelines and clouds."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.learn.data.rng import BatchRng

_BANK_SIZE = 96
_BANK_MAP_SIZE = 256
_BANK_WAVELENGTH = 48


@cache
def _get_noise_bank(device: torch.device) -> Tensor:
    """Unit-variance maps from smooth to rough. Resampling one costs a tenth of making one."""
    frequency = torch.fft.fftfreq(_BANK_MAP_SIZE) * _BANK_WAVELENGTH
    squared = frequency[:, None] ** 2 + frequency**2
    slope = torch.linspace(8.0, 3.0, _BANK_SIZE).view(-1, 1, 1, 1)
    white_noise = BatchRng.from_seeds(_BANK_SIZE, 0).sample_normal(1, _BANK_MAP_SIZE, _BANK_MAP_SIZE)
    maps = torch.fft.ifft2(torch.fft.fft2(white_noise) * (1 + squared) ** (-slope / 4)).real
    maps = maps - maps.mean((2, 3), keepdim=True)
    return (maps / maps.std((2, 3), keepdim=True)).to(device)


def generate_fractal_noise(
    rng: BatchRng, shape: tuple[int, int], wavelength: Tensor, roughness: tuple[float, float] = (0, 1)
) -> Tensor:
    """Generate unit-variance, sometimes anisotropic noise with a dominant `wavelength` in samples."""
    along, across = rng.sample_rotated_axes(shape)
    step = 2 * _BANK_WAVELENGTH / (_BANK_MAP_SIZE * wavelength)
    anisotropy = 1 + 3 * rng.uniform() ** 4
    points = [along * step / anisotropy + rng.uniform(-0.7, 0.7), across * step + rng.uniform(-0.7, 0.7)]
    maps = _get_noise_bank(rng.device)[(rng.uniform(*roughness).flatten() * (_BANK_SIZE - 1)).long()]
    grid = torch.stack(points, -1)[:, 0]
    return functional.grid_sample(maps, grid, padding_mode="reflection", align_corners=False)


def generate_perlin_noise(rng: BatchRng, shape: tuple[int, int], period: Tensor) -> Tensor:
    """One octave of Perlin's gradient noise, with grid nodes `period` samples apart."""
    rows = torch.arange(shape[0], device=rng.device)[:, None] / period + rng.uniform()
    cols = torch.arange(shape[1], device=rng.device) / period + rng.uniform()
    size = int(max(rows.max(), cols.max())) + 2
    gradients = functional.normalize(rng.sample_normal(2, size * size), dim=1)
    down, right = rows.frac(), cols.frac()
    ease_down, ease_right = (offset**3 * (10 - 15 * offset + 6 * offset**2) for offset in (down, right))
    noise = torch.zeros(rng.count, 1, *shape, device=rng.device)
    for row, row_weight in enumerate((1 - ease_down, ease_down)):
        for col, col_weight in enumerate((1 - ease_right, ease_right)):
            corner = (rows.long() + row) * size + cols.long() + col
            gradient = gradients.gather(2, corner.flatten(2).expand(-1, 2, -1)).unflatten(2, shape)
            ramp = gradient[:, :1] * (down - row) + gradient[:, 1:] * (right - col)
            noise += ramp * row_weight * col_weight
    return noise
