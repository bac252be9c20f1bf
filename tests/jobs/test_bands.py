"""Band order, data types and value ranges."""

import cv2
import numpy as np
import pytest
import rasterio

from tests.rasters import (
    add_haze,
    compute_abs_difference,
    make_clear_image,
    make_hazy_image,
    read_pixels,
    read_valid_mask,
    write_raster,
)
from tsdehaze import InputError, dehaze_array, dehaze_file, inspect_file

HAZY = np.stack(
    [
        add_haze(band, transmission)
        for band, transmission in zip(make_clear_image(300, 400), (0.75, 0.65, 0.55), strict=True)
    ]
)
NIR = make_clear_image(300, 400, seed=5)[:1]
LOSSY_ALPHA = (255 * (NIR > 110) + np.random.default_rng(0).normal(0, 12, NIR.shape)).clip(0, 255)


def make_description_setter(*descriptions):
    def edit(dataset):
        dataset.descriptions = descriptions

    return edit


@pytest.fixture
def expected(dehaze):
    return read_pixels(dehaze(HAZY))


@pytest.mark.parametrize(
    "profile",
    [
        {"blockysize": 1, "compress": "lzw"},
        {"tiled": True, "blockxsize": 48, "blockysize": 32, "compress": "zstd"},
        {"interleave": "band", "endianness": "big", "bigtiff": "yes"},
    ],
)
def test_storage_does_not_matter(dehaze, expected, profile):
    assert (read_pixels(dehaze(HAZY, profile)) == expected).all()


@pytest.mark.parametrize(
    ("dtype", "factor", "profile"),
    [
        ("uint16", 257, {}),
        ("uint16", 256, {}),
        ("uint16", 8, {}),
        ("uint16", 1, {}),
        ("uint16", 4095 / 255, {"nbits": 12}),
        ("uint16", 16, {"nbits": 12}),
        ("int16", 10000 / 255, {}),
        ("uint32", 257, {}),
        ("int64", 16, {}),
        ("float32", 1 / 255, {}),
        ("float64", 1, {}),
    ],
)
def test_bit_depth_does_not_matter(dehaze, expected, dtype, factor, profile):
    wide = HAZY * float(factor)
    output = dehaze((wide if dtype.startswith("float") else wide.round()).astype(dtype), profile)
    assert read_pixels(output).dtype == dtype
    assert compute_abs_difference(read_pixels(output) / factor, expected).max() <= 1
    with rasterio.open(output) as dataset:
        assert dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS") == (profile.get("nbits") and "12")


@pytest.mark.parametrize(
    ("profile", "options"),
    [
        ({"roles": ("undefined", "blue", "red", "green")}, {}),
        (
            {"edit": make_description_setter("Near Infrared", "Blue", "Red", "Green"), "photometric": "rgb"},
            {},
        ),
        ({"edit": make_description_setter("B08", "B02", "B04", "B03"), "photometric": "minisblack"}, {}),
        ({}, {"bands": (3, 4, 2)}),
    ],
)
def test_band_order_does_not_matter(dehaze, expected, profile, options):
    result = read_pixels(dehaze(np.concatenate([NIR, HAZY[[2, 0, 1]]]), profile, **options))
    assert (result == np.concatenate([NIR, expected[[2, 0, 1]]])).all()


@pytest.mark.parametrize(
    ("count", "order"), [(3, "1,2,3"), (4, "3,2,1"), (6, "3,2,1"), (8, "5,3,2"), (13, "4,3,2")]
)
def test_an_unknown_order_is_guessed_with_a_warning(tmp_path, count, order):
    pixels = np.resize(HAZY[:, :64, :64], (count, 64, 64)).astype(np.uint16) * 16
    result = dehaze_file(write_raster(tmp_path / "in.tif", pixels), tmp_path / "out.tif")
    (warning,) = result.warnings
    assert order in warning
    assert "--bands" in warning
    changed = (read_pixels(tmp_path / "out.tif") != pixels).any(axis=(1, 2))
    assert set(np.flatnonzero(changed) + 1) == set(map(int, order.split(",")))


def test_missing_band_is_refused(dehaze):
    with pytest.raises(InputError, match="no band 4"):
        dehaze(HAZY, bands=(4, 3, 2))


@pytest.mark.parametrize("brightest", [204, 255])
def test_near_infrared_tagged_as_alpha_is_kept_as_data(tmp_path, expected, brightest):
    infrared = cv2.normalize(NIR[0], None, 0, brightest, cv2.NORM_MINMAX)[None]
    source = write_raster(
        tmp_path / "naip.tif", np.concatenate([HAZY, infrared]), roles=("red", "green", "blue", "alpha")
    )
    assert "band 4 as alpha" in dehaze_file(source, tmp_path / "out.tif").warnings[0]
    assert (read_pixels(tmp_path / "out.tif") == np.concatenate([expected, infrared])).all()
    assert read_valid_mask(tmp_path / "out.tif").all()


