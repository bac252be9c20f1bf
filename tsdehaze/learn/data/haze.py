"""Synthetic haze: the two papers' protocols, and a physically based mixture."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.learn.data.noise import generate_fractal_noise, generate_perlin_noise
from tsdehaze.learn.data.rng import BatchRng

type Shape = tuple[int, int]

_RELATIVE_WAVELENGTHS = (1.18, 1.0, 0.85)  # red, green and blue over 550 nm
_OZONE_DEPTHS = (0.028, 0.055, 0.008)  # two-way optical depth under a high sun


class Haze(NamedTuple):
    """hazy = (transmission * clear ** gamma + veil) ** (1 / gamma), with maps of shape (N, 3, H, W)."""

    transmission: Tensor
    veil: Tensor
    gamma: Tensor

    @classmethod
    def from_transmission(cls, transmission: Tensor, airlight: Tensor | float) -> "Haze":
        transmission = transmission.expand(-1, 3, -1, -1)
        return cls(transmission, airlight * (1 - transmission), torch.ones_like(transmission[:, :1, :1, :1]))

    def compose_with(self, upper: "Haze") -> "Haze":
        veil = self.veil * upper.transmission + upper.veil
        return Haze(self.transmission * upper.transmission, veil, self.gamma)

    def resize_maps(self, shape: Shape) -> "Haze":
        transmission, veil = (functional.interpolate(values, shape, mode="bilinear") for values in self[:2])
        return Haze(transmission, veil, self.gamma)

    def apply_to_image(self, clear: Tensor) -> Tensor:
        """Apply to (N, 3, H, W) pixels or, since haze is monotonic, to (K, N, 3, H, W) statistics."""
        hazy = torch.addcmul(self.veil, self.transmission, clear)
        nonlinear_indices = (self.gamma.flatten() != 1).nonzero()[:, 0]
        transmission, veil, gamma = (values[nonlinear_indices] for values in self)
        linear = transmission * clear[..., nonlinear_indices, :, :, :] ** gamma + veil
        hazy[..., nonlinear_indices, :, :, :] = linear ** (1 / gamma)
        return hazy


# Maps (rng, map shape, sample spacing in pixels) to haze.
type HazeGenerator = Callable[[BatchRng, Shape, Tensor], Haze]


def generate_mist(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Eq. 12 of Liu et al. 2024, I = J p + (1 - p)^2, with p stretched over at least 512 px."""
    period = 2 ** rng.uniform(7, 9) / spacing
    min_size = round(512 / float(spacing.min()))
    full_shape = (max(shape[0], min_size), max(shape[1], min_size))
    noise = torch.stack([generate_perlin_noise(rng, full_shape, period / 2**k) / 2**k for k in range(4)]).sum(
        0
    )
    low, high = noise.amin((2, 3), keepdim=True), noise.amax((2, 3), keepdim=True)
    transmission = (0.35 + 0.6 * (noise - low) / (high - low))[..., : shape[0], : shape[1]]
    return Haze.from_transmission(transmission, 1 - transmission)


