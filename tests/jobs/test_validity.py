"""Collars, nodata, masks and alpha."""

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image

from tests.rasters import (
    compute_abs_difference,
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    read_valid_mask,
    write_raster,
)

RGBA = ("red", "green", "blue", "alpha")
SIZE = 640
VALID = np.add.outer(np.arange(SIZE), 2 * np.arange(SIZE)) > 530


def mark_invalid(method, pixels, valid, fill_value=0):
    """Return the pixels and profile of a file that marks invalid pixels by `method`: alpha, mask or nodata."""
    pixels = np.where(valid, pixels, fill_value).astype(pixels.dtype)
    if method == "alpha":
        return np.concatenate([pixels, 255 * valid[None].astype(pixels.dtype)]), {"roles": RGBA}
    return pixels, {"mask": valid} if method == "mask" else {"nodata": fill_value}


@pytest.mark.parametrize("model", ["field", "dcp"])
@pytest.mark.parametrize("method", ["alpha", "mask"])
def test_masked_values_are_preserved_and_affect_no_pixel(dehaze, method, model):
    hazy, noise = make_hazy_image(SIZE), np.random.default_rng(0).integers(0, 256, (3, SIZE, SIZE), np.uint8)
    first, second = (
        dehaze(*mark_invalid(method, hazy, VALID, fill_value), model=model) for fill_value in (0, noise)
    )
    assert (read_pixels(first)[:, VALID] == read_pixels(second)[:, VALID]).all()
    assert (read_pixels(second)[:3, ~VALID] == noise[:, ~VALID]).all()
    assert (read_valid_mask(second) == VALID).all()
    assert (read_pixels(first, overview_level=0) == read_pixels(second, overview_level=0)).all()


def test_all_masking_methods_give_same_pixels(dehaze):
    hazy = make_hazy_image(SIZE)
    expected = read_pixels(dehaze(*mark_invalid("mask", hazy, VALID)))[:, VALID]
    for method, fill_value in (("alpha", 0), ("nodata", 0), ("nodata", 255)):
        assert (
            compute_abs_difference(
                read_pixels(dehaze(*mark_invalid(method, hazy, VALID, fill_value)))[:3, VALID], expected
            ).max()
            <= 1
        )
    for nodata in (np.nan, None, -9999, float(np.finfo(np.float32).min)):
        floats = np.where(VALID, hazy / np.float32(255), np.float32(np.nan if nodata is None else nodata))
        result = read_pixels(dehaze(floats, {"nodata": nodata}))
        assert compute_abs_difference(result[:, VALID] * 255, expected).max() <= 0.6
        assert np.array_equal(result[:, ~VALID], floats[:, ~VALID], equal_nan=True)


@pytest.mark.parametrize("fill_value", [0, 255])
@pytest.mark.parametrize(
    "valid", [VALID, np.pad(np.ones((SIZE - 6, SIZE - 6), bool), 3)], ids=["wedge", "thin"]
)
def test_undeclared_collar_is_preserved_and_excluded_from_estimate(dehaze, fill_value, valid):
    pixels, tagged = mark_invalid("mask", make_hazy_image(SIZE), valid, fill_value)
    result = read_pixels(dehaze(pixels))
    assert (result[:, ~valid] == fill_value).all()
    assert compute_abs_difference(result, read_pixels(dehaze(pixels, tagged)))[:, valid].mean() < 2.5
    assert (read_valid_mask(dehaze(pixels, nodata=fill_value)) == valid).all()


def test_black_specks_and_lines_are_excluded_from_estimate(dehaze):
    hazy = make_hazy_image(SIZE)
    marked = hazy.copy()
    marked[:, 50::97, 30::89] = marked[:, 333] = 0
    assert (
        compute_abs_difference(read_pixels(dehaze(marked)), read_pixels(dehaze(hazy)))[marked > 0].mean()
        < 1.5
    )


def test_lossy_collar_is_excluded_from_estimate(dehaze, tmp_path):
    pixels, tagged = mark_invalid("mask", make_hazy_image(SIZE), VALID)
    lossy = write_raster(tmp_path / "lossy.tif", pixels, compress="jpeg", photometric="ycbcr")
    assert (
        compute_abs_difference(read_pixels(dehaze(lossy)), read_pixels(dehaze(read_pixels(lossy), tagged)))[
            :, VALID
        ].mean()
        < 2.5
    )


@pytest.mark.parametrize(
    ("dtype", "factor", "nodata"),
    [("uint8", 1, 0), ("uint8", 1, 255), ("uint16", 16, 0), ("float32", 1 / 255, 0)],
)
def test_no_sample_changes_to_or_from_nodata(dehaze, dtype, factor, nodata):
    hazy = make_hazy_image(SIZE)
    hazy[:, 300:305, 300:305], hazy[:, 400:403, 400:403], hazy[:, 500:503, 500:503] = 2, 20, 248
    hazy[1, 200, 200] = nodata
    pixels, profile = mark_invalid("nodata", (hazy * float(factor)).astype(dtype), VALID, nodata)
    output = dehaze(pixels, profile)
    with rasterio.open(output) as dataset:
        assert ((dataset.read_masks() > 0) == (pixels != nodata)).all()
        assert dataset.nodata == nodata
    assert read_pixels(output)[:, 401, 401].max() < 20 * factor


