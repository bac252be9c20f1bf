"""Conventions that GDAL leaves to its caller: min-is-white, orientation, associated alpha, .prj files, pages."""

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image, ImageOps
from rasterio.crs import CRS

from tests.rasters import compute_abs_difference, make_hazy_image, read_pixels, read_valid_mask, write_raster
from tsdehaze import InputError

IMAGE = make_hazy_image(48, 80)


def write_oriented_image(path, orientation, pixels=IMAGE):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels.transpose(1, 2, 0)).save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("dtype", "white", "profile"),
    [("uint8", 255, {}), ("uint16", 65535, {}), ("uint16", 4095, {"nbits": 12})],
)
@pytest.mark.parametrize("strength", [0, 1])
def test_min_is_white_gives_the_result_of_min_is_black(dehaze, dtype, white, profile, strength):
    grey = (IMAGE[:1] * (white / 255)).round().astype(dtype)
    grey[:, :8] = white
    output = dehaze(white - grey, {"photometric": "miniswhite", "nodata": 0, **profile}, strength=strength)
    assert (
        read_pixels(output) == read_pixels(dehaze(grey, {"nodata": white, **profile}, strength=strength))
    ).all()
    assert (read_valid_mask(output) == (grey[0] != white)).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(dehaze, tmp_path, orientation, suffix):
    source = write_oriented_image(tmp_path / f"in.{suffix}", orientation)
    with Image.open(source) as image:
        expected = np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1)
    with rasterio.open(dehaze(source, strength=0)) as dataset:
        assert compute_abs_difference(dataset.read(), expected).mean() < 1
        assert dataset.tags().get("EXIF_Orientation", "1") == "1"


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_orientation_is_applied_across_regions(dehaze, tmp_path, orientation):
    source = write_oriented_image(tmp_path / "in.png", orientation, np.tile(IMAGE, (1, 45, 1)))
    with Image.open(source) as image:
        ImageOps.exif_transpose(image).save(tmp_path / "upright.png")
    assert (read_pixels(dehaze(source)) == read_pixels(dehaze(tmp_path / "upright.png"))).all()


@pytest.mark.parametrize(
    ("suffix", "dialect"), [("jpg", "WKT1_ESRI"), ("png", "WKT1_GDAL"), ("tif", "WKT2_2019")]
)
def test_prj_sidecar_gives_the_crs(dehaze, tmp_path, suffix, dialect):
    source = write_oriented_image(tmp_path / f"in.{suffix}", 6 if suffix == "jpg" else 1)
    (tmp_path / "in.wld").write_text("1\n0\n0\n-1\n500000.5\n5500000.5\n")
    (tmp_path / "in.prj").write_text(CRS.from_epsg(25832).to_wkt(version=dialect))
    with rasterio.open(dehaze(source)) as dataset:
        assert dataset.crs.to_epsg() == 25832
        assert dataset.bounds == (500000, 5499953, 500080, 5500001)


def test_multi_page_tiff_is_refused_until_a_page_is_selected(dehaze, tmp_path):
    with tifffile.TiffWriter(source := tmp_path / "in.tif") as tiff:
        tiff.write(IMAGE[0, :16, :16])
        tiff.write(IMAGE[1])
    with pytest.raises(InputError, match=r"2 pages.*GTIFF_DIR:2:"):
        dehaze(source)
    assert (read_pixels(dehaze(f"GTIFF_DIR:2:{source}", strength=0)) == IMAGE[1]).all()


def test_associated_alpha_is_unpremultiplied(dehaze, tmp_path):
    alpha = np.full((1, 48, 80), 255, np.uint8)
    alpha[..., :16] = 128
    pixels = np.concatenate([(IMAGE * (alpha / 255)).round().astype(np.uint8), alpha])
    source = write_raster(tmp_path / "in.tif", pixels, photometric="rgb", alpha="premultiplied")
    assert (
        compute_abs_difference(read_pixels(dehaze(source, strength=0)), np.concatenate([IMAGE, alpha])).max()
        <= 1
    )
