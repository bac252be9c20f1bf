"""The default model on linear reflectance."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio

from tests.rasters import compute_abs_difference, make_clear_image, make_smooth_noise, write_raster
from tsdehaze import dehaze_array, dehaze_file
from tsdehaze.dehaze.estimation.exposure import is_linear_data
from tsdehaze.nets.bundled import get_checkpoint_path
from tsdehaze.nets.registry import load_model
from tsdehaze.raster.profile import Band, Calibration, RasterProfile
from tsdehaze.raster.value_range import ValueRange

CLEAR = 180 + 1300 * (make_clear_image(256) / 255) ** 1.5  # reflectance x 10,000
DEPTH = 0.5 + 0.15 * make_smooth_noise(256, 256, 128, np.random.default_rng(0))
TRANSMISSION = np.exp(-DEPTH * np.array([0.8, 1, 1.2])[:, None, None])
SMOKY = (CLEAR * TRANSMISSION + 2800 * (1 - TRANSMISSION)).round().astype(np.uint16)


def dehaze_satellite_array(array, **options):
    return dehaze_array(array, resolution=10, **options)


def test_default_model_uses_its_variant_for_linear_data_only():
    np.testing.assert_array_equal(
        dehaze_satellite_array(SMOKY), dehaze_satellite_array(SMOKY, model="field-real")
    )
    display, path = (SMOKY // 12).astype(np.uint8), str(get_checkpoint_path("field"))
    np.testing.assert_array_equal(
        dehaze_satellite_array(display), dehaze_satellite_array(display, model=path)
    )
    assert (dehaze_satellite_array(SMOKY) != dehaze_satellite_array(SMOKY, model=path)).any()


def test_display_imagery_of_12_bits_and_unknown_resolution_keeps_the_display_weights():
    hazy = (make_clear_image(256) * 16.0 * TRANSMISSION + 3264 * (1 - TRANSMISSION)).round().astype(np.uint16)
    path = str(get_checkpoint_path("field"))
    np.testing.assert_array_equal(dehaze_array(hazy), dehaze_array(hazy, model=path))


def test_display_imagery_of_12_bits_is_dehazed_when_it_is_taken_for_linear_data():
    clear = make_clear_image(256) * 16.0
    hazy = (clear * TRANSMISSION[1] + 3264 * (1 - TRANSMISSION[1])).round().astype(np.uint16)
    assert compute_abs_difference(dehaze_satellite_array(hazy), clear).mean() < 0.25 * (hazy - clear).mean()


def test_dense_smoke_is_removed_although_it_leaves_little_texture():
    hazy = (CLEAR * 0.2 + np.array([1700, 1900, 2200])[:, None, None]).round().astype(np.int16)
    assert compute_abs_difference(dehaze_satellite_array(hazy), CLEAR).mean() < 0.25 * (hazy - CLEAR).mean()


def test_tags_name_the_weights_that_ran(tmp_path):
    dehaze_file(write_raster(tmp_path / "in.tif", SMOKY), tmp_path / "out.tif", range=(0, 3000))
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.tags()["TSDEHAZE_WEIGHTS"] == load_model("field-real").digest


@pytest.mark.parametrize("white", [900, 3000, 4095, 10_000])
def test_result_does_not_depend_on_the_white_of_the_range(white):
    assert (
        compute_abs_difference(
            dehaze_satellite_array(SMOKY, range=(0, white)), dehaze_satellite_array(SMOKY)
        ).max()
        <= 1
    )


def test_blue_smoke_and_most_of_its_cast_are_removed_and_clear_ground_is_kept():
    residual = (dehaze_satellite_array(SMOKY) - CLEAR).mean((1, 2))
    assert np.abs(residual).max() < 0.2 * (SMOKY - CLEAR).mean()
    assert np.ptp(residual) < 0.4 * np.ptp((SMOKY - CLEAR).mean((1, 2)))
    assert compute_abs_difference(dehaze_satellite_array(CLEAR.astype(np.float32)), CLEAR).mean() < 15


@pytest.mark.parametrize("fill_value", [0.0, -20.0])
def test_black_water_neither_changes_nor_stops_the_correction_of_land(fill_value):
    hazy = np.concatenate([SMOKY, np.random.default_rng(0).normal(fill_value, 3, SMOKY.shape)], 2)
    result = dehaze_satellite_array(hazy.astype(np.float32), range=(0, 3000))
    assert compute_abs_difference(result, hazy)[..., 300:].mean() < 5
    assert compute_abs_difference(result[..., :200], CLEAR[..., :200]).mean() < 0.6 * (SMOKY - CLEAR).mean()


@pytest.mark.parametrize(
    ("dtype", "value_range", "changes", "expected"),
    [
        ("uint8", (0, 200, False), {}, False),
        ("int16", (0, 10_000, True), {}, False),
        ("uint16", (0, 4095, False), {"nbits": 12}, False),
        ("uint16", (0, 4095, False), {}, False),
        ("uint16", (0, 4095, False), {"resolution": 0.5}, False),
        ("uint16", (0, 4095, False), {"resolution": 10}, True),
        ("float32", (0, 1, False), {}, False),
        ("uint16", (500, 9000, False), {}, False),
        ("uint16", (0, 3000, False), {}, True),
        ("int16", (0, 255, False), {}, True),
        ("float32", (-0.01, 0.3, False), {}, True),
        ("uint16", (1000, 4000, False), {"calibration": Calibration(1e-4, 1000)}, True),
        ("uint16", (1000, 4000, False), {"candidate_ranges": (("offset", ValueRange(1000, 2500)),)}, True),
    ],
)
def test_linear_data_are_told_from_display_imagery(dtype, value_range, changes, expected):
    profile = RasterProfile(8, 8, dtype, (Band(),) * 3, (0, 1, 2), value_range=ValueRange(*value_range))
    fields = dict(changes)
    resolution = fields.pop("resolution", None)
    assert is_linear_data(replace(profile, **fields), resolution) == expected
