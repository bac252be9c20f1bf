import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from click.testing import CliRunner
from PIL import Image

from tests.rasters import make_clear_image, make_hazy_image, write_raster
from tsdehaze import dehaze_array
from tsdehaze.cli.main import main
from tsdehaze.learn.data.dataset import read_rgb
from tsdehaze.nets.bundled import get_checkpoint_path, list_bundled_models
from tsdehaze.nets.networks import load_network


def run_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def write_scene(path, height=128, width=160, seed=0, dtype="uint8", nodata_size=0):
    patches = np.random.default_rng(seed).integers(1, 200, (3, height // 4, width // 4))
    pixels = patches.repeat(4, 1).repeat(4, 2).astype(dtype)
    pixels[:, :nodata_size, :nodata_size] = 0
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 500_000, 0, -2, 5_000_000)}
    with rasterio.open(
        path, "w", "GTiff", width, height, 3, dtype=dtype, nodata=0, photometric="RGB", **georeference
    ) as file:
        file.write(pixels)
    return pixels


def read_manifest(directory):
    return list(csv.DictReader((directory / "manifest.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pairs")
    write_scene(directory / "town.tif")
    run_cli(
        "synth",
        directory / "town.tif",
        "--out",
        directory / "set",
        "--protocol=uav",
        "--size=64",
        "--terrain=city",
    )
    return directory / "set" / "train"


def test_models_lists_and_describes():
    assert [line.split()[0] for line in run_cli("models").splitlines()] == list_bundled_models()
    (metadata,) = json.loads(run_cli("models", "--json", "--model", get_checkpoint_path("field")))["models"]
    assert (metadata["kind"], metadata["max_scale"]) == ("field", 16)


def test_k_map_matches_network_across_chunks(tmp_path):
    pixels = write_scene(tmp_path / "hazy.tif", 24, 600, nodata_size=4)
    run_cli("models", "k-map", tmp_path / "hazy.tif", "--out", tmp_path / "k.tif")
    with torch.no_grad():
        expected = (
            load_network(get_checkpoint_path("kcnn"))
            .estimate_maps(torch.tensor(pixels)[None] / 255)[-1][0]
            .numpy()
        )
    expected[:, :4, :4] = np.nan
    with rasterio.open(tmp_path / "k.tif") as file:
        np.testing.assert_allclose(file.read(), expected, atol=1e-4)
        assert file.res == (2, 2)
    error_message = run_cli(
        "models", "k-map", tmp_path / "hazy.tif", "--out", tmp_path / "x.tif", "--model=aod", status=1
    )
    assert "does not estimate K(x)" in error_message


def test_synth_halves_resolution_per_level(pairs):
    assert sorted(row["gsd_m"] for row in read_manifest(pairs)) == ["2", "2", "2", "2", "4"]
    scene = read_rgb(pairs.parents[1] / "town.tif")
    np.testing.assert_array_equal(read_rgb(pairs / "clear" / "town_0_64_0_uav0.png"), scene[:, 64:, :64])
    np.testing.assert_array_equal(read_rgb(pairs / "clear" / "town_1_0_0_uav0.png"), scene[:, ::2, :128:2])


def test_synth_splits_by_scene_skips_nodata_and_is_deterministic(tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(2):
        write_scene(tmp_path / "in" / f"scene{seed}.tif", 64, 128, seed, nodata_size=4)
    command = ["synth", tmp_path / "in", "--protocol=dmrsi", "--size=64", "--out", tmp_path / "set"]
    run_cli(*command)
    train, test = read_manifest(tmp_path / "set" / "train"), read_manifest(tmp_path / "set" / "test")
    assert [row["haze"] for row in train] == 5 * ["mist"] + 5 * ["hazy"]
    assert [row["haze"] for row in test] == 5 * ["mist"] + ["hazy"]
    assert train[0]["scene"] != test[0]["scene"]
    sample = tmp_path / "set" / "test" / test[0]["file"]
    original_bytes = sample.read_bytes()
    assert "--overwrite" in run_cli(*command, status=1)
    run_cli(*command, "--overwrite")
    assert sample.read_bytes() == original_bytes
    (tmp_path / "set" / "synth.json").write_text('{"format_version": 2}')
    assert "later version" in run_cli(*command, "--overwrite", status=1)
    assert "not a set" in run_cli(*command[:-1], tmp_path / "in", "--overwrite", status=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "set"]


def test_synth_refuses_16_bit_input_without_writing(tmp_path):
    write_scene(tmp_path / "wide.tif", dtype="uint16")
    assert "not 8-bit" in run_cli("synth", tmp_path / "wide.tif", "--out", tmp_path / "set", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["wide.tif"]


def test_synth_mosaic_keeps_georeference_and_mask(tmp_path):
    clear = write_scene(tmp_path / "clear.tif", 300, 200, nodata_size=20)
    command = ["synth", tmp_path / "clear.tif", "--mosaic=smooth", "--out"]
    run_cli(*command, tmp_path / "hazy.tif")
    with rasterio.open(tmp_path / "hazy.tif") as file, rasterio.open(tmp_path / "clear.tif") as original:
        assert (file.crs, file.transform) == (original.crs, original.transform)
        np.testing.assert_array_equal(file.dataset_mask(), original.dataset_mask())
        dark = (clear > 0) & (clear < 100)
        transmission = (204.0 - file.read()[dark]) / (204.0 - clear[dark])
    assert 0.39 < transmission.min() < 0.5
    assert 0.75 < transmission.max() < 0.86
    assert "would replace the input" in run_cli(*command, tmp_path / "clear.tif", "--overwrite", status=1)
    assert "--size is for sets" in run_cli(*command, tmp_path / "other.tif", "--size=64", status=2)


def test_trained_model_can_be_scored(pairs, tmp_path):
    recipe = Path(__file__).parents[2] / "models" / "aod.toml"
    weights = run_cli(
        "train", recipe, "--data", pairs, "--out", tmp_path, "--set=samples=pairs", "--set=steps=2"
    )
    scores = json.loads(run_cli("eval", pairs, "--model", weights.strip(), "--every=3", "--format=json"))[
        "scores"
    ]
    assert [(score["method"], score["images"]) for score in scores] == [("input", 2), (weights.strip(), 2)]


def test_eval_scores_models_and_other_tools_results(pairs, tmp_path):
    shutil.copytree(pairs / "clear", tmp_path / "perfect")
    command = [
        "eval",
        pairs,
        "--model=field",
        "--results",
        tmp_path / "perfect",
        "--by=terrain",
        "--format=csv",
    ]
    run_cli(*command, "--out", tmp_path / "scores.csv", "--sheet", tmp_path / "sheet.png")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["group"] for row in rows] == 3 * ["all"] + 3 * ["city"]
    hazy, field, perfect = (float(row["psnr"]) for row in rows[:3])
    assert hazy < field < perfect == 50
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert (sheet.width // 256, sheet.height // 256) == (4, 5)
    assert "--overwrite" in run_cli(*command, "--out", tmp_path / "scores.csv", status=1)
    Image.new("RGB", (20, 20)).save(next((tmp_path / "perfect").iterdir()))
    assert "but its input has shape" in run_cli(*command, status=1)


def test_eval_without_references_and_on_clear_images(pairs):
    hazy, dehazed = json.loads(run_cli("eval", pairs / "hazy", "--format=json"))["scores"]
    assert dehazed["values"]["mean_gradient"] > hazy["values"]["mean_gradient"]
    assert "50.00" in run_cli("eval", pairs / "clear", "--clear").splitlines()[2]


@pytest.mark.parametrize(
    ("masked_directory", "data_directory"), [("hazy", ""), ("clear", ""), ("hazy", "hazy")]
)
def test_eval_of_image_with_nodata_equals_eval_of_its_valid_crop(tmp_path, masked_directory, data_directory):
    clear = make_clear_image(48, 64).clip(1, 200)
    for name, pixels in {"clear": clear, "hazy": clear // 2 + 100, "results": clear + 9}.items():
        write_raster(tmp_path / "cropped" / name / "a.tif", pixels[..., :40])
        valid = (np.arange(64) < 40) | (name != masked_directory)
        write_raster(tmp_path / "masked" / name / "a.tif", pixels * valid, nodata=0)
        write_raster(tmp_path / "masked" / name / "empty.tif", pixels * (name != masked_directory), nodata=0)
    expected, actual = (
        json.loads(run_cli("eval", root / data_directory, "--results", root / "results", "--format=json"))[
            "scores"
        ]
        for root in (tmp_path / "cropped", tmp_path / "masked")
    )
    assert [score["images"] for score in actual] == [1, 1]
    assert [score["values"] for score in actual] == [
        pytest.approx(score["values"], rel=1e-4) for score in expected
    ]


def test_eval_passes_validity_mask_to_model(tmp_path):
    valid = np.broadcast_to(np.arange(128) < 70, (128, 128))
    hazy = make_hazy_image(128) * valid
    write_raster(tmp_path / "hazy" / "a.tif", hazy, nodata=0, crs=None)
    write_raster(tmp_path / "clear" / "a.tif", dehaze_array(hazy, valid=valid))
    input_score, model_score = json.loads(run_cli("eval", tmp_path, "--format=json"))["scores"]
    assert input_score["values"]["psnr"] < model_score["values"]["psnr"] == 50
    write_raster(tmp_path / "hazy" / "a.tif", 0 * hazy, nodata=0)
    assert "enough valid pixels" in run_cli("eval", tmp_path, status=1)


def test_scoring_needs_no_torch(pairs):
    code = "import sys; sys.modules['torch'] = None; from tsdehaze.cli.main import main; main()"
    arguments = [sys.executable, "-c", code, "eval", pairs, "--device=cpu"]
    assert "field" in subprocess.run(arguments, check=True, capture_output=True, text=True).stdout
