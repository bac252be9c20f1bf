from dataclasses import replace

import numpy as np
import pytest

from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.profile import Band, RasterProfile
from tsdehaze.raster.rgb8 import Rgb8Raster
from tsdehaze.raster.value_range import ValueRange


def make_row_raster(pixels, dtype, colour=(0, 1, 2), **fields):
    pixels = np.array([pixels], dtype)
    return ArrayRaster(
        RasterProfile(*pixels.shape[:2], dtype, (Band(),) * pixels.shape[2], colour, **fields), pixels
    )


def read_rgb8_row(raster, **options):
    return Rgb8Raster(raster, **options).read(raster.profile.bounds).pixels[0].tolist()


def test_only_colour_bands_are_selected():
    assert read_rgb8_row(make_row_raster([(1, 2, 3, 4)], "uint8", colour=(2, 1, 0))) == [[3, 2, 1]]


def test_grey_fills_three_bands():
    assert read_rgb8_row(make_row_raster([(9,)], "uint8", colour=(0,))) == [[9, 9, 9]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_value_range_is_applied_and_clipped(dtype):
    assert read_rgb8_row(make_row_raster([(5, 30, 200)], dtype, value_range=ValueRange(10, 110))) == [
        [0, 51, 255]
    ]


@pytest.mark.parametrize("nodata", [np.nan, -3.4e38])
def test_invalid_pixels_become_transparent(nodata):
    raster = make_row_raster(
        [(nodata,) * 3, (0, 0.2, 1)], "float32", value_range=ValueRange(0, 1), nodata=nodata
    )
    assert read_rgb8_row(raster) == [[0, 0, 0, 0], [0, 51, 255, 255]]


def test_dark_valid_pixels_stay_opaque():
    raster = make_row_raster([(0, 0, 0), (1, 1, 1)], "uint16", value_range=ValueRange(0, 4095), nodata=0)
    assert [pixel[3] for pixel in read_rgb8_row(raster)] == [0, 255]
    masked = Rgb8Raster(raster, prefer_mask=True)
    assert (masked.profile.has_mask_band, masked.profile.nodata, len(masked.profile.bands)) == (True, None, 3)
    assert masked.read(raster.profile.bounds).valid.tolist() == [[False, True]]


def test_alpha_is_scaled_and_stays_nonzero():
    raster = make_row_raster(
        [(0, 0, 0, alpha) for alpha in (0, 1, 257 * 100, 65535)], "uint16", alpha_band=3, opaque_alpha=65535
    )
    assert [pixel[3] for pixel in read_rgb8_row(raster)] == [0, 1, 100, 255]
    assert read_rgb8_row(replace(raster, profile=replace(raster.profile, opaque_alpha=255)))[2][3] == 255
