"""Fill values that a file does not declare."""

import numpy as np
import pytest
import rasterio

from tests.rasters import compute_abs_difference, make_hazy_image, read_pixels, read_valid_mask, write_raster
from tsdehaze import dehaze_batch, inspect_file

VALID = np.add.outer(np.arange(128), np.arange(128)) > 60


def make_filled_image(dtype, fill_value, factor=12):
    return np.where(VALID, make_hazy_image(128) * float(factor), fill_value).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "fill_value", "factor"),
    [
        ("int16", -9999, 12),
        ("int16", -32768, 12),
        ("int16", 32767, 12),
        ("int16", -1, 12),
        ("int32", -999, 12),
        ("uint16", 65535, 12),
        ("float32", -9999, 1 / 700),
        ("float32", -1, 1 / 700),
        ("float32", 65535, 1 / 700),
        ("float32", float(np.finfo(np.float32).min), 1 / 700),
        ("float32", float(np.float32(9.96921e36)), 1 / 700),
        ("float64", float(np.finfo(np.float64).min), 1 / 700),
    ],
)
def test_undeclared_fill_gives_the_result_of_nodata(dehaze, dtype, fill_value, factor):
    pixels = make_filled_image(dtype, fill_value, factor)
    output = dehaze(pixels)
    assert (read_pixels(output) == read_pixels(dehaze(pixels, nodata=fill_value))).all()
    assert (read_pixels(output)[:, ~VALID] == fill_value).all()
    assert (read_valid_mask(dehaze(pixels, rgb8=True)) == VALID).all()


def test_fill_is_invalid_beside_another_nodata_value(dehaze):
    pixels = make_filled_image("int16", -9999)
    assert (read_pixels(dehaze(pixels, {"nodata": 0})) == read_pixels(dehaze(pixels, nodata=-9999))).all()


def test_fill_outside_the_sampled_windows_is_preserved(dehaze):
    pixels = make_hazy_image(1100)[:1].astype(np.int16) * 12
    pixels[:, 140:230] = -9999
    assert (read_pixels(dehaze(pixels)) == read_pixels(dehaze(pixels, nodata=-9999))).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("uint16", 0, 65535), ("int16", -32768, 32767), ("float32", -1, 1)]
)
def test_clipped_imagery_is_not_fill(tmp_path, dtype, low, high):
    values = np.interp(make_hazy_image(128)[[0, 0, 0]], (100, 170), (low, high))
    assert inspect_file(write_raster(tmp_path / "in.tif", values.astype(dtype))).valid_share == 1


def test_float_reflectance_with_few_levels_matches_its_noisy_copy(dehaze):
    pixels = make_hazy_image(128) * np.float32(0.0014)
    noisy = pixels + np.random.default_rng(0).normal(0, 1e-5, pixels.shape).astype(np.float32)
    assert compute_abs_difference(read_pixels(dehaze(pixels)), read_pixels(dehaze(noisy))).max() < 1e-3
    assert (
        compute_abs_difference(
            read_pixels(dehaze(pixels, rgb8=True)), read_pixels(dehaze(noisy, rgb8=True))
        ).max()
        <= 1
    )


def test_inferred_nodata_is_declared_in_the_output(dehaze):
    with rasterio.open(dehaze(make_filled_image("int16", -9999))) as dataset:
        assert dataset.nodata == -9999


def test_batch_replaces_a_version_1_range_that_starts_at_the_fill_value(dehaze, tmp_path):
    source = write_raster(tmp_path / "inputs" / "a.tif", make_filled_image("int16", -9999))
    dehaze_batch(source.parent, output_directory := tmp_path / "outputs")
    (range_path,) = output_directory.rglob("tone-*.json")
    range_path.write_text('{"version": 1, "black": -9999, "white": 17779, "saturates": false}')
    (output_directory / "a.tif").unlink()
    dehaze_batch(source.parent, output_directory)
    assert (read_pixels(output_directory / "a.tif") == read_pixels(dehaze(source, nodata=-9999))).all()
