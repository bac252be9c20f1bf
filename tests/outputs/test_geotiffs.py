"""cog, gtiff and tiles, with --dst-crs, --res and --rgb8."""

import json

import numpy as np
import pytest
import rasterio
from affine import Affine
from rio_cogeo import cog_validate

from tests.outputs.stores import (
    RED,
    ReadRecorder,
    compute_error_against_gdal,
    export,
    list_validation_errors,
    make_utm_georeference,
    plan_export,
    run_external_tool,
    write_constant_raster,
    write_scene,
)
from tests.rasters import compute_abs_difference, make_clear_image, read_pixels, read_valid_mask, write_raster
from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.runner import create_thread_runner


@pytest.mark.parametrize("name", ["cog", "gtiff"])
def test_reprojects(tmp_path, name):
    source, out = write_scene(tmp_path / "in.tif", **make_utm_georeference(2, 700_000)), tmp_path / "out.tif"
    export(source, out, format=name, dst_crs="EPSG:4326")
    with rasterio.open(out) as dataset:
        assert dataset.crs.to_epsg() == 4326
        assert dataset.res == pytest.approx((2 / 111_200,) * 2, rel=0.01)
        assert bool(dataset.overviews(1)) == (name == "cog")
        assert (
            compute_error_against_gdal(dataset.read().transpose(1, 2, 0), source, dataset.crs, dataset.bounds)
            < 1
        )
    assert read_valid_mask(out).sum() == pytest.approx(700**2 / np.cos(np.radians(49.6)), rel=0.01)
    assert name == "gtiff" or cog_validate(out, strict=True)[0]
    assert list_validation_errors(out) == []


def test_res_alone_keeps_the_crs(tmp_path):
    source = write_scene(tmp_path / "in.tif", 200)
    export(source, tmp_path / "out.tif", res="4,8")
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert (dataset.transform, dataset.shape) == (Affine(4, 0, 500_000, 0, -8, 5_500_000), (50, 100))
        assert (
            compute_error_against_gdal(dataset.read().transpose(1, 2, 0), source, dataset.crs, dataset.bounds)
            < 4
        )


def test_matching_grid_is_not_resampled(tmp_path):
    source = write_scene(tmp_path / "in.tif", 100, **make_utm_georeference(2, 500_000.3))
    export(source, tmp_path / "out.tif", dst_crs="EPSG:32633", res=2)
    assert np.array_equal(read_pixels(tmp_path / "out.tif"), read_pixels(source))


def test_geotiff_extends_past_antimeridian(tmp_path):
    source = write_constant_raster(
        tmp_path / "in.tif", RED, **make_utm_georeference(1000, 650_000, 1_900_000, "EPSG:32660")
    )
    export(source, tmp_path / "out.tif", dst_crs="EPSG:4326")
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert (dataset.bounds.left, dataset.bounds.right) == pytest.approx((178.39, 181.23), abs=0.03)
    assert read_valid_mask(tmp_path / "out.tif").mean() > 0.95


@pytest.mark.parametrize(("res", "reason"), [(0.5, "as large as the input"), (1e-13, "past the limits")])
def test_res_in_the_wrong_unit_is_refused(tmp_path, res, reason):
    with pytest.raises(OptionError, match=f"{reason}.*degree"):
        plan_export(write_scene(tmp_path / "in.tif", 100), tmp_path / "out.tif", dst_crs="EPSG:4326", res=res)


@pytest.mark.parametrize("nodata", [None, 0])
def test_rgb8_from_16_bits_and_four_bands(tmp_path, cli, nodata):
    image = make_clear_image(100)
    image[:, :10] = 0
    pixels = np.concatenate([image[::-1], image[:1]]).astype(np.uint16) * 16
    source = write_raster(
        tmp_path / "in.tif", pixels, roles=("blue", "green", "red", "undefined"), nodata=nodata
    )
    cli("run", source, "--out", tmp_path / "out.tif", "--rgb8", "--strength", 0)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert [interpretation.name for interpretation in dataset.colorinterp] == [
            "red",
            "green",
            "blue",
            "alpha",
        ][: 3 + (nodata == 0)]
        assert dataset.nodata is None
        assert np.array_equal(dataset.read((1, 2, 3)), image)
    assert read_valid_mask(tmp_path / "out.tif").mean() == (1 if nodata is None else 0.9)


