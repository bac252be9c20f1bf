"""`synth --reference` and `eval --agreement`."""

import csv
import json

import numpy as np
import pytest

from tests.cli.test_learning_commands import run_cli
from tests.rasters import add_haze, make_clear_image, make_offset_profile, write_raster
from tsdehaze import dehaze_array
from tsdehaze.learn.data.dataset import read_rgb
from tsdehaze.metrics.agreement import compute_agreement
from tsdehaze.metrics.psnr import compute_psnr

CLEAR = make_clear_image(96, 200).clip(1, 200)
HAZY = add_haze(CLEAR)


def read_tiles(directory):
    """Return {(top, left): (hazy, clear)}."""
    return {
        tuple(map(int, path.stem.split("_")[-2:])): (
            read_rgb(path),
            read_rgb(directory / "clear" / path.name),
        )
        for path in (directory / "hazy").iterdir()
    }


def cut_pairs(directory, *options, status=0):
    arguments = [directory / "hazy.tif", "--reference", directory / "clear.tif", "--out", directory / "set"]
    return run_cli("synth", *arguments, *options, status=status)


@pytest.mark.parametrize(("dtype", "factor"), [("uint8", 1), ("int16", 12), ("float32", 1 / 1024)])
def test_pairs_cover_the_overlap_and_splits_share_no_ground(tmp_path, dtype, factor):
    write_raster(tmp_path / "clear.tif", (CLEAR.astype(float) * factor).astype(dtype))
    hazy = (HAZY[:, 16:, 40:].astype(float) * factor).astype(dtype)
    write_raster(tmp_path / "hazy.tif", hazy, **make_offset_profile(16, 40))
    cut_pairs(tmp_path, "--size=64", "--test-share=0.25", f"--range=0,{255 * factor}")
    for split, expected_columns in (("train", slice(40, 160)), ("test", slice(160, 200))):
        is_covered, expected = np.zeros((2, 96, 200), bool)
        for (top, left), (hazy, clear) in read_tiles(tmp_path / "set" / split).items():
            index = slice(top, top + hazy.shape[1]), slice(left, left + hazy.shape[2])
            np.testing.assert_array_equal(hazy, HAZY[:, *index])
            np.testing.assert_array_equal(clear, CLEAR[:, *index])
            is_covered[index] = True
        expected[16:, expected_columns] = True
        np.testing.assert_array_equal(is_covered, expected)
    rows = csv.DictReader((tmp_path / "set/train/manifest.csv").read_text().splitlines())
    assert {(row["scene"], row["haze"]) for row in rows} == {("clear", "real")}


def test_declared_offset_is_removed_and_both_sides_share_one_range(tmp_path):
    def declare_units(offset):
        def set_units(dataset):
            dataset.scales, dataset.offsets = [1e-4] * 3, [offset] * 3

        return set_units

    write_raster(tmp_path / "clear.tif", CLEAR.astype(np.uint16) * 10, edit=declare_units(0))
    write_raster(tmp_path / "hazy.tif", CLEAR.astype(np.uint16) * 10 + 1000, edit=declare_units(-0.1))
    cut_pairs(tmp_path, "--test-share=0")
    ((hazy, clear),) = read_tiles(tmp_path / "set/train").values()
    assert compute_psnr(hazy, clear) == 50
    assert 0 < (clear == 255).mean() < 0.01


def test_tiles_with_nodata_are_skipped(tmp_path):
    write_raster(tmp_path / "clear.tif", CLEAR)
    write_raster(tmp_path / "hazy.tif", HAZY * (np.arange(200) != 150), nodata=0)
    cut_pairs(tmp_path, "--size=100", "--test-share=0")
    assert list(read_tiles(tmp_path / "set/train")) == [(0, 0)]
    assert "lower --size" in cut_pairs(tmp_path, "--test-share=0", "--overwrite", status=1)


@pytest.mark.parametrize(
    ("hazy", "profile", "options", "status", "message"),
    [
        (HAZY, make_offset_profile(0, 500), [], 1, "does not overlap"),
        (HAZY[:, :50], {"crs": None}, [], 1, "has no CRS"),
        (HAZY.astype(np.uint16) * 257, {}, [], 1, "not in the same units"),
        (HAZY, {}, ["--protocol=uav"], 2, "--protocol is for synthetic haze"),
        (HAZY, {}, ["--range=9,3"], 2, "black below its white"),
    ],
)
def test_invalid_dates_are_refused_without_writing(tmp_path, hazy, profile, options, status, message):
    write_raster(tmp_path / "clear.tif", CLEAR)
    write_raster(tmp_path / "hazy.tif", hazy, **profile)
    assert message in " ".join(cut_pairs(tmp_path, *options, status=status).split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clear.tif", "hazy.tif"]


def test_cut_pairs_train_an_installed_recipe(tmp_path):
    write_raster(tmp_path / "clear.tif", CLEAR)
    write_raster(tmp_path / "hazy.tif", HAZY)
    cut_pairs(tmp_path)
    pairs, overrides = tmp_path / "set/train", ["--set=steps=1", "--set=batch=8", "--set=window=64"]
    arguments = ["--data", pairs / "clear", "--pairs", pairs, "--veils", pairs, "--out", tmp_path / "run"]
    weights = run_cli("train", "field-real", *arguments, *overrides).strip()
    assert "2 real pairs" in run_cli("models", "--model", weights)


def test_agreement_compares_both_dates_dehazed(tmp_path):
    other_date = add_haze(CLEAR, 0.75)
    write_raster(tmp_path / "hazy/a.tif", HAZY, crs=None)
    write_raster(tmp_path / "clear/a.tif", other_date, crs=None)
    output = run_cli("eval", tmp_path, "--agreement", "--by=scene", "--format=json")
    input_values, model_values = (score["values"] for score in json.loads(output)["scores"][:2])
    assert input_values["agreement"] == input_values["psnr"]
    assert model_values["agreement"] == pytest.approx(
        compute_psnr(dehaze_array(HAZY), dehaze_array(other_date))
    )
    assert model_values["agreement_snr"] > input_values["agreement_snr"] + 3
    assert "directory of pairs" in run_cli("eval", tmp_path / "hazy", "--agreement", status=2)


def test_agreement_snr_does_not_reward_darkening():
    valid = np.ones(CLEAR.shape[1:], bool)
    original, darkened = (compute_agreement(HAZY // divisor, CLEAR // divisor, valid) for divisor in (1, 2))
    assert darkened["agreement"] == pytest.approx(original["agreement"] + 6, abs=0.1)
    assert darkened["agreement_snr"] == pytest.approx(original["agreement_snr"], abs=0.1)
