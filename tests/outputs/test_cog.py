"""The GeoTIFF writer, read back by GDAL, tifffile and libtiff."""

import shutil
import subprocess

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from rio_cogeo import cog_validate

from tests.rasters import (
    UTM,
    compute_abs_difference,
    make_clear_image,
    read_pixels,
    read_valid_mask,
    write_raster,
)
from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import open_work_directory
from tsdehaze.outputs.geotiff import cog
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.profile import Band, Georeference, RasterProfile

IMAGE = make_clear_image(700, 1100)


def write_cog(path, pixels, mask=None, **co):
    count, height, width = pixels.shape
    bands = (
        tuple(Band(interpretation) for interpretation in ("red", "green", "blue"))
        if count == 3
        else (Band(),) * count
    )
    colour = (0, 1, 2) if count >= 3 else (0,)
    profile = RasterProfile(
        height,
        width,
        pixels.dtype.name,
        bands,
        colour,
        has_mask_band=mask is not None,
        georeference=Georeference(**UTM),
    )
    output = cog.plan_cog(path, profile, co, overwrite=True)
    with open_work_directory(path.with_suffix(".work"), "job") as work:
        output.write(ArrayRaster(profile, pixels.transpose(1, 2, 0), mask), work, Runner())
    assert cog_validate(path, strict=True, quiet=True) == (True, [], [])
    return path


@given(
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from([1, 2, 3, 5, 20]),
    st.sampled_from(["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float32", "float64"]),
    st.booleans(),
    st.sampled_from(["YES", "NO"]),
)
def test_any_raster_round_trips(tmp_path, height, width, count, dtype, has_mask, is_bigtiff):
    rng = np.random.default_rng(height)
    pixels = rng.uniform(0, 120, (count, height, width)).astype(dtype)
    mask = rng.random((height, width)) > 0.3 if has_mask else None
    path = write_cog(tmp_path / "out.tif", pixels, mask, BLOCKSIZE="32", BIGTIFF=is_bigtiff)
    assert (read_pixels(path) == pixels).all()
    assert (read_valid_mask(path) == (True if mask is None else mask)).all()
    with tifffile.TiffFile(path) as tiff:
        assert tiff.is_bigtiff == (is_bigtiff == "YES")
        assert (tiff.pages.first.asarray().reshape(height, width, count) == pixels.transpose(1, 2, 0)).all()


@pytest.mark.parametrize(
    "co",
    [
        {"LEVEL": "9"},
        {"PREDICTOR": "NO"},
        {"compress": "zstd", "zstd_level": "3", "TILED": "YES", "NUM_THREADS": "ALL_CPUS"},
        {"COMPRESS": "WEBP", "QUALITY": "100"},
        {"COMPRESS": "LZMA", "LEVEL": "1"},
        *({"COMPRESS": codec} for codec in ("LZW", "LERC", "LERC_ZSTD", "PACKBITS", "NONE")),
    ],
    ids=str,
)
def test_lossless_codecs(tmp_path, co):
    image = IMAGE[:, :300, :600]
    with rasterio.open(write_cog(tmp_path / "out.tif", image, **co)) as dataset:
        structure = dataset.tags(ns="IMAGE_STRUCTURE")
        assert structure["LAYOUT"] == "COG"
        assert (
            structure.get("COMPRESSION", "NONE") == co.get("COMPRESS", co.get("compress", "deflate")).upper()
        )
        assert (dataset.read() == image).all()
    assert (
        compute_abs_difference(
            read_pixels(tmp_path / "out.tif", overview_level=0), image.reshape(3, 150, 2, 300, 2).mean((2, 4))
        ).max()
        <= 0.5
    )