@pytest.mark.parametrize("validity", ["nodata", "mask", "alpha"])
@pytest.mark.parametrize("co", [{}, {"COMPRESS": "JPEG", "QUALITY": "95"}])
def test_sheet_vrt_equals_mosaic(tmp_path, validity, co):
    valid = ~np.tri(600, 500, -20, dtype=bool)
    pixels, alpha = make_clear_image(600, 500) * valid, valid * np.uint8(255)
    profile = {
        "nodata": {"nodata": 0},
        "mask": {"mask": alpha},
        "alpha": {"roles": ("red", "green", "blue", "alpha")},
    }[validity]
    pixels = np.concatenate([pixels, alpha[None]]) if validity == "alpha" else pixels
    source, out = (
        write_raster(tmp_path / "in.tif", pixels, tags={"NOTE": "<a & b>"}, **profile),
        tmp_path / "out",
    )
    with create_thread_runner(2) as runner:
        assert export(source, out, runner, format="tiles", sheet_size=256, co=co)["sheets"] == 5
    assert np.array_equal(read_valid_mask(out / "mosaic.vrt"), valid)
    assert compute_abs_difference(read_pixels(out / "mosaic.vrt")[:3], pixels[:3])[:, valid].mean() <= (
        3 if co else 0
    )
    with rasterio.open(out / "mosaic.vrt") as actual, rasterio.open(source) as reference:
        assert (actual.crs, actual.transform, actual.tags()["NOTE"]) == (
            reference.crs,
            reference.transform,
            "<a & b>",
        )
    assert list_validation_errors(out) == []


def test_sheets_are_valid_indexed_cogs(tmp_path):
    out = tmp_path / "out"
    export(write_scene(tmp_path / "in.tif", 1100), out, format="tiles", sheet_size=1024)
    features = json.loads((out / "index.geojson").read_text())["features"]
    assert [feature["properties"]["location"] for feature in features] == sorted(
        path.name for path in out.glob("*.tif")
    )
    for feature in features:
        with rasterio.open(out / feature["properties"]["location"]) as sheet:
            bounds = rasterio.warp.transform_bounds(sheet.crs, "EPSG:4326", *sheet.bounds)
        x, y = np.array(feature["geometry"]["coordinates"][0]).T
        assert (x.min(), y.min(), x.max(), y.max()) == pytest.approx(bounds, abs=1e-6)
    with rasterio.open(out / "r000_c000.tif") as sheet:
        assert sheet.overviews(1)
    assert cog_validate(out / "r000_c000.tif", strict=True)[0]
    assert "Feature Count: 4" in run_external_tool("ogrinfo", "-so", "-al", out / "index.geojson")


@pytest.mark.parametrize(
    "georeference",
    [
        make_utm_georeference(1000, 650_000, 1_900_000, "EPSG:32660"),
        make_utm_georeference(1000, -1e5, 1.4e5, "EPSG:3413"),
    ],
)
def test_index_is_split_at_antimeridian(tmp_path, georeference):
    export(write_constant_raster(tmp_path / "in.tif", RED, **georeference), tmp_path / "out", format="tiles")
    (feature,) = json.loads((tmp_path / "out/index.geojson").read_text())["features"]
    west, east = (np.array(polygon[0])[:, 0] for polygon in feature["geometry"]["coordinates"])
    assert (west.max(), east.min()) == (180, -180)


def test_sheets_resume(tmp_path):
    source, out, second_read = write_scene(tmp_path / "in.tif", 768), tmp_path / "out", ReadRecorder()
    with pytest.raises(KeyboardInterrupt):
        export(source, out, wrap=ReadRecorder(5 * 256**2), format="tiles", sheet_size=256)
    assert not out.exists()
    export(source, out, wrap=second_read, format="tiles", sheet_size=256)
    assert second_read.pixel_count == 4 * 256**2
    assert np.array_equal(read_pixels(out / "mosaic.vrt"), read_pixels(source))


def test_overwrite_deletes_only_generated_sheets(tmp_path):
    source, out = write_scene(tmp_path / "in.tif", 300), tmp_path / "out"
    export(source, out, format="tiles", sheet_size=256)
    (out / "r009_c009.tif").write_text("mine")
    with pytest.raises(OutputError, match="--overwrite"):
        plan_export(source, out, format="tiles")
    export(source, out, format="tiles", overwrite=True)
    assert {path.name for path in out.glob("*.tif")} == {"r000_c000.tif", "r009_c009.tif"}
    for name in ("r000_c001.tif", "mosaic.vrt.ovr"):
        (out / name).write_text("mine")
        with pytest.raises(OutputError, match=name):
            plan_export(source, out, format="tiles", sheet_size=256, overwrite=True)
        (out / name).unlink()
