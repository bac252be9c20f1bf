"""Band order from provider metadata, and refusal of orders that contradict the file."""

import numpy as np
import pytest

from tests.rasters import make_clear_image, make_hazy_image, read_pixels, write_raster
from tsdehaze import InputError, dehaze_file, inspect_file, validate

RGBN_ROLES = ("red", "green", "blue", "undefined")


def write_stack(path, descriptions, dtype="uint16", **profile):
    def set_descriptions(dataset):
        dataset.descriptions = descriptions

    pixels = np.resize(make_hazy_image(64), (len(descriptions), 64, 64)).astype(dtype)
    return write_raster(path, pixels, edit=set_descriptions, **profile)


def make_blue_first_scene():
    clear = (
        np.concatenate([make_clear_image(64)[::-1], make_clear_image(64, seed=1)[:1]]).astype(np.uint16) * 30
    )
    return clear + np.array([5000, 4000, 2700, 2200], np.uint16)[:, None, None]


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("20170831_172754_101c_3B_AnalyticMS.tif", {}),
        (
            "in.tif",
            {"TIFFTAG_IMAGEDESCRIPTION": '{"atmospheric_correction": {"aerosol_model": "continental"}}'},
        ),
    ],
)
def test_planet_product_is_blue_first(tmp_path, name, tags):
    source = write_raster(tmp_path / name, make_blue_first_scene(), roles=RGBN_ROLES, tags=tags)
    assert inspect_file(source).colour_bands == (3, 2, 1)


def test_colour_tags_that_contradict_the_values_are_refused(dehaze, tmp_path):
    source = write_raster(tmp_path / "in.tif", make_blue_first_scene(), roles=RGBN_ROLES)
    with pytest.raises(InputError, match="--bands 3,2,1"):
        dehaze(source)
    assert inspect_file(dehaze(source, bands=(3, 2, 1))).colour_bands == (3, 2, 1)


def test_red_terrain_keeps_its_colour_tags(tmp_path):
    gains = np.array([1.8, 1.4, 1, 2])[:, None, None]
    pixels = ((make_clear_image(64)[:1] * 8.0 + 1500) * gains).astype(np.uint16)
    assert inspect_file(write_raster(tmp_path / "in.tif", pixels, roles=RGBN_ROLES)).colour_bands == (1, 2, 3)


@pytest.mark.parametrize(
    ("descriptions", "profile"),
    [
        (("Red", "Green", "NIR", "RedEdge"), {}),
        (("NIR", "Red", "Green"), {"dtype": "uint8"}),
        (("B08", "B04", "B03"), {"photometric": "rgb"}),
        (("Red", None, None, None), {}),
        ((None,) * 4, {"photometric": "cmyk"}),
        ((None,) * 10, {}),
    ],
)
def test_unidentifiable_bands_are_refused(dehaze, tmp_path, descriptions, profile):
    source = write_stack(tmp_path / "in.tif", descriptions, **profile)
    with pytest.raises(InputError, match="--bands"):
        dehaze(source)
    assert not validate(dehaze(source, bands=(1, 2, 3))).faults


@pytest.mark.parametrize(
    ("descriptions", "expected"),
    [
        (("B02", "B03", "B04"), (3, 2, 1)),
        (("B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12"), (3, 2, 1)),
        (("842 nm", "490 nm", "560 nm", "665 nm"), (4, 3, 2)),
        (("B1", "B2", "B3", "B4"), (1, 2, 3)),
        (("Band 1", "Band 2", "Band 3"), (1, 2, 3)),
        (("Red", "Green", None), (1, 2, 3)),
    ],
)
def test_descriptions_take_precedence_over_colour_tags(tmp_path, descriptions, expected):
    source = write_stack(tmp_path / "in.tif", descriptions, photometric="rgb")
    assert inspect_file(source).colour_bands == expected


@pytest.mark.parametrize(
    ("band_count", "dtype"), [(17, "int16"), (129, "uint8"), (224, "float32"), (512, "uint16")]
)
def test_many_bands(dehaze, tmp_path, band_count, dtype):
    pixels = np.resize(make_hazy_image(24), (band_count, 24, 24)).astype(dtype)
    pixels[:, :4] = 0
    source = write_raster(tmp_path / "stack.tif", pixels, nodata=0)
    result = read_pixels(dehaze(source, bands=(1, 2, 3), co={"BLOCKSIZE": "128"}))
    assert (result[:3] == read_pixels(dehaze(pixels[:3], {"nodata": 0}))).all()
    assert (result[3:] == pixels[3:]).all()
    assert dehaze_file(source, tmp_path / "tiles.mbtiles", bands=(1, 2, 3)).status == "done"