@pytest.mark.parametrize("count", [1, 3, 4])
def test_jpeg_of_grey_colour_and_infrared(tmp_path, count):
    pixels = np.resize(IMAGE, (count, 700, 1100))
    errors = [
        compute_abs_difference(
            read_pixels(write_cog(tmp_path / "out.tif", pixels, COMPRESS="JPEG", QUALITY=quality)), pixels
        ).mean()
        for quality in ("95", "50")
    ]
    assert errors[0] < 3 < errors[1] < 9


def test_overviews_are_means_down_to_one_tile_across_regions(tmp_path):
    pixels = np.tile(make_clear_image(64, 4160)[:1], (1, 33, 1))
    path = write_cog(tmp_path / "out.tif", pixels, BLOCKSIZE="256")
    with rasterio.open(path) as dataset:
        assert dataset.overviews(1) == [2, 4, 8, 16, 32]
    for level, factor in enumerate((2, 4, 8, 16, 32)):
        means = pixels.reshape(1, 2112 // factor, factor, 4160 // factor, factor).mean((2, 4))
        assert compute_abs_difference(read_pixels(path, overview_level=level), means).max() < 1.5


def test_file_size_is_close_to_gdal_cog(tmp_path):
    plain = write_raster(tmp_path / "gdal.tif", IMAGE, driver="COG", compress="deflate", predictor=2)
    assert write_cog(tmp_path / "out.tif", IMAGE).stat().st_size < 1.1 * plain.stat().st_size


@pytest.mark.parametrize(
    ("limit", "bigtiff_option", "is_bigtiff"),
    [
        (10**9, "IF_SAFER", False),
        (3_000_000, "IF_SAFER", True),
        (3_000_000, "IF_NEEDED", False),
        (10**5, "IF_NEEDED", True),
    ],
)
def test_bigtiff_is_chosen_from_the_size(tmp_path, monkeypatch, limit, bigtiff_option, is_bigtiff):
    monkeypatch.setattr(cog, "CLASSIC_LIMIT", limit)
    assert write_cog(tmp_path / "out.tif", IMAGE, BIGTIFF=bigtiff_option).read_bytes()[2] == (
        43 if is_bigtiff else 42
    )


def test_bigtiff_no_fails_above_classic_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cog, "CLASSIC_LIMIT", 10**5)
    with pytest.raises(OutputError, match="4 GiB"):
        write_cog(tmp_path / "out.tif", IMAGE, BIGTIFF="NO")
    assert not (tmp_path / "out.tif").exists()


@pytest.mark.parametrize(
    ("dtype", "co", "message"),
    [
        ("uint16", {"COMPRESS": "JPEG"}, "--rgb8"),
        ("uint8", {"COMPRESS": "JXL"}, "choose DEFLATE"),
        ("uint8", {"QUALITY": "80"}, "does not apply"),
        ("uint8", {"LEVEL": "99"}, "from 1 to 12"),
        ("uint8", {"PREDICTOR": "3"}, "PREDICTOR"),
        ("uint8", {"BLOCKSIZE": "100"}, "multiple of 16"),
        ("uint8", {"BLOCKXSIZE": "256", "BLOCKYSIZE": "128"}, "both"),
    ],
)
def test_unsupported_creation_options_are_rejected(tmp_path, dtype, co, message):
    with pytest.raises(OptionError, match=message):
        write_cog(tmp_path / "out.tif", IMAGE.astype(dtype), **co)


@pytest.mark.skipif(not shutil.which("tiffinfo"), reason="needs libtiff's tools")
@pytest.mark.parametrize("codec", ["DEFLATE", "JPEG"])
def test_libtiff_decodes_every_tile(tmp_path, codec):
    path = write_cog(tmp_path / "out.tif", IMAGE, IMAGE[0] > 40, COMPRESS=codec)
    info = subprocess.run(["tiffinfo", "-D", path], capture_output=True, text=True, check=True)
    assert info.stdout.count("Tile Width: 512") == 6
    assert not [
        line
        for line in info.stderr.splitlines()
        if not line.startswith(("TIFFReadDirectory: Warning, Unknown field", "Cannot display"))
    ]
