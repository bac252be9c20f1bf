"""The display curve and the grade."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.products import make_reflectance
from tests.rasters import (
    add_haze,
    compute_abs_difference,
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    write_raster,
)
from tsdehaze import dehaze_array, dehaze_batch, dehaze_file, inspect_file
from tsdehaze.core.errors import OptionError
from tsdehaze.raster.display_curve import DisplayCurve
from tsdehaze.raster.grade import LUMA_WEIGHTS, Grade
from tsdehaze.raster.value_range import ValueRange

RAMP = np.tile(np.arange(8, 248, dtype=np.uint8), (3, 16, 1))
GRADES = st.builds(
    Grade,
    exposure=st.floats(-2, 2),
    gamma=st.floats(0.5, 2),
    contrast=st.integers(-10, 10),
    bias=st.floats(0.2, 0.8),
    saturation=st.floats(0, 2),
)
DARK_UNDER_HAZE = add_haze((make_clear_image(192) * 0.55).astype(np.uint8), 0.7, 0.6)


def compute_median_luma(pixels):
    return np.median(np.tensordot(LUMA_WEIGHTS, pixels[:3], 1))


def apply_sigmoid(values, contrast, bias):
    low, high, middle = (1 / (1 + np.exp(contrast * (bias - value))) for value in (0, 1, values))
    return (middle - low) / (high - low)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gamma": 1.6}, (RAMP / 255) ** (1 / 1.6)),
        ({"contrast": 5}, apply_sigmoid(RAMP / 255, 5, 0.5)),
        ({"contrast": (8, 0.3)}, apply_sigmoid(RAMP / 255, 8, 0.3)),
        ({"exposure": -1}, RAMP / 255 * 0.5 ** (1 / 2.2)),
        ({"white_balance": (1, 0.8, 0.5)}, RAMP / 255 * np.reshape([1, 0.8, 0.5], (3, 1, 1)) ** (1 / 2.2)),
    ],
)
def test_each_control_follows_its_formula(options, expected):
    assert np.abs(dehaze_array(RAMP, strength=0, **options) - expected * 255).max() <= 0.55


def test_zero_saturation_gives_the_luma():
    image = make_clear_image(32)
    luma = np.tensordot(LUMA_WEIGHTS, image, 1)
    assert np.abs(dehaze_array(image, strength=0, saturation=0) - luma).max() <= 0.55


def test_positive_exposure_doubles_shadows_and_rolls_off_highlights():
    graded = dehaze_array(RAMP, strength=0, exposure=1)
    assert graded[0, 0, 42] == pytest.approx(50 * 2 ** (1 / 2.2), abs=1)
    assert graded.max() < 255


@given(GRADES)
def test_grade_is_monotonic_on_grey_and_its_fast_path_agrees(grade):
    values = np.linspace(0, 255, 600, dtype=np.float32)[None, :, None].repeat(3, axis=2)
    exact = grade.apply_to(values, ValueRange(), None)
    assert np.diff(exact, axis=1).min() > -0.01
    assert np.abs(grade.apply_to_uint8(values) - exact)[:, 8:-8].max() <= 0.75


@given(GRADES)
def test_grade_of_reflectance_is_monotonic_and_keeps_black(grade):
    values = np.arange(1000, 14_000, 20, dtype=np.float32)[None, :, None].repeat(3, axis=2)
    graded = grade.apply_to(values, ValueRange(1000, 3000, saturates=False), DisplayCurve(1e-4, 1000))
    assert np.diff(graded, axis=1).min() > -0.5
    assert graded[0, 0].tolist() == [1000] * 3


def test_neutral_values_change_nothing():
    hazy = make_hazy_image(96)
    neutral = {"exposure": 0, "gamma": 1, "contrast": 0, "saturation": 1, "white_balance": (1, 1, 1)}
    assert (dehaze_array(hazy, **neutral) == dehaze_array(hazy)).all()


def test_grade_is_applied_before_rounding():
    hazy = make_hazy_image(96)
    graded = dehaze_array(hazy, gamma=2.5)
    second_pass = dehaze_array(dehaze_array(hazy), strength=0, gamma=2.5)
    assert compute_abs_difference(graded, second_pass).mean() < 1
    assert len(np.unique(graded)) > 1.1 * len(np.unique(second_pass))


def test_strength_extrapolates_the_correction():
    hazy = make_hazy_image(96)
    full, extra = (dehaze_array(hazy, strength=strength).astype(float) for strength in (1, 1.5))
    assert np.abs((hazy + 1.5 * (full - hazy)).clip(0, 255) - extra).max() <= 1.3


def test_grade_keeps_nodata_and_other_bands(tmp_path):
    pixels = np.concatenate([make_hazy_image(64), make_clear_image(64)[:1]])
    pixels[:, :8] = 0
    source = write_raster(tmp_path / "in.tif", pixels, nodata=0, roles=["red", "green", "blue", "undefined"])
    dehaze_file(source, tmp_path / "out.tif", exposure=-5, gamma=0.3)
    graded = read_pixels(tmp_path / "out.tif")
    assert (graded[3] == pixels[3]).all()
    assert (graded[:3] == (pixels[:3] > 0)).all()


@pytest.mark.parametrize(("dtype", "scale"), [("int16", 1e4), ("uint16", 1e4), ("float32", 1)])
def test_reflectance_gets_one_curve_and_an_explicit_range_stays_linear(dtype, scale, tmp_path):
    pixels = (make_reflectance() * scale).astype(dtype)
    source = write_raster(tmp_path / "in.tif", pixels)
    dehaze_file(source, tmp_path / "curve.tif", rgb8=True, strength=0)
    expected = DisplayCurve(1 / scale).encode_values(pixels) * 255
    assert np.abs(read_pixels(tmp_path / "curve.tif")[:3] - expected).max() <= 0.501
    dehaze_file(source, tmp_path / "linear.tif", rgb8=True, strength=0, range=(0, 0.3 * scale))
    assert np.abs(read_pixels(tmp_path / "linear.tif")[:3] - pixels / (0.3 * scale) * 255).max() <= 0.501


def test_display_imagery_in_a_wide_type_gets_no_curve(tmp_path):
    image = make_clear_image(64)
    source = write_raster(tmp_path / "in.tif", image.astype(np.uint16) * 257)
    dehaze_file(source, tmp_path / "out.tif", rgb8=True, strength=0)
    assert (read_pixels(tmp_path / "out.tif") == image).all()


def test_automatic_exposure_lifts_only_a_dark_result():
    assert compute_median_luma(dehaze_array(DARK_UNDER_HAZE)) < 75
    assert 84 <= compute_median_luma(dehaze_array(DARK_UNDER_HAZE, exposure="auto")) <= 115
    bright = dehaze_array(make_clear_image(96), strength=0, gamma=1.3)
    assert compute_abs_difference(dehaze_array(bright, exposure="auto"), dehaze_array(bright)).max() <= 2


def test_archive_keeps_one_automatic_exposure_when_it_grows(tmp_path):
    write_raster(tmp_path / "in/a.tif", DARK_UNDER_HAZE)
    dehaze_batch(tmp_path / "in", tmp_path / "out", exposure="auto")
    write_raster(tmp_path / "in/b.tif", make_hazy_image(96), **make_offset_profile(0, 200_000))
    results = dehaze_batch(
        tmp_path / "in", tmp_path / "out", exposure="auto", report=tmp_path / "report.json"
    )
    assert [result.status for result in results] == ["skipped", "done"]
    exposure = json.loads((tmp_path / "report.json").read_text())["settings"]["exposure"]
    assert exposure == inspect_file(tmp_path / "in/a.tif", exposure="auto").exposure > 0.5


def test_preview_of_inspect_shows_the_look_of_a_run(tmp_path, cli, monkeypatch):
    source, pages = write_raster(tmp_path / "in.tif", DARK_UNDER_HAZE), []
    monkeypatch.setattr("tsdehaze.jobs.inspection.write_page", lambda *arguments: pages.append(arguments[3]))
    look = (
        "--exposure auto --gamma 1.1 --contrast 3,0.4 --saturation 1.2 --white-balance 1.1,1,1 --strength 1.1"
    )
    cli("inspect", source, "--preview", tmp_path / "look.html", *look.split())
    cli("run", source, "--out", tmp_path / "out.tif", *look.split())
    assert (pages[0].overview.after[..., :3].transpose(2, 0, 1) == read_pixels(tmp_path / "out.tif")).all()


@pytest.mark.parametrize(
    "options",
    [
        {"exposure": "bright"},
        {"exposure": float("nan")},
        {"gamma": 0},
        {"contrast": (3, 2)},
        {"saturation": -1},
        {"white_balance": (1, 1)},
        {"strength": 1.6},
    ],
)
def test_invalid_values_are_rejected(options):
    with pytest.raises(OptionError, match=f"--{next(iter(options)).replace('_', '-')}"):
        dehaze_array(RAMP, **options)
