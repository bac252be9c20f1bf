import numpy as np
import pytest
import torch

from tests.rasters import make_clear_image
from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.statistics import cells as inference_cells
from tsdehaze.learn.data.augmentation import (
    add_synthetic_surfaces,
    jitter_cells,
    simulate_pansharpening,
    simulate_reflectance,
)
from tsdehaze.learn.data.cells import build_network_input, downsample_cells
from tsdehaze.learn.data.dataset import list_labelled_images, read_rgb, select_holdout_scenes
from tsdehaze.learn.data.haze import HAZE_GENERATORS
from tsdehaze.learn.data.pixel_samples import HazingSampler, SmallCellSampler
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.learn.data.samplers import create_sampler, split_dataset
from tsdehaze.learn.losses import compute_squared_error
from tsdehaze.learn.recipe import Recipe


def test_training_cell_statistics_match_inference():
    pixels = np.random.default_rng(0).random((64, 96, 3), np.float32)
    expected = inference_cells.build_network_input(
        inference_cells.downsample_cells(
            inference_cells.compute_cell_statistics(pixels, None, Rect.from_size(64, 96)), 4
        ),
        4,
    )
    stats = downsample_cells(torch.from_numpy(pixels).permute(2, 0, 1)[None, None], 32)
    np.testing.assert_allclose(build_network_input(stats, torch.tensor([4.0]))[0], expected, atol=1e-5)


def test_cell_samples_are_valid_statistics_at_every_scale(image_directory):
    recipe = Recipe("field", loss="field", samples="cells", max_scale=16, clear_share=0.3)
    batch = create_sampler(recipe, image_directory, list_labelled_images(image_directory), "cpu")(
        BatchRng.from_seeds(200, 0), 128
    )
    mean, low, high, log_scale = batch.inputs.split(3, 1)
    assert log_scale.unique().tolist() == [0, 1, 2, 3, 4]
    assert 0 <= low.min() < high.max() <= 1
    assert (low <= mean + 0.01).all()
    assert (mean <= high + 0.01).all()
    identity = torch.tensor([0.0, 0, 0, 1, 1, 1, 0]).view(1, 7, 1, 1).expand(200, -1, 16, 16)
    is_unchanged = compute_squared_error(identity, batch).mean((1, 2, 3)) == 0
    assert is_unchanged.float().mean() == pytest.approx(0.3, abs=0.1)


def test_validation_scenes_are_never_trained_on(image_directory):
    training, validation = split_dataset(Recipe("aod"), image_directory)
    assert (len(training), len(validation)) == (4, 2)
    assert not {image.scene for image in training} & {image.scene for image in validation}


def test_holdout_matches_fraction_and_leaves_training_scenes():
    assert len(select_holdout_scenes([str(index) for index in range(100)], 0.2)) == 20
    assert len(select_holdout_scenes(["a", "b"], 0.99)) == 1
    assert select_holdout_scenes(["a", "a"], 0.5) == set()


def test_errors_name_empty_directory_and_damaged_file(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        list_labelled_images(tmp_path)
    (tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(InputError, match=r"broken\.png cannot be read"):
        read_rgb(tmp_path / "broken.png")


@pytest.mark.parametrize("augment", [jitter_cells, simulate_reflectance, simulate_pansharpening])
def test_augmentation_keeps_statistics_ordered(augment):
    stats = downsample_cells(torch.from_numpy(make_clear_image(64))[None, None] / 255, 4).expand(
        -1, 20, -1, -1, -1
    )
    mean, low, high = augmented = augment(BatchRng.from_seeds(20, 0), stats.clone())
    assert ((low >= 0) & (low <= mean + 1e-6) & (mean <= high + 1e-6) & (high <= 1)).all()
    assert (augmented != stats)[1:].flatten(2).any(2).all()


def test_reflectance_reduces_blue_in_grey_but_not_in_white():
    stats = torch.full((3, 200, 3, 8, 8), 0.3)
    stats[..., 0] = 1
    rendered = simulate_reflectance(BatchRng.from_seeds(200, 0), stats)[0]
    red, _, blue = rendered[..., 1].mean((0, 2))
    assert 0.7 < blue / red < 0.9
    assert rendered[..., 0].min() > 0.98


def test_synthetic_surfaces_keep_statistics_ordered():
    stats = downsample_cells(torch.from_numpy(make_clear_image(64))[None, None] / 255, 4).expand(
        -1, 400, -1, -1, -1
    )
    mean, low, high = augmented = add_synthetic_surfaces(BatchRng.from_seeds(400, 0), stats.clone(), 16)
    assert ((low >= 0) & (low <= mean + 1e-6) & (mean <= high + 1e-6) & (high <= 1)).all()
    assert (augmented != stats)[0].flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.08)


def test_small_cell_sampler_matches_pixel_sampler(monkeypatch):
    monkeypatch.setattr("tsdehaze.learn.data.pixel_samples.jitter_cells", lambda rng, stats: stats)
    images = [torch.from_numpy(make_clear_image(256))]
    cells, pixels = (
        sampler_class(images, HAZE_GENERATORS["mist"], False)(BatchRng.from_seeds(3, 0), 256)
        for sampler_class in (SmallCellSampler, HazingSampler)
    )
    expected = build_network_input(downsample_cells(pixels.hazy, 8), torch.ones(1))
    assert (cells.inputs - expected).abs().mean() < 1 / 255