def test_alpha_is_found_among_five_bands_and_combined_with_nodata(dehaze):
    pixels = np.concatenate(
        [make_hazy_image(64), make_clear_image(64)[:1], np.full((1, 64, 64), 255, np.uint8)]
    )
    pixels[4, :10], pixels[:3, 50:] = 0, 7
    result = read_pixels(dehaze(pixels, {"roles": (*RGBA[:3], "undefined", "alpha"), "nodata": 7}))
    assert (result[:, :10] == pixels[:, :10]).all()
    assert (result[:, 50:] == pixels[:, 50:]).all()
    assert (result[3:] == pixels[3:]).all()
    assert compute_abs_difference(result, pixels)[:3, 10:50].mean() > 10


@pytest.mark.parametrize("method", ["nodata", "mask", "alpha"])
@pytest.mark.parametrize("co", [{}, {"COMPRESS": "JPEG"}, {"COMPRESS": "WEBP"}], ids=str)
def test_no_level_has_a_fringe(dehaze, method, co):
    colour = np.array([180, 140, 90], np.uint8)[:, None]
    ragged = (
        cv2.resize(np.random.default_rng(0).random((9, 9)), (1100, 1030), interpolation=cv2.INTER_CUBIC) > 0.5
    )
    output = dehaze(
        *mark_invalid(method, np.broadcast_to(colour[..., None], (3, 1030, 1100)), ragged), strength=0, co=co
    )
    assert (read_valid_mask(output) == ragged).all()
    with rasterio.open(output) as dataset:
        assert len(dataset.overviews(1)) == 2
        assert dataset.nodata is None or not co
    for level in (None, 0, 1):
        visible = read_valid_mask(output, overview_level=level)
        assert 0.2 < visible.mean() < 0.8
        assert compute_abs_difference(
            read_pixels(output, overview_level=level)[:3, visible], colour
        ).max() <= (3 if co else 0)


def test_empty_raster_is_unchanged(dehaze):
    pixels = np.full((1, 50, 60), -9999, np.float32)
    assert (read_pixels(dehaze(pixels, {"nodata": -9999})) == pixels).all()


@pytest.mark.parametrize("method", ["png", "tag"])
def test_transparent_colour_becomes_mask(dehaze, tmp_path, method):
    hazy = make_hazy_image(SIZE)
    pixels = np.where(VALID, hazy, np.array([255, 0, 255], np.uint8)[:, None, None])
    if method == "png":
        Image.fromarray(pixels.transpose(1, 2, 0)).save(
            source := tmp_path / "in.png", transparency=(255, 0, 255)
        )
    else:
        source = write_raster(tmp_path / "in.tif", pixels, tags={"NODATA_VALUES": "255 0 255"})
    output = dehaze(source)
    assert (read_valid_mask(output) == VALID).all()
    assert (
        compute_abs_difference(read_pixels(output), read_pixels(dehaze(*mark_invalid("mask", hazy, VALID))))[
            :, VALID
        ].mean()
        < 1
    )


def test_nan_stays_nan_in_overviews_and_in_a_mosaic(dehaze, tmp_path):
    pixels = np.where(VALID, make_hazy_image(SIZE) / np.float32(255), np.float32("nan"))
    output = dehaze(
        [write_raster(tmp_path / f"{left}.tif", pixels, **make_offset_profile(0, left)) for left in (0, SIZE)]
    )
    assert (np.isnan(read_pixels(output)) == ~np.tile(VALID, 2)).all()
    assert np.isnan(read_pixels(output, overview_level=0)[:, 0, 0]).all()


def test_feathered_sheet_is_alpha_composited(dehaze, tmp_path):
    lower, upper = np.full((2, 4, 20, 256), 255, np.uint8)
    lower[:3], upper[:3], upper[3] = 50, 150, np.arange(256)
    sheets = [
        write_raster(tmp_path / f"{index}.tif", pixels, roles=RGBA)
        for index, pixels in enumerate((lower, upper))
    ]
    result = read_pixels(dehaze(sheets, strength=0))
    assert (result[3] == 255).all()
    assert compute_abs_difference(result[0], np.linspace(50, 150, 256)).max() <= 0.5


@pytest.mark.parametrize(("dtype", "factor", "opaque"), [("uint16", 257, 255), ("float32", 1 / 255, 1)])
def test_opaque_alpha_is_detected_in_narrow_corridor(dehaze, dtype, factor, opaque):
    pixels = np.concatenate([make_hazy_image(1200) * float(factor), np.zeros((1, 1200, 1200))]).astype(dtype)
    pixels[3, 250:550] = opaque
    assert read_pixels(dehaze(pixels, {"roles": RGBA}, rgb8=True))[3, 250:550].min() == 255
