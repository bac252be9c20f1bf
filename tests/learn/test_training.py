import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tsdehaze.core.errors import InputError, ModelError, OptionError, OutputError
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.recipe import Recipe, read_recipe
from tsdehaze.learn.trainer import Trainer
from tsdehaze.learn.training import LOG_FILE, PLOT_FILE, WEIGHTS_FILE, train_network
from tsdehaze.nets.checkpoint import read_checkpoint, read_model_config
from tsdehaze.nets.networks import load_network

MODELS_DIRECTORY = Path(__file__).parents[2] / "models"
SHORT_RUN_OVERRIDES = ["steps=2", "batch=2", "window=64", "validation_windows=2"]
TINY_RECIPE = Recipe(
    "aod", haze="uav", window=16, batch=8, steps=6, rate=3e-3, validate_every=2, validation_windows=8
)


class Interrupted(Exception):
    pass


def interrupt_training(entry):
    raise Interrupted


@pytest.mark.parametrize("path", sorted(MODELS_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_every_recipe_runs(path, image_directory, tmp_path):
    recipe = read_recipe(path, SHORT_RUN_OVERRIDES)
    log_entries = train_network(recipe, image_directory, tmp_path, device="cpu")
    assert {file.name for file in tmp_path.iterdir()} == {WEIGHTS_FILE, LOG_FILE, PLOT_FILE}
    assert json.loads((tmp_path / LOG_FILE).read_text())["records"][-1]["psnr"] == log_entries[-1].psnr > 0
    assert all(weight.isfinite().all() for weight in load_network(tmp_path / WEIGHTS_FILE).parameters())
    history = read_model_config(tmp_path / WEIGHTS_FILE).history
    assert "2 steps of 2 windows" in history[-1]
    assert (len(history) > 1) == bool(recipe.start)


def test_batch_size_grows_as_window_size_shrinks(image_directory, tmp_path, monkeypatch):
    shapes, train_step = set(), Trainer.train_step
    monkeypatch.setattr(
        Trainer,
        "train_step",
        lambda self, batch, *rest: shapes.add(batch.inputs.shape) or train_step(self, batch, *rest),
    )
    train_network(
        replace(TINY_RECIPE, window=32, least_window=16, steps=20, validate_every=20),
        image_directory,
        tmp_path,
        device="cpu",
    )
    assert {(size, count) for count, _, size, _ in shapes} == {(32, 8), (24, 13), (16, 26)}
    assert read_model_config(tmp_path / WEIGHTS_FILE).least_window == 16


@pytest.mark.parametrize(("is_requested", "is_supported"), [(True, True), (True, False), (False, True)])
def test_cpu_bfloat16_requires_native_support(is_requested, is_supported, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": is_supported})
    trainer, dtypes = Trainer(replace(TINY_RECIPE, half_on_cpu=is_requested), "cpu"), set()
    conv = next(module for module in trainer._network.modules() if isinstance(module, torch.nn.Conv2d))
    conv.register_forward_hook(lambda module, inputs, result: dtypes.add(result.dtype))
    pixels = torch.rand(1, 3, 8, 8)
    trainer.train_step(Batch(pixels, pixels[None], pixels[None]), 0, 0)
    assert dtypes == {torch.bfloat16 if is_requested and is_supported else torch.float32}


def test_network_learns_from_pairs(image_directory, tmp_path):
    for name, haze in (("clear", lambda level: level), ("hazy", lambda level: 128 + level // 2)):
        (tmp_path / name).mkdir()
        for path in image_directory.glob("*.png"):
            with Image.open(path) as image:
                image.point(haze).save(tmp_path / name / path.name)
    log_entries = train_network(
        replace(TINY_RECIPE, samples="pairs", steps=60, rate=0.02), tmp_path, tmp_path / "run", device="cpu"
    )
    assert log_entries[-1].psnr > max(log_entries[0].psnr + 8, 22)
    (tmp_path / "clear" / "tile0.png").unlink()
    with pytest.raises(InputError, match=r"no image matching .*tile0"):
        train_network(replace(TINY_RECIPE, samples="pairs"), tmp_path, tmp_path / "again", device="cpu")


@pytest.mark.parametrize(
    "overrides",
    [
        {"architecture": "kcnn", "optimiser": "sgd"},
        {"architecture": "msga", "optimiser": "muon", "options": {"widths": [16, 16]}, "average_steps": 5},
    ],
)
def test_interrupted_run_resumes_to_identical_weights(overrides, image_directory, tmp_path):
    recipe = replace(TINY_RECIPE, **overrides)
    train_network(recipe, image_directory, tmp_path / "uninterrupted", device="cpu")
    with pytest.raises(Interrupted):
        train_network(
            recipe, image_directory, tmp_path / "interrupted", device="cpu", log_callback=interrupt_training
        )
    with pytest.raises(OutputError, match="another recipe"):
        train_network(replace(recipe, seed=1), image_directory, tmp_path / "interrupted", device="cpu")
    resumed_entries = []
    train_network(
        recipe, image_directory, tmp_path / "interrupted", device="cpu", log_callback=resumed_entries.append
    )
    assert [entry.step for entry in resumed_entries] == [4, 6]
    np.testing.assert_equal(
        *(read_checkpoint(tmp_path / run / WEIGHTS_FILE)[1] for run in ("uninterrupted", "interrupted"))
    )


def test_run_with_decay_steps_is_a_prefix_of_the_longer_run(image_directory, tmp_path):
    with pytest.raises(Interrupted):
        train_network(
            TINY_RECIPE, image_directory, tmp_path / "long", device="cpu", log_callback=interrupt_training
        )
    train_network(
        replace(TINY_RECIPE, steps=2, decay_steps=6), image_directory, tmp_path / "short", device="cpu"
    )
    np.testing.assert_equal(*(read_checkpoint(tmp_path / run / WEIGHTS_FILE)[1] for run in ("long", "short")))


def test_time_budget_ends_the_run_and_finished_run_is_kept(image_directory, tmp_path):
    assert (
        train_network(
            replace(TINY_RECIPE, steps=10**9, seconds=1e-9), image_directory, tmp_path, device="cpu"
        )[-1].step
        < 100
    )
    with pytest.raises(OutputError, match="--overwrite"):
        train_network(TINY_RECIPE, image_directory, tmp_path, device="cpu")
    assert train_network(TINY_RECIPE, image_directory, tmp_path, device="cpu", overwrite=True)[-1].step == 6


def test_start_checkpoint_of_other_architecture_is_refused(image_directory, tmp_path):
    with pytest.raises(ModelError, match="kcnn does not match architecture"):
        train_network(replace(TINY_RECIPE, start="kcnn"), image_directory, tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("stesp=3", "no key 'stesp'"),
        ("steps=many", "steps must be of type int"),
        ("batch=0", "1 or more"),
        ("rate=-1", "0 or more"),
        ("window=100", "multiple of 8"),
        ("samples=cells", "samples must be one of"),
        ("loss=field", "loss must be one of"),
        ("format_version=2", "format_version"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_invalid_recipe_error_names_cause(change, message):
    with pytest.raises(OptionError, match=message):
        read_recipe(MODELS_DIRECTORY / "aod.toml", [change])


def test_training_needs_only_torch_numpy_and_pillow(image_directory, tmp_path):
    blocked_modules = ["rasterio", "cv2", "click", "rich", "safetensors", "onnxruntime", "tifffile", "pyproj"]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); "
    code += "from tsdehaze.learn.__main__ import main; main()"
    overrides = [f"--set={change}" for change in SHORT_RUN_OVERRIDES]
    arguments = [MODELS_DIRECTORY / "field.toml", "--data", image_directory, "--out", tmp_path, *overrides]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)
    assert read_model_config(tmp_path / WEIGHTS_FILE).max_scale == 16
