import pytest
import torch

from tsdehaze.learn.data.cells import composite_cells, downsample_cells, reflect_indices
from tsdehaze.learn.data.haze import HAZE_GENERATORS, add_haze, create_haze_mixture
from tsdehaze.learn.data.noise import generate_perlin_noise
from tsdehaze.learn.data.rng import BatchRng


def generate_haze(name, count=16, shape=(32, 32), seed=0):
    return HAZE_GENERATORS[name](BatchRng.from_seeds(count, seed), shape, torch.full((count, 1, 1, 1), 16.0))


@pytest.mark.parametrize("name", HAZE_GENERATORS)
def test_haze_is_seeded_and_physical(name):
    haze = generate_haze(name)
    assert torch.equal(haze.veil, generate_haze(name).veil)
    assert not torch.equal(haze.veil, generate_haze(name, seed=1).veil)
    assert haze.transmission.min() > 0
    assert haze.veil.min() >= 0
    assert (haze.transmission + haze.veil).max() <= 1 + 1e-6


def test_mist_is_equation_12():
    haze, clear = generate_haze("mist"), torch.rand(16, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    p = haze.transmission
    torch.testing.assert_close(haze.apply_to_image(clear), clear * p + (1 - p) ** 2)
    torch.testing.assert_close(p.amin((1, 2, 3)), torch.full((16,), 0.35))
    torch.testing.assert_close(p.amax((1, 2, 3)), torch.full((16,), 0.95))


def test_composed_haze_equals_sequential_application():
    lower, upper, clear = (
        generate_haze("mist"),
        generate_haze("mist", seed=1),
        torch.full((16, 3, 32, 32), 0.3),
    )
    torch.testing.assert_close(
        lower.compose_with(upper).apply_to_image(clear), upper.apply_to_image(lower.apply_to_image(clear))
    )


def test_uav_haze_matches_published_ranges():
    haze = generate_haze("uav", 200)
    airlight = haze.veil / (1 - haze.transmission)
    assert 0.599 < airlight.min() < 0.62
    assert 0.98 < airlight.max() < 1.001
    assert -haze.transmission.log().mean() == pytest.approx(1.0, abs=0.1)


def test_perlin_noise_is_smooth_and_bounded():
    noise = generate_perlin_noise(BatchRng.from_seeds(8, 0), (64, 64), torch.full((8, 1, 1, 1), 16.0))
    assert 0.3 < noise.abs().max() <= 0.5**0.5
    assert noise.diff(n=2).abs().max() < 0.03


def test_clear_fraction_of_samples_is_unchanged():
    clear = torch.full((400, 3, 8, 8), 51.0) / 255
    hazy = add_haze(BatchRng.from_seeds(400, 0), clear, create_haze_mixture("uav", 0.25))
    assert (hazy == clear).flatten(1).all(1).float().mean() == pytest.approx(0.25, abs=0.06)


def test_haze_commutes_with_cell_extremes():
    haze = generate_haze("atmospheric", 32, (1, 1))
    pixels = torch.rand(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        haze.apply_to_image(downsample_cells(pixels[None], 8))[1:],
        downsample_cells(haze.apply_to_image(pixels)[None], 8)[1:],
    )


def test_mixed_cell_has_extremes_of_both_inputs():
    dark, light = (torch.tensor(values).view(3, 1, 1, 1, 1) for values in ([0.2, 0.1, 0.3], [0.8, 0.7, 0.9]))
    mixed = composite_cells(dark, light, torch.tensor([0, 0.5, 1]))
    torch.testing.assert_close(
        mixed.view(3, 3).T, torch.tensor([[0.2, 0.1, 0.3], [0.5, 0.1, 0.9], [0.8, 0.7, 0.9]])
    )


def test_reflection_mirrors_about_the_edges():
    assert reflect_indices(torch.arange(-4, 7), torch.tensor(3)).tolist() == [2, 2, 1, 0, 0, 1, 2, 2, 1, 0, 0]
