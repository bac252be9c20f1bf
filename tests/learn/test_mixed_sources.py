from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.rasters import make_clear_image
from tsdehaze.core.errors import InputError, OptionError, OutputError
from tsdehaze.dehaze.estimation.exposure import normalise_exposure
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.cells import downsample_cells
from tsdehaze.learn.data.dataset import list_labelled_images
from tsdehaze.learn.data.exposure import LINEAR_LEVEL, compute_level
from tsdehaze.learn.data.mixed_samples import MixedSampler, WeightedSource
from tsdehaze.learn.data.real_data import split_real_data
from tsdehaze.learn.data.real_pairs import PairDataset, fit_haze
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.learn.data.samplers import create_sampler
from tsdehaze.learn.losses import compute_field_loss, compute_squared_error, compute_window_errors
from tsdehaze.learn.recipe import EXPOSURES, Recipe, read_recipe
from tsdehaze.learn.trainer import Trainer
from tsdehaze.learn.training import WEIGHTS_FILE, train_network
from tsdehaze.nets.checkpoint import read_checkpoint

SHARE_KEYS = ("reflectance_share", "terrain_share", "pair_share", "veil_share")
SHORT_RECIPE = read_recipe(
    "field-real",
    ["steps=2", "batch=6", "window=64", "validation_windows=4", "validate_every=1", "anchor=3.0"],
)
TRANSMISSION, VEIL = 0.6, np.array([0.15, 0.2, 0.3])[:, None, None]


def make_pair(seed=0):
    clear = make_clear_image(128, seed=seed)
    return (clear * TRANSMISSION + 255 * VEIL).round().astype(np.uint8), clear


def write_pairs(directory, scenes):
    """Write one pair for each entry of `scenes`."""
    rows = ["file,scene"]
    for index, scene in enumerate(scenes):
        for side, pixels in zip(("hazy", "clear"), make_pair(index), strict=True):
            (directory / side).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.transpose(1, 2, 0)).save(directory / side / f"{index}.png")
        rows.append(f"hazy/{index}.png,{scene}")
    (directory / "manifest.csv").write_text("\n".join(rows))
    return directory


def compute_statistics(pixels):
    return downsample_cells(torch.from_numpy(pixels)[None, None] / 255, 4)


def test_fitted_haze_matches_the_applied_haze_despite_misregistration():
    hazy, clear = make_pair()
    haze, weights = fit_haze(compute_statistics(hazy), compute_statistics(np.roll(clear, 1, axis=2)))
    assert (haze.transmission - TRANSMISSION).abs().mean() < 0.06
    assert np.abs(haze.veil.numpy() - VEIL).mean() < 0.025
    assert weights.mean() > 0.8


def test_changed_ground_gets_a_low_weight_and_stays_out_of_the_veil():
    hazy, clear = make_pair()
    hazy[:, 48:64, 48:64] += 60
    haze, weights = fit_haze(compute_statistics(hazy), compute_statistics(clear))
    assert weights[..., 12:16, 12:16].mean() < 0.15 < 0.9 < weights[..., 20:, 20:].mean()
    assert np.abs(haze.veil[..., 12:16, 12:16].numpy() - VEIL).mean() < 0.03


def test_pair_windows_keep_both_sides_and_the_haze_aligned():
    dataset = PairDataset(torch.from_numpy(np.concatenate(make_pair(seed))) for seed in range(2))
    rng = BatchRng.from_seeds(40, 0)
    windows = dataset.sample_windows(rng, 16, 2 ** rng.uniform(0, 4).floor())
    assert (windows.hazy - TRANSMISSION * windows.clear - torch.from_numpy(VEIL)).abs().max() < 0.005
    assert (windows.haze.apply_to_image(windows.clear) - windows.hazy).abs().mean() < 0.01


@pytest.mark.parametrize("exposure", EXPOSURES)
@pytest.mark.parametrize("key", SHARE_KEYS)
def test_each_source_gives_valid_statistics_with_haze(key, exposure, image_directory, tmp_path):
    recipe = replace(SHORT_RECIPE, exposure=exposure, **dict.fromkeys(SHARE_KEYS, 0) | {key: 1})
    pair_directories = [write_pairs(tmp_path, ["site"])] if key in SHARE_KEYS[2:] else []
    real_data, _ = split_real_data(recipe, pair_directories, [])
    sampler = create_sampler(recipe, image_directory, list_labelled_images(image_directory), "cpu", real_data)
    batch = sampler(BatchRng.from_seeds(100, 0), 128)
    mean, low, high, _ = batch.inputs.split(3, 1)
    assert all(values.isfinite().all() for values in batch[:5])
    assert 0 <= low.min() < high.max() <= 1
    assert ((low <= mean + 0.01) & (mean <= high + 0.01)).all()
    assert (batch.hazy[0] - batch.clear[0]).mean((1, 2, 3)).gt(0.01).float().mean() > 0.4
    assert batch.anchor_weights.any() == (key == "terrain_share")
    has_linear_level = (compute_level(batch.hazy) / LINEAR_LEVEL).log2().abs() < 0.25
    assert (has_linear_level.float().mean() > 0.95) == (exposure == "normalised")


