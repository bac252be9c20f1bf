"""Several inputs as one mosaic: collars, hidden inputs and resolution."""

import numpy as np
import pytest
import rasterio
from affine import Affine

from tests.rasters import (
    UTM,
    compute_abs_difference,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    write_raster,
)
from tsdehaze import InputError, dehaze_file

JPEG = {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 90}


@pytest.mark.parametrize("fill_value", [0, 255])
@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("profile", [JPEG, {}], ids=["jpeg", "lossless"])
def test_a_collar_does_not_cover_another_input(tmp_path, dehaze, fill_value, is_declared, profile):
    image, (rows, columns) = make_hazy_image(256, 384), np.indices((256, 256))
    west = np.where(columns > 200 + rows / 9, np.uint8(fill_value), image[..., :256])
    east = np.where(columns < 20 + rows / 11, np.uint8(fill_value), image[..., 128:])
    profile = profile | {"nodata": fill_value if is_declared else None}
    paths = [
        write_raster(tmp_path / "w.tif", west, **profile),
        write_raster(tmp_path / "e.tif", east, **profile, **make_offset_profile(0, 128)),
    ]
    for order in (paths, paths[::-1]):
        assert compute_abs_difference(read_pixels(dehaze(order, strength=0)), image).mean(axis=0).max() < 35


def test_a_white_roof_and_dark_shadows_of_the_last_input_stay_on_top(tmp_path, dehaze):
    top = make_hazy_image(200, seed=1)
    top[:, :, :30], top[:, 80:140, 80:140], top[:, 150:, 30:36] = 255, 255, 12
    paths = [write_raster(tmp_path / "a.tif", make_hazy_image(200)), write_raster(tmp_path / "b.tif", top)]
    assert np.array_equal(read_pixels(dehaze(paths, strength=0))[..., 30:], top[..., 30:])


@pytest.mark.parametrize(("band_count", "remedy"), [(1, "gdalbuildvrt -separate"), (3, "name it after")])
@pytest.mark.parametrize("nodata", [None, 0])
def test_a_hidden_input_is_refused(tmp_path, band_count, remedy, nodata):
    paths = [
        write_raster(tmp_path / f"{seed}.tif", make_hazy_image(100, seed=seed)[:band_count], nodata=nodata)
        for seed in range(2)
    ]
    with pytest.raises(InputError, match=rf"0\.tif is completely hidden.*{remedy}"):
        dehaze_file(paths, tmp_path / "out.tif")


def test_an_input_that_fills_a_hole_is_not_hidden(tmp_path, dehaze):
    base, top = make_hazy_image(100), make_hazy_image(100, seed=1)
    top[:, 50:52, 50:52] = 0
    paths = [
        write_raster(tmp_path / name, pixels, nodata=0) for name, pixels in (("a.tif", base), ("b.tif", top))
    ]
    assert np.array_equal(read_pixels(dehaze(paths, strength=0)), np.where(top, top, base))


def test_an_inset_keeps_its_resolution(tmp_path, dehaze):
    inset = make_hazy_image(200, seed=1)
    paths = [
        write_raster(
            tmp_path / "base.tif", make_hazy_image(30), transform=UTM["transform"] @ Affine.scale(20)
        ),
        write_raster(tmp_path / "inset.tif", inset, **make_offset_profile(100, 100)),
    ]
    with pytest.raises(InputError, match="--res"):
        dehaze_file(paths, tmp_path / "out.tif")
    assert np.array_equal(read_pixels(dehaze(paths, res=0.5, strength=0))[:, 100:300, 100:300], inset)
    with rasterio.open(dehaze(paths, res=10)) as dataset:
        assert dataset.shape == (30, 30)
    zooms = [
        dehaze_file(inputs, tmp_path / f"{len(inputs)}.mbtiles").details["zoom"]
        for inputs in (paths, paths[1:])
    ]
    assert zooms[0] == zooms[1]
