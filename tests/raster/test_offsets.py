"""Radiometric offsets: declared by tags, sidecars or product names, or only suggested by the values."""

import re

import numpy as np
import pytest
from affine import Affine

from tests.rasters import compute_abs_difference, make_clear_image, make_hazy_image, read_pixels, write_raster
from tsdehaze import InputError, inspect_file

SATELLITE_GRID = {"transform": Affine(20, 0, 500_000, 0, -20, 5_500_000), "photometric": "rgb"}
SENTINEL_NAME = "S2B_MSIL2A_20230821T221941_N0509_R029_T01KAB_20230822T021825"
GRANULE_NAME = "GRANULE/L2A/IMG_DATA/R10m/T01KAB_20230821T221941_B04_10m.tif"


def make_scene(offset, factor=7):
    noise = np.random.default_rng(0).integers(0, factor, (3, 128, 128))
    noise[:, 0, 0] = 9000  # a specular highlight, so that the values do not fill a bit depth
    return (make_clear_image(128).astype(int) * factor + noise + offset).astype(np.uint16)


@pytest.mark.parametrize(
    ("name", "tags", "sidecar", "offset"),
    [
        ("a.tif", {"BOA_ADD_OFFSET": "-1000"}, None, 1000),
        ("a.tif", {"RADIO_ADD_OFFSET": "-1000"}, None, 1000),
        ("a.tif", {"PROCESSING_BASELINE": "04.00"}, None, 1000),
        ("a.tif", {"PRODUCT_URI": f"{SENTINEL_NAME}.SAFE"}, None, 1000),
        (f"{SENTINEL_NAME}_rgb.tif", {}, None, 1000),
        (f"{SENTINEL_NAME}.SAFE/{GRANULE_NAME}", {}, None, 1000),
        (GRANULE_NAME, {}, ("MTD_MSIL2A.xml", '<BOA_ADD_OFFSET band_id="0">-1000</BOA_ADD_OFFSET>'), 1000),
        ("LC08_L2SP_008059_20191201_20200825_02_T1_SR_rgb.TIF", {}, None, 7273),
        ("LC09_L1TP_008059_20221201_20221201_02_T1.tif", {}, None, 5000),
        ("LC80080592014335LGN00_rgb.tif", {}, None, 5000),
        (
            "a_rgb.tif",
            {},
            ("a_MTL.txt", "REFLECTANCE_MULT_BAND_2 = 2.0E-05\nREFLECTANCE_ADD_BAND_2 = -0.1"),
            5000,
        ),
        (
            "a.tif",
            {},
            ("a_MTL.json", '"REFLECTANCE_MULT_BAND_1": "2.75e-05", "REFLECTANCE_ADD_BAND_1": "-0.2"'),
            7273,
        ),
    ],
)
def test_declared_offset_is_not_removed_as_haze(dehaze, tmp_path, name, tags, sidecar, offset):
    source = write_raster(tmp_path / name, make_scene(offset), tags=tags, **SATELLITE_GRID)
    if sidecar:
        (tmp_path / sidecar[0]).write_text(sidecar[1])
    result = read_pixels(output := dehaze(source))
    assert result.min() >= offset
    assert (
        compute_abs_difference(
            result - float(offset), read_pixels(dehaze(make_scene(0), SATELLITE_GRID))
        ).max()
        <= 1
    )
    assert inspect_file(output).range[0] == offset


def test_offset_that_an_export_has_subtracted_is_ignored(tmp_path):
    assert inspect_file(write_raster(tmp_path / f"{SENTINEL_NAME}.tif", make_scene(0))).range[0] == 0


def test_baseline_before_04_declares_zero_offset(tmp_path):
    source = write_raster(
        tmp_path / f"{SENTINEL_NAME.replace('N0509', 'N0301')}.tif", make_scene(1000), **SATELLITE_GRID
    )
    assert inspect_file(source).range[0] == 0


@pytest.mark.parametrize("profile", [SATELLITE_GRID, {}], ids=["satellite", "aerial"])
@pytest.mark.parametrize("offset", [1000, 5000, 7273])
def test_undeclared_offset_is_refused_with_each_range(dehaze, tmp_path, offset, profile):
    # At an aerial resolution, only a floor at the offset itself is evidence.
    pixels = make_scene(offset) if profile else np.maximum(make_scene(offset - 100), offset + 1)
    source = write_raster(tmp_path / "in.tif", pixels, **profile)
    with pytest.raises(InputError, match=rf"--range {offset},\d+.*--range 0,\d+") as error:
        dehaze(source)
    assert [path.name for path in tmp_path.iterdir()] == ["in.tif"]
    white = int(re.search(rf"--range {offset},(\d+)", str(error.value))[1])
    assert inspect_file(source, range=(offset, white)).haze < 0.05


@pytest.mark.parametrize("factor", [8, 12, 13, 16, 64, 257])
def test_high_floor_of_hazy_aerial_imagery_is_haze(tmp_path, factor):
    noise = np.random.default_rng(0).integers(0, factor, (3, 128, 128))
    pixels = (make_hazy_image(128).astype(int) * factor + noise).astype(np.uint16)
    assert inspect_file(write_raster(tmp_path / "in.tif", pixels)).haze > 0.2


def test_smoke_in_a_satellite_scene_is_haze(tmp_path):
    pixels = make_scene(np.array([900, 1150, 1300])[:, None, None])
    assert inspect_file(write_raster(tmp_path / "in.tif", pixels, **SATELLITE_GRID)).haze > 0.15
