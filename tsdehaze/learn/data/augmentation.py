"""Augmentation of clear imagery, in the `stats` layout of `cells.py` (cell statistics or pixels)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.learn.data.cells import composite_cells, scale_cell_contrast
from tsdehaze.learn.data.haze import get_wavelengths
from tsdehaze.learn.data.noise import generate_fractal_noise
from tsdehaze.learn.data.rng import BatchRng

# Maps (rng, zero-mean texture, samples per 512 px) to a surface's colour and coverage.
type SurfaceGenerator = Callable[[BatchRng, Tensor, float], tuple[Tensor, Tensor]]

_WATER_COLOURS = (
    (0.03, 0.06, 0.08),  # deep, from orbit
    (0.04, 0.11, 0.33),  # ocean
    (0.22, 0.35, 0.62),  # ocean in a globe's base map
    (0.10, 0.22, 0.26),  # coastal
    (0.12, 0.45, 0.50),  # lagoon
    (0.17, 0.26, 0.17),  # lake
    (0.36, 0.36, 0.24),  # silt
)
_PALE_COLOURS = (
    (0.62, 0.62, 0.60),  # concrete
    (0.42, 0.42, 0.43),  # worn asphalt
    (0.85, 0.85, 0.86),  # a white roof
    (0.74, 0.70, 0.62),  # bare earth
)
_BARREN_COLOURS = (
    (0.90, 0.92, 0.96),  # snow
    (0.92, 0.80, 0.58),  # sand
    (0.90, 0.80, 0.72),  # salt and pale rock
    (0.86, 0.62, 0.42),  # red desert
    (0.68, 0.58, 0.46),  # stony desert
)


def _sample_colour(rng: BatchRng, colours: tuple[tuple[float, float, float], ...]) -> Tensor:
    palette = torch.tensor(colours, device=rng.device)[..., None, None]
    first, second = (palette[rng.sample_index(torch.ones(len(colours)))] for _ in range(2))
    return first.lerp(second, rng.uniform(0, 0.5)) * rng.uniform(0.94, 1.06, 3)


def _generate_noise(rng: BatchRng, template: Tensor, size: float) -> Tensor:
    shape = (template.shape[-2], template.shape[-1])
    return generate_fractal_noise(rng, shape, size * 2 ** rng.uniform(-1, 1.5), (0.6, 1))


def _generate_water(rng: BatchRng, texture: Tensor, size: float) -> tuple[Tensor, Tensor]:
    colour = _sample_colour(rng, _WATER_COLOURS) * rng.uniform(0.7, 1.3)
    surface = colour * (1 + 0.15 * rng.uniform() ** 2 * _generate_noise(rng, texture, size))
    shore = _generate_noise(rng, texture, size) + torch.where(
        rng.sample_bernoulli(0.3), 9.0, rng.uniform(-0.7, 1.2)
    )
    ripples = texture.mean(2, keepdim=True) * 0.15 * rng.uniform() ** 2
    return surface + ripples, (shore * size / 8).clamp(0, 1)


def _generate_pale_surface(rng: BatchRng, texture: Tensor, size: float) -> tuple[Tensor, Tensor]:
    """A roof, an apron or a runway."""
    along, across = rng.sample_rotated_axes((texture.shape[-2], texture.shape[-1]))
    margins = [
        size * 2 ** rng.uniform(*log_range) - (axis + size * rng.uniform(-0.35, 0.35)).abs()
        for axis, log_range in ((along, (-3.5, 0.5)), (across, (-5, -1.5)))
    ]
    coverage = torch.minimum(*margins).clamp(0, 1)
    surface = _sample_colour(rng, _PALE_COLOURS) * rng.uniform(0.85, 1.1)
    return surface * (1 + texture.mean(2, keepdim=True) * 0.7 * rng.uniform() ** 2), coverage


def _generate_barren_surface(rng: BatchRng, texture: Tensor, size: float) -> tuple[Tensor, Tensor]:
    relief = texture.mean(2, keepdim=True).lerp(texture, rng.uniform()) * rng.uniform(0.1, 1.1)
    surface = _sample_colour(rng, _BARREN_COLOURS) * rng.uniform(0.85, 1.08)
    edge = _generate_noise(rng, texture, size) + torch.where(
        rng.sample_bernoulli(0.5), 9.0, rng.uniform(-0.7, 1.2)
    )
    return surface + relief * surface.mean(1, keepdim=True), (edge * size / 2 ** rng.uniform(3, 6)).clamp(
        0, 1
    )


def _generate_snow_cover(rng: BatchRng, texture: Tensor, size: float) -> tuple[Tensor, Tensor]:
    """Snow on the bright areas, with dark trees and blue shadows elsewhere."""
    lightness = texture.mean(2, keepdim=True)
    lightness = lightness / (lightness[0].std((2, 3), keepdim=True) + 0.02)
    snow_fraction = (lightness * rng.uniform(1.5, 3.5) + rng.uniform(0, 2.5)).sigmoid()
    spectrum = get_wavelengths(rng)
    shade = rng.uniform(0.05, 0.3) * spectrum ** -rng.uniform(-0.3, 1.5)
    snow = rng.uniform(0.82, 1.02) * spectrum ** -rng.uniform(0, 0.25)
    snow_line = _generate_noise(rng, texture, size) + torch.where(
        rng.sample_bernoulli(0.7), 9.0, rng.uniform(-0.7, 1.2)
    )
    return shade.lerp(snow, snow_fraction) + 0.015 * lightness, (snow_line * size / 16).clamp(0, 1)


def _generate_opaque_cloud(rng: BatchRng, texture: Tensor, size: float) -> tuple[Tensor, Tensor]:
    height = _generate_noise(rng, texture, size / 2) - rng.uniform(0.4, 1.6)
    surface = rng.uniform(0.85, 1.0) + 0.04 * height + 0.05 * texture.mean(2, keepdim=True)
    return surface, (height * rng.uniform(4, 10)).clamp(0, 1)


def add_synthetic_surfaces(rng: BatchRng, stats: Tensor, size: float) -> Tensor:
    """Add, in place, surfaces that resemble haze. `size` is the number of samples per 512 px."""
    generators: list[tuple[SurfaceGenerator, float]] = [
        (_generate_water, 0.12),
        (_generate_barren_surface, 0.1),
        (_generate_snow_cover, 0.04),
        (_generate_pale_surface, 0.08),
        (_generate_opaque_cloud, 0.04),
    ]
    for generate_surface, probability in generators:
        indices, subset_rng = rng.select_subset(rng.sample_bernoulli(probability))
        if subset_rng.count:
            background = stats[:, indices]
            surface, coverage = generate_surface(
                subset_rng, background.flip(-1) - background[0].mean((2, 3), keepdim=True), size
            )
            stats[:, indices] = composite_cells(
                background, surface.clamp(0, 1).expand_as(background), coverage
            )
    return stats


def jitter_cells(rng: BatchRng, stats: Tensor) -> Tensor:
    """Apply a small random rotation, shift, zoom and tint, against overfitting."""
    size = stats.shape[-1]
    zoom = 2 ** rng.uniform(-0.4, 0.4) * 2 / size
    grid = torch.stack(
        [axis * zoom + rng.uniform(-0.3, 0.3) for axis in rng.sample_rotated_axes((size, size))], -1
    )
    planes = functional.grid_sample(
        stats.transpose(0, 1).flatten(1, 2), grid[:, 0], "nearest", "reflection", align_corners=False
    )
    warped = torch.where(rng.sample_bernoulli(0.6), planes.unflatten(1, (-1, 3)).transpose(0, 1), stats)
    gain = 2 ** (rng.uniform(-0.2, 0.2) + rng.uniform(-0.06, 0.06, 3))
    return (((warped + 1e-5).log() * 2 ** rng.uniform(-0.2, 0.2)).exp() * gain).clamp_max(1)


def _estimate_shadow_confidence(stats: Tensor) -> Tensor:
    """Return the confidence in [0, 1] that a window contains near-black pixels, from its contrast."""
    contrast = stats.amax((0, 2, 3, 4)) - stats.amin((0, 2, 3, 4))
    return ((contrast.view(-1, 1, 1, 1) - 0.4) / 0.2).clamp(0, 1)


def _stretch_contrast(rng: BatchRng, stats: Tensor, amount: Tensor) -> Tensor:
    """Apply a standard-deviation stretch that clips both ends, as a GIS renders raw imagery."""
    mean, low, high = stats.expand(3, -1, -1, -1, -1)
    centre = mean.mean((2, 3), keepdim=True)
    # A cell's extremes lie about 2.2 deviations from its mean.
    variance = ((mean - centre).square() + ((high - low) / 4.4).square()).mean((2, 3), keepdim=True)
    band_coupling = rng.uniform(0.5, 1.5).clamp_max(1)
    centre, spread = (
        values.lerp(values.mean(1, keepdim=True), band_coupling) for values in (centre, variance.sqrt())
    )
    black = (centre - spread * rng.uniform(1.4, 2.4)).clamp_min(0) * amount
    white = (centre + spread * rng.uniform(1.8, 3.5)).clamp(black + 0.4, torch.ones_like(black))
    return ((stats - black) / (1 + (white - 1) * amount - black)).clamp(0, 1)


def jitter_colour(rng: BatchRng, stats: Tensor) -> Tensor:
    """Randomise black level, contrast, saturation, gamma and gain, as they vary between providers."""
    amount = rng.uniform(0, 1.2).clamp_max(1)
    # Remove the residual veil of some clear imagery, which would train the network to keep veils.
    darkest, shadow_confidence = (
        stats.amin((0, 2, 3, 4)).view(-1, 1, 1, 1),
        _estimate_shadow_confidence(stats),
    )
    floor = darkest.clamp_max(0.15) * shadow_confidence * rng.uniform(-1, 1.2).clamp(0, 1)
    stats = (stats - floor) / (1 - floor)
    stretch_amount = shadow_confidence * rng.sample_bernoulli(0.16)
    stats, amount = _stretch_contrast(rng, stats, stretch_amount), amount * (1 - stretch_amount / 2)
    grey = stats[0].mean(1, keepdim=True)
    stats = (stats + (stats[0] - grey) * amount * rng.uniform(-0.2, 0.35)).clamp_min(1e-4)
    gamma = 2 ** (amount * rng.uniform(-0.35, 0.35))
    lift = (0.3 / grey.mean((2, 3), keepdim=True).clamp_min(0.1)).clamp_min(1) ** rng.uniform(-1, 1).relu()
    gain = lift * 2 ** (amount * (rng.uniform(-0.25, 0.45) + rng.uniform(-0.1, 0.1, 3)))
    return ((stats.log() * gamma).exp() * gain).clamp_max(1)


def simulate_reflectance(rng: BatchRng, stats: Tensor) -> Tensor:
    """Simulate a surface reflectance product: no tone curve, and no blue skylight in shadows."""
    lows = stats[1].flatten(2)
    shadow = lows.kthvalue(max(lows.shape[2] // 50, 1)).values[..., None, None]
    floor = shadow.clamp_max(0.2) * _estimate_shadow_confidence(stats) * rng.uniform(0.2, 1.2).clamp_max(1)
    stats = ((stats - floor) / (1 - floor)).clamp_min(1e-4)
    linear = stats ** rng.uniform(1, 1.6)
    before, after = (values[0].mean((1, 2, 3), keepdim=True) for values in (stats, linear))
    # The offset models the non-zero reflectance of shadows.
    linear = (linear * (before / after) ** rng.uniform(0.3, 1) + rng.uniform(0, 0.07)).clamp_max(1)
    # In the training set, land has a blue/red ratio of 0.5-0.7 in such products and 0.8-1.1 in photographs.
    red, _, blue = linear[0].mean((2, 3), keepdim=True).split(1, 1)
    warmth = ((blue / red - 0.55) / 0.3).clamp(0, 1) * rng.uniform(0, 1.1)
    return linear ** (get_wavelengths(rng) ** -warmth)  # a power, so that snow and cloud stay white


def simulate_pansharpening(rng: BatchRng, stats: Tensor) -> Tensor:
    """Simulate a high-resolution satellite product: pan-sharpened, and often contrast-stretched."""
    stats = scale_cell_contrast(stats, 2 ** rng.uniform(0, 0.9))
    return _stretch_contrast(rng, stats, _estimate_shadow_confidence(stats) * rng.sample_bernoulli(0.6))