def test_mixture_follows_the_shares_and_anchors_only_hazy_windows():
    def create_source(value, share, veil, anchor_weight):
        def sample_windows(rng, window):
            clear = torch.full((3, rng.count, 3, 2, 2), float(value))
            return Batch(clear[0], clear + veil, clear)

        return WeightedSource(sample_windows, share, anchor_weight)

    sources = [create_source(0, 0.5, 1, 3.0), create_source(1, 0.3, 0, 3.0), create_source(2, 0.2, 1, 0.0)]
    batch = MixedSampler(sources)(BatchRng.from_seeds(2000, 0), 16).slice_windows(0, 1000)
    source_indices = batch.inputs[:, 0, 0, 0].long()
    assert (source_indices.bincount() / 1000).tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.05)
    assert torch.equal(batch.clear[0], batch.inputs)
    assert torch.equal(batch.anchor_weights, 3.0 * (source_indices == 0))


def test_cells_of_zero_weight_do_not_count():
    hazy = torch.rand(3, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    clear, weights = hazy.clone(), torch.ones(1, 1, 8, 8)
    clear[..., :2], weights[..., :2] = 0, 0
    identity = torch.tensor([0.0, 0, 0, 1, 1, 1, -3]).view(1, 7, 1, 1).expand(-1, -1, 8, 8)
    batch = Batch(hazy[0], hazy, clear, weights)
    assert compute_window_errors(compute_squared_error(identity, batch), batch) == 0


def test_anchor_penalises_only_a_departure_from_the_start(image_directory):
    recipe = replace(SHORT_RECIPE, **dict.fromkeys(SHARE_KEYS, 0))
    sampler = create_sampler(recipe, image_directory, list_labelled_images(image_directory), "cpu")
    trainer, batch = Trainer(recipe, "cpu"), sampler(BatchRng.from_seeds(8, 0), 64)

    @torch.no_grad()
    def compute_penalty():
        anchored_batch = trainer._add_anchor_field(batch)
        return compute_field_loss(trainer._network, anchored_batch) - compute_field_loss(
            trainer._network, batch
        )

    assert compute_penalty().abs() < 1e-6
    trainer._network.unet.head.bias.data -= 0.1
    assert compute_penalty() > 0.01


@pytest.mark.parametrize("seed", range(4))
def test_training_level_matches_inference(seed):
    mean = 0.01 + 0.02 * np.random.default_rng(seed).random((3, 8, 8), np.float32)
    mean[:, 0, 0] = seed / 3  # a cloud
    _, gain = normalise_exposure(np.concatenate([mean, np.ones_like(mean[:1]), mean, mean]), LINEAR_LEVEL)
    assert gain == pytest.approx(
        LINEAR_LEVEL / float(compute_level(torch.from_numpy(mean)[None, None])), 1e-4
    )


def test_validation_site_is_held_out_of_pairs_and_veils(tmp_path):
    pairs, veils = write_pairs(tmp_path / "pairs", "aabb"), write_pairs(tmp_path / "veils", "abcd")
    training, validation = (
        {pair.hazy.scene for group in split for pair in group}
        for split in split_real_data(SHORT_RECIPE, [pairs], [veils])
    )
    assert (len(training), len(validation), training | validation) == (2, 2, set("abcd"))


def test_mixed_run_resumes_to_identical_weights_unless_its_pairs_change(image_directory, tmp_path):
    pairs = write_pairs(tmp_path / "pairs", "ab")

    def run_training(name, pair_directories=(pairs,), **options):
        output_directory = tmp_path / name
        train_network(
            SHORT_RECIPE,
            image_directory,
            output_directory,
            pair_directories=pair_directories,
            device="cpu",
            **options,
        )
        return read_checkpoint(output_directory / WEIGHTS_FILE)

    def interrupt_training(entry):
        raise KeyboardInterrupt

    config, expected_weights = run_training("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_training("interrupted", log_callback=interrupt_training)
    with pytest.raises(OutputError, match="another recipe or data set"):
        run_training("interrupted", ())
    np.testing.assert_equal(run_training("interrupted")[1], expected_weights)
    assert config.linear_level == LINEAR_LEVEL
    assert "1 real pairs" in config.history[-1]


def test_real_data_that_the_recipe_would_ignore_is_refused(tmp_path):
    with pytest.raises(OptionError, match="--pairs needs"):
        split_real_data(Recipe("aod"), [tmp_path], [])
    with pytest.raises(OptionError, match="--veils needs"):
        split_real_data(replace(SHORT_RECIPE, veil_share=0), [], [tmp_path])


def test_recipe_errors_name_the_shares_and_the_bundled_recipes():
    with pytest.raises(OptionError, match="add up to 1 or less"):
        read_recipe("field-real", ["pair_share=0.9"])
    with pytest.raises(InputError, match=r"one of aod, field, "):
        read_recipe("feild")