@pytest.mark.parametrize("alpha", [np.linspace(0, 255, 400).round(), 128, LOSSY_ALPHA])
def test_graded_even_or_lossy_alpha_is_alpha(tmp_path, alpha):
    band = np.broadcast_to(alpha, (1, 300, 400)).astype(np.uint8)
    source = write_raster(
        tmp_path / "in.tif", np.concatenate([HAZY, band]), roles=("red", "green", "blue", "alpha")
    )
    assert inspect_file(source).alpha_band == 4


def test_grey_is_dehazed(dehaze):
    clear = make_clear_image(300, 400)[1:2]
    result = read_pixels(dehaze(add_haze(clear)))
    assert result.shape == clear.shape
    assert (
        compute_abs_difference(result, clear).mean()
        < compute_abs_difference(add_haze(clear), clear).mean() / 2
    )


def test_palette_is_expanded_and_nodata_stays_invalid(dehaze):
    indices = np.where(np.arange(400) < 50, 0, HAZY[:1]).astype(np.uint8)
    palette = {index: (index, index, max(index - 9, 0), 255) for index in range(256)}
    output = dehaze(
        indices, {"nodata": 0, "edit": lambda dataset: dataset.write_colormap(1, palette)}, strength=0
    )
    assert (read_pixels(output)[2, :, 50:] == indices[0, :, 50:] - 9).all()
    assert (read_valid_mask(output) == (indices[0] > 0)).all()


@pytest.mark.parametrize(("driver", "suffix"), [("PNG", "png"), ("JP2OpenJPEG", "jp2")])
def test_other_formats_give_the_same_result(dehaze, tmp_path, expected, driver, suffix):
    lossless = {"reversible": "yes", "quality": 100} if suffix == "jp2" else {}
    assert (
        read_pixels(dehaze(write_raster(tmp_path / f"in.{suffix}", HAZY, driver=driver, **lossless)))
        == expected
    ).all()


def make_linear_scene():
    """Return dark reflectance times 10,000, clear and under thin haze with one bright cloud."""
    rng = np.random.default_rng(0)
    clear = make_clear_image(400) * 7.0 + rng.normal(0, 3, (3, 400, 400))
    hazy = 0.8 * clear + 500
    hazy[:, :20, :20] = rng.uniform(7000, 9000, (20, 20))
    return clear, hazy


def test_linear_scene_keeps_units_and_is_not_clipped(dehaze):
    clear, hazy = make_linear_scene()
    result = read_pixels(dehaze(hazy.round().astype(np.int16), {"photometric": "rgb"}))
    assert (
        compute_abs_difference(result, clear)[:, 50:].mean()
        < 0.75 * compute_abs_difference(hazy, clear)[:, 50:].mean()
    )
    assert np.corrcoef(result[0, :20, :20].ravel(), hazy[0, :20, :20].ravel())[0, 1] > 0.9
    assert result[:, :20, :20].min() > 6500


def test_scale_and_offset_define_black_level(dehaze):
    def set_reflectance_units(dataset):
        dataset.scales, dataset.offsets = [1e-4] * 3, [-0.1] * 3

    hazy = make_linear_scene()[1].round().astype(np.uint16)
    shifted = read_pixels(dehaze(hazy + 1000, {"edit": set_reflectance_units}))
    assert compute_abs_difference(shifted - 1000.0, read_pixels(dehaze(hazy))).max() <= 1
    assert compute_abs_difference(shifted, read_pixels(dehaze(hazy + 1000))).mean() > 100


def test_range_option_overrides_value_range():
    hazy = make_hazy_image(200)
    result = dehaze_array(hazy * np.float32(3) + 1000, range=(1000, 1765))
    assert compute_abs_difference(((result - 1000) / 3).clip(0, 255), dehaze_array(hazy)).max() <= 0.6


def test_a_palette_keeps_its_colours_beside_an_alpha_band(dehaze, tmp_path):
    write_raster(
        tmp_path / "in.tif", np.stack([np.ones((9, 9)), np.tile([0, 255, 255], (9, 3))]).astype(np.uint8)
    )
    bands = '<PAMRasterBand band="1"><ColorInterp>Palette</ColorInterp><ColorTable>{}</ColorTable></PAMRasterBand>'
    bands += '<PAMRasterBand band="2"><ColorInterp>Alpha</ColorInterp></PAMRasterBand>'
    entry = '<Entry c1="50" c2="60" c3="70" c4="255"/>'
    (tmp_path / "in.tif.aux.xml").write_text(f"<PAMDataset>{bands.format(2 * entry)}</PAMDataset>")
    assert read_pixels(dehaze(tmp_path / "in.tif", strength=0))[:, 0, :2].T.tolist() == [
        [50, 60, 70, 0],
        [50, 60, 70, 255],
    ]
