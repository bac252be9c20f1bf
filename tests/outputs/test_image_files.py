"""JPEG, PNG and JPEG 2000 outputs, and `batch --keep-format`."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image, ImageOps

from tests.products import make_reflectance
from tests.rasters import (
    UTM,
    compute_abs_difference,
    make_hazy_image,
    read_pixels,
    read_valid_mask,
    write_raster,
)
from tsdehaze import dehaze_array, dehaze_batch, dehaze_file
from tsdehaze.core.errors import OutputError
from tsdehaze.outputs.image_file import find_image_errors

HAZY = make_hazy_image(80, 112)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><GimbalYawDegree>+12.5</GimbalYawDegree></x:xmpmeta>'
_ORIENTATION, _EXIF_IFD, _GPS_IFD, _MAKER_NOTE = 274, 0x8769, 0x8825, 0x927C


def write_photograph(path, orientation=1):
    exif = Image.Exif()
    exif[_ORIENTATION] = orientation
    exif.get_ifd(_GPS_IFD).update({1: "N", 2: (49.0, 39.0, 8.5)})
    exif.get_ifd(_EXIF_IFD)[_MAKER_NOTE] = bytes(range(200))
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(HAZY.transpose(1, 2, 0)).save(path, "JPEG", exif=exif, xmp=XMP, quality=95)
    return path


@pytest.mark.parametrize(
    ("suffix", "world_suffix", "tolerance"), [(".jpg", ".jgw", 3), (".png", ".pgw", 0), (".jp2", ".j2w", 0)]
)
def test_image_has_its_pixels_and_a_world_file(suffix, world_suffix, tolerance, tmp_path):
    source, output = write_raster(tmp_path / "in.tif", HAZY), tmp_path / f"out{suffix}"
    dehaze_file(source, output, strength=0)
    assert compute_abs_difference(read_pixels(output), HAZY).mean() <= tolerance
    with rasterio.open(output) as dataset:
        assert (dataset.crs, dataset.transform) == (UTM["crs"], UTM["transform"])
    terms = list(map(float, output.with_suffix(world_suffix).read_text().split()))
    assert terms == [0.5, 0, 0, -0.5, 500_000.25, 5_499_999.75]
    assert "32633" in output.with_suffix(".prj").read_text()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".jp2"])
@pytest.mark.parametrize("validity", ["nodata", "mask", "alpha"])
def test_validity_survives(suffix, validity, tmp_path):
    valid = np.ones(HAZY.shape[1:], bool)
    valid[:20, :30] = False
    pixels = np.concatenate([HAZY, np.full_like(HAZY[:1], 255)])[: 3 + (validity == "alpha")] * valid
    options = {"nodata": {"nodata": 0}, "mask": {"mask": valid}, "alpha": {}}[validity]
    dehaze_file(write_raster(tmp_path / "in.tif", pixels, **options), tmp_path / f"out{suffix}", strength=0)
    assert (read_valid_mask(tmp_path / f"out{suffix}") == valid).all()


@pytest.mark.parametrize(("suffix", "dtype"), [(".jpg", "uint8"), (".png", "uint8"), (".jp2", "uint16")])
def test_reflectance_becomes_a_picture_except_in_jpeg_2000(suffix, dtype, tmp_path):
    source = write_raster(tmp_path / "in.tif", (make_reflectance() * 1e4).astype(np.uint16))
    dehaze_file(source, tmp_path / f"out{suffix}", strength=0)
    assert read_pixels(tmp_path / f"out{suffix}").dtype == dtype


def test_overwrite_is_required_and_removes_a_stale_world_file(tmp_path):
    dehaze_file(write_raster(tmp_path / "in.tif", HAZY), tmp_path / "out.png", strength=0)
    photograph = write_photograph(tmp_path / "photograph.jpg")
    with pytest.raises(OutputError, match="--overwrite"):
        dehaze_file(photograph, tmp_path / "out.png")
    dehaze_file(photograph, tmp_path / "out.png", overwrite=True, strength=0)
    assert [path.name for path in tmp_path.glob("out*")] == ["out.png"]


def test_world_file_of_an_input_is_never_replaced(tmp_path):
    dehaze_file(write_raster(tmp_path / "in.tif", HAZY), tmp_path / "a.jpeg", strength=0)
    expected = (tmp_path / "a.jgw").read_text()
    with pytest.raises(OutputError, match=r"a\.jgw"):
        dehaze_file(tmp_path / "a.jpeg", tmp_path / "a.jpg", res=1, overwrite=True)
    assert (tmp_path / "a.jgw").read_text() == expected


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_photograph_keeps_its_metadata_and_stored_orientation(orientation, tmp_path):
    source = write_photograph(tmp_path / "in/DJI_0001.JPG", orientation)
    dehaze_batch(source.parent, tmp_path / "out", keep_format=True)
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["DJI_0001.JPG"]
    with Image.open(source) as before, Image.open(tmp_path / "out/DJI_0001.JPG") as after:
        assert (after.info["exif"], after.info["xmp"], after.size) == (before.info["exif"], XMP, before.size)
        hazy, dehazed = (
            np.array(ImageOps.exif_transpose(image)).transpose(2, 0, 1) for image in (before, after)
        )
    assert compute_abs_difference(dehazed, dehaze_array(hazy)).mean() < 4


def test_batch_keeps_each_format_and_skips_on_a_rerun(tmp_path):
    write_photograph(tmp_path / "in/a.jpg")
    deep = HAZY.astype(np.uint16) * 257
    write_raster(tmp_path / "in/a.png", deep, driver="PNG")
    write_raster(tmp_path / "in/b.tif", HAZY, transform=UTM["transform"] @ Affine.translation(9000, 0))
    write_raster(
        tmp_path / "in/c.img", HAZY, driver="HFA", transform=UTM["transform"] @ Affine.translation(0, 9000)
    )
    for status in ("done", "skipped"):
        results = dehaze_batch(tmp_path / "in", tmp_path / "out", keep_format=True, quality=90)
        assert [result.status for result in results] == [status] * 4
    assert [result.output.rpartition("/")[2] for result in results] == ["a.jpg", "a.png", "b.tif", "c.tif"]
    assert read_pixels(tmp_path / "out/a.png").dtype == np.uint16


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".jp2"])
def test_truncation_is_detected(suffix, tmp_path):
    dehaze_file(write_raster(tmp_path / "in.tif", HAZY), output := tmp_path / f"out{suffix}", strength=0)
    assert find_image_errors(output) == []
    output.write_bytes(output.read_bytes()[: output.stat().st_size // 2])
    assert str(output) in find_image_errors(output)[0]
