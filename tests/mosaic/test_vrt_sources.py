"""The sources of a mosaic VRT as the inputs of a job."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from affine import Affine

from tests.rasters import (
    UTM,
    add_haze,
    compute_psnr,
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    read_valid_mask,
    write_raster,
    write_vrt,
)
from tsdehaze import InputError, dehaze_file
from tsdehaze.raster.io.source import open_source
from tsdehaze.raster.io.vrt_sources import split_vrt
from tsdehaze.raster.mosaic import build_mosaic, find_grid_offset

CLEAR = make_clear_image(400, 640)


def run_gdal(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    subprocess.run([program, "-q", *map(str, arguments)], check=True)


def build_vrt(path, *arguments):
    run_gdal("gdalbuildvrt", path, *arguments)
    return path


def write_dates(directory, validity=None):
    """Write two overlapping sheets with different haze. With `validity`, a corner of the second is invalid."""
    paths = []
    for left, transmission in ((0, 0.85), (240, 0.55)):
        pixels, valid = add_haze(CLEAR[:, :, left : left + 400], transmission), np.ones((400, 400), bool)
        valid[:90, :200] = not (left and validity)
        options = {"nodata": {"nodata": 0}, "mask": {"mask": valid}}.get(validity, {})
        if validity == "alpha":
            pixels = np.vstack([pixels, np.full((1, 400, 400), 255, np.uint8)])
            options = {"roles": ("red", "green", "blue", "alpha")}
        paths.append(
            write_raster(directory / f"{left}.tif", pixels * valid, **options, **make_offset_profile(0, left))
        )
    return paths


def assert_sources_reproduce_vrt(path, names):
    source = open_source(path)
    parts = split_vrt(source)
    assert [Path(part.name).name for part in parts] == names
    mosaic = build_mosaic("", parts)
    actual = mosaic.read(mosaic.profile.bounds)
    expected = source.read(find_grid_offset(source.profile.georeference, mosaic.profile))
    assert np.array_equal(actual.valid, expected.valid)
    assert (actual.pixels == expected.pixels).all()


@pytest.mark.parametrize("validity", [None, "nodata", "mask", "alpha"])
def test_vrt_gives_the_result_of_its_sources(tmp_path, validity):
    paths = write_dates(tmp_path, validity)
    vrt = build_vrt(tmp_path / "in.vrt", *paths)
    for inputs, name, strength in ((vrt, "vrt", 1), (paths, "files", 1), (vrt, "unchanged", 0)):
        dehaze_file(inputs, tmp_path / f"{name}.tif", strength=strength)
    valid = read_valid_mask(vrt)
    assert (read_valid_mask(tmp_path / "vrt.tif") == valid).all()
    assert (read_pixels(tmp_path / "vrt.tif") == read_pixels(tmp_path / "files.tif"))[:, valid].all()
    assert (read_pixels(tmp_path / "unchanged.tif") == read_pixels(vrt))[:, valid].all()


def test_output_keeps_the_extent_of_the_vrt(tmp_path):
    left, top = UTM["transform"] @ (-37, -21)
    right, bottom = UTM["transform"] @ (600, 380)
    vrt = build_vrt(tmp_path / "in.vrt", "-te", left, bottom, right, top, *write_dates(tmp_path, "nodata"))
    result = dehaze_file(vrt, tmp_path / "out.tif")
    assert len(result.details["acquisitions"]) == 2
    assert (read_valid_mask(tmp_path / "out.tif") == read_valid_mask(vrt)).all()
    assert compute_psnr(read_pixels(tmp_path / "out.tif")[:, 121:, 37:], CLEAR[:, 100:380, :600]) > 26


@pytest.mark.parametrize("options", [(), ("-addalpha",), ("-b", 3, "-b", 2, "-b", 1), ("-vrtnodata", "None")])
def test_nested_vrts_are_flattened(tmp_path, options):
    paths = write_dates(tmp_path / "sheets", "nodata")
    below = write_raster(
        tmp_path / "below.tif", make_hazy_image(100, 640), nodata=0, **make_offset_profile(-50, 0)
    )
    inner = build_vrt(tmp_path / "sheets/inner.vrt", *paths)
    parts = split_vrt(open_source(outer := build_vrt(tmp_path / "outer.vrt", *options, below, inner)))
    assert [Path(part.name).name for part in parts] == ["below.tif", "0.tif", "240.tif"]
    pixels, valid = parts[2].read(parts[2].profile.bounds)
    assert np.count_nonzero(~valid) == 90 * 200
    assert (pixels.transpose(2, 0, 1) == read_pixels(outer)[:, 50:, 240:])[:, valid].all()


def test_sources_of_other_resolutions_are_resampled_by_gdal(tmp_path):
    transform = UTM["transform"] @ Affine.translation(-40, -40) @ Affine.scale(4)
    base = write_raster(tmp_path / "base.tif", make_hazy_image(130, 190), transform=transform)
    vrt = build_vrt(
        tmp_path / "in.vrt", "-resolution", "highest", "-r", "cubic", base, *write_dates(tmp_path)
    )
    assert_sources_reproduce_vrt(vrt, ["base.tif", "0.tif", "240.tif"])
    assert [part.upsampling for part in split_vrt(open_source(vrt))] == [4, 1, 1]


def test_hidden_source_is_no_error(tmp_path):
    hidden = write_raster(
        tmp_path / "hidden.tif", add_haze(CLEAR[:, 50:150, 50:150]), **make_offset_profile(50, 50)
    )
    paths = write_dates(tmp_path)
    dehaze_file(build_vrt(tmp_path / "in.vrt", hidden, *paths), tmp_path / "out.tif")
    assert compute_psnr(read_pixels(tmp_path / "out.tif"), CLEAR) > 26


def test_sheets_of_one_image_give_its_pixels(tmp_path):
    hazy = add_haze(CLEAR)
    sheets = [
        (write_raster(tmp_path / f"{top}_{left}.tif", hazy[:, top : top + 210, left : left + 214]), top, left)
        for top in (0, 210)
        for left in (0, 214, 428)
    ]
    result = dehaze_file(write_vrt(tmp_path / "in.vrt", 400, 640, sheets), tmp_path / "out.tif")
    dehaze_file(write_raster(tmp_path / "whole.tif", hazy), tmp_path / "expected.tif")
    assert [len(entry["inputs"]) for entry in result.details["acquisitions"]] == [6]
    assert (read_pixels(tmp_path / "out.tif") == read_pixels(tmp_path / "expected.tif")).all()


def test_terrain_edge_along_one_sheet_edge_does_not_split_an_image(tmp_path):
    clear = make_clear_image(630)
    clear[:, 150:210, 210:420] = 200  # an apron that ends exactly at the edge of the central sheet
    hazy, corners = add_haze(clear), [(top, left) for top in (0, 210, 420) for left in (0, 210, 420)]
    sheets = [
        (write_raster(tmp_path / f"{top}_{left}.tif", hazy[:, top : top + 210, left : left + 210]), top, left)
        for top, left in corners
    ]
    result = dehaze_file(write_vrt(tmp_path / "in.vrt", 630, 630, sheets), tmp_path / "out.tif")
    assert [len(entry["inputs"]) for entry in result.details["acquisitions"]] == [9]


@pytest.mark.parametrize("element", ["<LUT>0:0,255:200</LUT>", "<ScaleRatio>0.5</ScaleRatio>"])
def test_vrt_that_changes_values_stays_one_raster(tmp_path, element):
    vrt = build_vrt(tmp_path / "in.vrt", *write_dates(tmp_path, "nodata"))
    vrt.write_text(vrt.read_text().replace("<NODATA>", f"{element}<NODATA>"))
    assert split_vrt(source := open_source(vrt)) == [source]


def test_stacked_warped_and_derived_vrts_stay_one_raster(tmp_path):
    bands = [write_raster(tmp_path / f"band{index}.tif", CLEAR[index : index + 1]) for index in range(3)]
    mosaic = build_vrt(tmp_path / "mosaic.vrt", *write_dates(tmp_path))
    run_gdal("gdalwarp", "-t_srs", "EPSG:4326", mosaic, tmp_path / "warped.vrt")
    (tmp_path / "derived.vrt").write_text(
        mosaic.read_text()
        .replace("<VRTRasterBand ", '<VRTRasterBand subClass="VRTDerivedRasterBand" ')
        .replace("<ColorInterp>", "<PixelFunctionType>max</PixelFunctionType><ColorInterp>")
    )
    for path in (
        build_vrt(tmp_path / "stack.vrt", "-separate", *bands),
        tmp_path / "warped.vrt",
        tmp_path / "derived.vrt",
    ):
        assert split_vrt(source := open_source(path)) == [source]


def test_missing_source_is_named(tmp_path):
    paths = write_dates(tmp_path)
    vrt = build_vrt(tmp_path / "in.vrt", *paths)
    paths[1].unlink()
    with pytest.raises(InputError, match=r"^[^<]*240\.tif[^<]*$"):
        dehaze_file(vrt, tmp_path / "out.tif")