def generate_double_mist(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Two layers of mist: the "hazy" class of Liu et al. 2024."""
    return generate_mist(rng, shape, spacing).compose_with(generate_mist(rng, shape, spacing))


def generate_uav_haze(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """The UAV paper's t = exp(-beta d), over a smooth depth around 1."""
    beta = 0.4 + 0.2 * rng.uniform(0, 7).floor()
    depth = (0.15 * generate_fractal_noise(rng, shape, 2 ** rng.uniform(9, 11) / spacing, (0, 0.3))).exp()
    return Haze.from_transmission((-beta * depth).exp(), rng.uniform(0.6, 1.0))


def generate_smooth_haze(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Low-frequency transmission from 0.4 to 0.85 across the image, with an airlight of 0.8."""
    noise = generate_fractal_noise(rng, shape, rng.uniform(1, 2) * max(shape), (0, 0.1))
    low, high = noise.amin((2, 3), keepdim=True), noise.amax((2, 3), keepdim=True)
    return Haze.from_transmission(0.4 + 0.45 * (noise - low) / (high - low).clamp_min(1e-6), 0.8)


def generate_even_haze(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Nearly uniform grey haze, with a transmission from 0.25 to 0.9 and an airlight from 0.6 to 1."""
    noise = generate_fractal_noise(rng, shape, 2 ** rng.uniform(9, 11) / spacing, (0, 0.3))
    transmission = rng.uniform(0.25, 0.9) ** (noise * rng.uniform(-0.1, 0.2).relu()).exp()
    return Haze.from_transmission(transmission, rng.uniform(0.6, 1.0))


def get_wavelengths(rng: BatchRng) -> Tensor:
    return torch.tensor(_RELATIVE_WAVELENGTHS, device=rng.device).view(1, 3, 1, 1)


def _generate_aerosol_depth(rng: BatchRng, shape: Shape, spacing: Tensor) -> Tensor:
    """Generate the optical depth in green light: uniform, smoothly varying, or in separate banks."""
    # The number of features per window grows sublinearly with the window's extent.
    wavelength = 2 ** rng.uniform(5.0, 8.3) * (spacing / 8) ** -0.4 * (8 / spacing).clamp_min(1) ** 0.6
    noise = generate_fractal_noise(rng, shape, wavelength, (0, 0.8))
    has_banks = rng.sample_bernoulli(0.25)
    level = (0.1 + 1.5 * rng.uniform() ** 1.6) * torch.where(has_banks, rng.uniform(-0.5, 0.8).relu(), 1.0)
    smooth_depth = level * (noise * rng.uniform(-0.15, 0.5).relu()).exp()
    bank_depth = (
        functional.softplus(noise + rng.uniform(-0.8, 1.0), beta=3) * rng.uniform(0.1, 0.7) * has_banks
    )
    return 2.5 * ((smooth_depth + bank_depth) / 2.5).tanh()


def _apply_random_gamma(rng: BatchRng, haze: Haze, probability: float) -> Haze:
    """With `probability`, apply the haze before a random tone curve, keeping its black and white points."""
    gamma = torch.where(rng.sample_bernoulli(probability), rng.uniform(1.0, 2.2), 1.0)
    veil = haze.veil**gamma
    return Haze((haze.veil + haze.transmission) ** gamma - veil, veil, gamma)


def _sample_cloud_airlight(rng: BatchRng) -> Tensor:
    tint = (1 - get_wavelengths(rng)) * rng.uniform(-0.15, 0.35) + rng.uniform(-0.035, 0.035, 3)
    return 1.02 - 0.25 * rng.uniform() ** 2 + tint


def _sample_cloud_wavelength(rng: BatchRng, spacing: Tensor, max_octave: float) -> Tensor:
    return 2 ** rng.uniform(2.7, max_octave) * (8 / spacing).clamp_min(0.6)


def _generate_wisps(rng: BatchRng, shape: Shape, spacing: Tensor, probability: float) -> Tensor:
    """Generate the transmission of scattered cloud wisps.

    Without them, a network extrapolates mostly uniform haze to the entire window.
    """
    noise = generate_fractal_noise(rng, shape, _sample_cloud_wavelength(rng, spacing, 5.2), (0, 0.8))
    depth = functional.softplus(noise - rng.uniform(0, 1.5), beta=3) * rng.uniform(0.15, 0.9)
    # In a coarse window, most wisps would be smaller than a cell.
    return (-depth * rng.sample_bernoulli(probability * (8 / spacing).clamp_max(1).sqrt())).exp()


def generate_aerosol(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Smog, dust or mist, with an Angstrom exponent and a tinted airlight."""
    spectrum = get_wavelengths(rng)
    depth = _generate_aerosol_depth(rng, shape, spacing) * spectrum ** (
        -1.8 * rng.uniform(-0.5, 1).relu() ** 2
    )
    tint = (1 - spectrum) * rng.uniform(-0.3, 0.7) * rng.sample_bernoulli(0.45)
    cast = rng.uniform(-0.06, 0.06, 3) * rng.uniform() ** 2
    # Exposure normalisation by the provider turns white haze grey.
    brightness = rng.uniform(0.48, 1.0)
    haze = Haze.from_transmission((-depth).exp(), (brightness * (1 + tint + cast)).clamp_max(1))
    wisps = Haze.from_transmission(
        _generate_wisps(rng, shape, spacing, 0.3), _sample_cloud_airlight(rng).clamp_max(1)
    )
    return _apply_random_gamma(rng, haze.compose_with(wisps), 0.2)


def generate_rayleigh(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Rayleigh scattering of the full atmosphere, above thin aerosol. Ozone dims green under a low sun."""
    air_mass = 2 ** rng.uniform(0, 2.6)
    depth = 0.07 * air_mass * get_wavelengths(rng) ** -rng.uniform(2.4, 4.2)
    airlight = (rng.uniform(0.55, 1.05) * rng.uniform(0.95, 1.05, 3)).clamp_max(1)
    aerosol_depth = _generate_aerosol_depth(rng, shape, spacing) * 0.4 * rng.uniform() ** 2.5
    # Aerosol scatters mostly forwards, so from above it dims more than it veils.
    lower = Haze.from_transmission((-aerosol_depth).exp(), rng.uniform(0.35, 0.85))
    ozone = torch.tensor(_OZONE_DEPTHS, device=rng.device).view(1, 3, 1, 1) * air_mass * rng.uniform()
    haze = lower.compose_with(Haze.from_transmission((-depth).exp(), airlight)).compose_with(
        Haze.from_transmission((-ozone).exp(), 0.0)
    )
    return _apply_random_gamma(rng, haze, 0.3)


def generate_thin_cloud(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """A bright, non-uniform, semi-transparent cloud layer."""
    wavelength = _sample_cloud_wavelength(rng, spacing, 6.2)
    density_noise, shading = (generate_fractal_noise(rng, shape, wavelength, (0, 0.8)) for _ in range(2))
    transmission = rng.uniform(0.15, 0.85) + density_noise * rng.uniform(0.03, 0.19)
    transmission = transmission * _generate_wisps(rng, shape, spacing, 0.5)
    transmission = (0.06 + functional.softplus(transmission - 0.06, beta=12)).clamp_max(1)
    transmission = transmission ** (get_wavelengths(rng) ** -rng.uniform(-1.5, 1).relu())
    airlight = _sample_cloud_airlight(rng) + shading * rng.uniform(-0.04, 0.04).relu()
    return _apply_random_gamma(rng, Haze.from_transmission(transmission, airlight.clamp_max(1)), 0.15)


def generate_smoke(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Ragged plumes, from blue to brown and often dull, with clear air between them."""
    wavelength = 2 ** rng.uniform(4.5, 7.0)
    drift = generate_fractal_noise(rng, shape, wavelength, (0, 0.7))
    wisps, shading = (generate_fractal_noise(rng, shape, wavelength / size, (0.3, 0.9)) for size in (4, 2))
    plume = functional.softplus(drift + rng.uniform(-0.7, 0.9), beta=5) * rng.uniform(0.3, 1.1)
    depth = 2.2 * (plume * (wisps * rng.uniform(0, 0.35)).exp() / 2.2).tanh()
    spectrum = get_wavelengths(rng)
    tint = (1 - spectrum) * rng.uniform(-0.5, 0.6)
    airlight = rng.uniform(0.4, 0.9) * (1 + tint + shading * rng.uniform(0, 0.05))
    return Haze.from_transmission((-depth * spectrum ** -rng.uniform(0, 1.5)).exp(), airlight.clamp_max(1))


def generate_coloured_smoke(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Smoke from biomass fires: finely structured plumes, often within a dense pall, and mostly blue.

    It is meant for linear reflectance, so its airlight can exceed 1.
    """
    wavelength = 2 ** rng.uniform(4.0, 7.5)
    drift, pall_noise = (generate_fractal_noise(rng, shape, wavelength, (0, 0.8)) for _ in range(2))
    filaments = generate_fractal_noise(rng, shape, wavelength / 2 ** rng.uniform(1.5, 3.5), (0.4, 1))
    plume = functional.softplus(drift + rng.uniform(-1.2, 0.8), beta=3) * 2 ** rng.uniform(-3.5, 0)
    pall = 1.4 * rng.uniform(-0.4, 1).relu() ** 1.5 * (pall_noise * rng.uniform(0, 0.3)).exp()
    depth = 2.2 * ((pall + plume * (filaments * rng.uniform(0, 0.45)).exp()) / 2.2).tanh()
    spectrum = get_wavelengths(rng)
    # Atmospheric correction assumes a thinner aerosol, and leaves a residual that differs by band.
    airlight = 2 ** (rng.uniform(-1.1, 0.3) + rng.uniform(-0.08, 0.08, 3)) * spectrum ** -rng.uniform(
        -0.6, 0.9
    )
    return Haze.from_transmission((-depth * spectrum ** -rng.uniform(0, 1.8)).exp(), airlight)


def generate_edge_haze(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Haze that thickens towards one side, as the path length does at the edge of an aerial frame."""
    position = rng.sample_rotated_axes(shape)[0] / max(shape) - rng.uniform(-0.5, 0.4)
    depth = rng.uniform(-0.2, 0.5).relu() + functional.softplus(position, beta=8) * rng.uniform(0.3, 1.5)
    spectrum = get_wavelengths(rng)
    airlight = rng.uniform(0.55, 0.95) * spectrum ** -rng.uniform(-0.3, 0.5).relu()
    return Haze.from_transmission((-depth * spectrum ** -rng.uniform(-1, 1).relu()).exp(), airlight)


class HazeMixture:
    """Assigns each sample one haze generator, with probabilities proportional to `weights`."""

    def __init__(self, weights: dict[HazeGenerator, float]) -> None:
        self.weights = weights

    def __call__(self, rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
        return self.generate_components(self.sample_components(rng), rng, shape, spacing)

    def sample_components(self, rng: BatchRng) -> Tensor:
        """Return an index into `weights` for each sample."""
        return rng.sample_index(torch.tensor(list(self.weights.values())))

    def generate_components(self, components: Tensor, rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
        mixed = Haze(*(values.clone() for values in generate_identity(rng, shape, spacing)))
        for component, generate_haze in enumerate(self.weights):
            indices, subset_rng = rng.select_subset(components == component)
            if subset_rng.count:
                for destination, values in zip(
                    mixed, generate_haze(subset_rng, shape, spacing[indices]), strict=True
                ):
                    destination[indices] = values
        return mixed


def generate_identity(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    return Haze.from_transmission(torch.ones(rng.count, 1, *shape, device=rng.device), 0.0)


def _generate_cell_mist(rng: BatchRng, shape: Shape, spacing: Tensor) -> Haze:
    """Mist with the sample spacing capped at 8 px, since a coarser grid would alias its true period."""
    return generate_mist(rng, shape, spacing.clamp_max(8))


HAZE_GENERATORS: dict[str, HazeGenerator] = {
    "atmospheric": HazeMixture(
        {
            generate_aerosol: 0.39,
            generate_rayleigh: 0.25,
            generate_thin_cloud: 0.28,
            generate_smoke: 0.06,
            _generate_cell_mist: 0.02,
        }
    ),
    "dmrsi": HazeMixture({generate_mist: 0.5, generate_double_mist: 0.5}),
    "dmrsi-5-to-1": HazeMixture({generate_mist: 5 / 6, generate_double_mist: 1 / 6}),
    "mist": generate_mist,
    "hazy": generate_double_mist,
    "uav": generate_uav_haze,
    "smooth": generate_smooth_haze,
    "even": generate_even_haze,
}


def create_haze_mixture(name: str, clear_fraction: float) -> HazeMixture:
    haze = HAZE_GENERATORS[name]
    weights = haze.weights if isinstance(haze, HazeMixture) else {haze: 1.0}
    return HazeMixture(
        {component: weight * (1 - clear_fraction) for component, weight in weights.items()}
        | {generate_identity: clear_fraction}
    )


def quantise_to_8bit(values: Tensor) -> Tensor:
    return values.clamp(0, 1).mul_(255).round_().div_(255)


def add_haze(rng: BatchRng, clear: Tensor, generate_haze: HazeGenerator) -> Tensor:
    """Add haze to (N, 3, H, W) pixels and quantise. The haze is generated at 1/4 resolution."""
    rows, cols = clear.shape[-2:]
    spacing = torch.full((rng.count, 1, 1, 1), 4.0, device=rng.device)
    return quantise_to_8bit(
        generate_haze(rng, (-(-rows // 4), -(-cols // 4)), spacing)
        .resize_maps((rows, cols))
        .apply_to_image(clear)
    )
