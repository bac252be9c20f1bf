"""xyz, tms, mbtiles and gpkg, as other software reads them."""

import json
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import morecantile
import numpy as np
import pytest
import rasterio
from affine import Affine

from tests.outputs.stores import (
    BLUE,
    RED,
    ReadRecorder,
    compute_error_against_gdal,
    export,
    find_web_tiles,
    list_validation_errors,
    make_utm_georeference,
    make_wgs84_georeference,
    plan_export,
    read_public_files,
    read_rgba,
    run_external_tool,
    write_constant_raster,
    write_scene,
)
from tests.rasters import compute_abs_difference, make_clear_image, write_raster
from tsdehaze.core.errors import InputError

MERCATOR, GEODETIC = (morecantile.tms.get(name) for name in ("WebMercatorQuad", "WorldCRS84Quad"))
GRIDS = {"mercator": (MERCATOR, "EPSG:3857"), "geodetic": (GEODETIC, "EPSG:4326")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("web") / "in.tif")


@pytest.mark.parametrize(
    ("name", "grid", "tile_format", "size"),
    [
        ("xyz", "mercator", "png", 256),
        ("xyz", "geodetic", "webp", 256),
        ("tms", "mercator", "jpeg", 512),
        ("tms", "geodetic", "png", 256),
    ],
)
def test_tiles_match_gdals_warp(source, tmp_path, name, grid, tile_format, size):
    out, options = (
        tmp_path / "out",
        {"format": name, "grid": grid, "tile_format": tile_format, "tile_size": size},
    )
    options["background"] = "grey" if tile_format == "jpeg" else None
    size_estimate, report = (
        plan_export(source, out, **options).estimate_size(),
        export(source, out, **options),
    )
    tiles, finest = find_web_tiles(out), report["zoom"][1]
    assert finest == (16 if size == 256 else 15)
    assert report["tiles"] == len(tiles) == size_estimate.files
    assert 0.3 < size_estimate.size / report["bytes"] < 3
    assert {level for level, _, _ in tiles} == set(range(finest + 1))
    matrices, crs = GRIDS[grid]
    for (level, column, row), path in find_web_tiles(out, finest).items():
        bounds = matrices.xy_bounds(column, 2**level - 1 - row if name == "tms" else row, level)
        if tile_format == "png" or (read_rgba(path)[..., :3] != 128).any(axis=2).mean() > 0.9:
            assert compute_error_against_gdal(read_rgba(path), source, crs, bounds) < (
                1 if tile_format == "png" else 5
            )
    assert list_validation_errors(out) == []
    assert {path.name for path in tmp_path.iterdir()} == {"out"}


def test_every_level_matches_gdal_raster_tile(source, tmp_path, cli):
    cli("run", source, "--out", tmp_path / "ours", "--format", "xyz", "--strength", 0, "--zoom", "13-16")
    levels = (
        "--min-zoom",
        13,
        "--max-zoom",
        16,
        "--resampling",
        "bilinear",
        "--overview-resampling",
        "average",
    )
    run_external_tool(
        "gdal", "raster", "tile", "--skip-blank", "--num-threads", 1, *levels, source, tmp_path / "gdal"
    )
    actual, reference = find_web_tiles(tmp_path / "ours"), find_web_tiles(tmp_path / "gdal")
    assert actual.keys() == reference.keys()
    for key, path in actual.items():
        image, expected = read_rgba(path), read_rgba(reference[key])
        assert compute_abs_difference(image[..., 3], expected[..., 3]).mean() < 1
        assert compute_abs_difference(image, expected)[expected[..., 3] == 255].mean() < 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.mbtiles", {}),
        ("out.mbtiles", {"tile_format": "jpeg", "background": "grey"}),
        ("out.gpkg", {}),
        ("out.gpkg", {"tile_format": "jpeg", "grid": "geodetic"}),
        ("out.gpkg", {"tile_format": "webp", "zoom": "12-16"}),
    ],
)
def test_gdal_reads_one_file_stores(source, tmp_path, name, options):
    export(source, tmp_path / name, **options)
    with rasterio.open(tmp_path / name) as dataset:
        assert dataset.overviews(1)[:2] == [2, 4]
        image = dataset.read().transpose(1, 2, 0)
        assert compute_error_against_gdal(image, source, dataset.crs, dataset.bounds) < (5 if options else 1)
    assert list_validation_errors(tmp_path / name) == []
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["xyz", "tms"])
def test_gdal_tile_client_reads_directory(source, tmp_path, name):
    export(source, tmp_path / "out", format=name, grid="geodetic", zoom=16)
    window = {"UpperLeftX": -180, "UpperLeftY": 90, "LowerRightX": 180, "LowerRightY": -90, "TileLevel": 16}
    window |= {"TileCountX": 2, "TileCountY": 1, "YOrigin": "top" if name == "xyz" else "bottom"}
    description = (
        f"<GDAL_WMS><Service name='TMS'><ServerUrl>{tmp_path.as_uri()}/out/${{z}}/${{x}}/${{y}}.png</ServerUrl>"
        f"</Service><DataWindow>{''.join(f'<{key}>{value}</{key}>' for key, value in window.items())}</DataWindow>"
        "<BlockSizeX>256</BlockSizeX><BlockSizeY>256</BlockSizeY><BandsCount>4</BandsCount></GDAL_WMS>"
    )
    with rasterio.open(description) as dataset:
        middle = dataset.window(15.004, 49.643, 15.012, 49.649).round_offsets().round_lengths()
        image = dataset.read(window=middle).transpose(1, 2, 0)
        assert compute_error_against_gdal(image, source, "EPSG:4326", dataset.window_bounds(middle)) < 1


def test_jpeg_geopackage_has_png_at_its_edges(source, tmp_path):
    export(source, tmp_path / "it's; a.gpkg", tile_format="jpeg", zoom=16)
    with closing(sqlite3.connect(tmp_path / "it's; a.gpkg")) as database:
        assert {data[:2] for (data,) in database.execute("SELECT tile_data FROM imagery")} == {
            b"\xff\xd8",
            b"\x89P",
        }
        assert database.execute("SELECT identifier FROM gpkg_contents").fetchall() == [("it's; a",)]
        assert database.execute("PRAGMA application_id").fetchone() == (0x47504B47,)
        assert not database.execute("PRAGMA foreign_key_check").fetchall()


def test_tilejson(source, tmp_path):
    export(source, tmp_path / "out", format="xyz", zoom=(3, 9))
    report = json.loads((tmp_path / "out/tiles.json").read_text())
    assert (report["minzoom"], report["maxzoom"], report["tiles"]) == (3, 9, ["{z}/{x}/{y}.png"])
    assert report["bounds"] == pytest.approx([15, 49.6399, 15.0194, 49.6525], abs=1e-4)
    assert not (tmp_path / "out/tilemapresource.xml").exists()


@pytest.mark.parametrize(
    ("grid", "pixel", "west", "origin"),
    [("mercator", 156543.03392804097, 1669792.36, -20037508.342789244), ("geodetic", 0.703125, 15, -180)],
)
def test_tilemapresource(source, tmp_path, grid, pixel, west, origin):
    out = tmp_path / "Rhône & Co"
    export(source, out, format="tms", grid=grid, zoom="0-9")
    root = ElementTree.parse(out / "tilemapresource.xml").getroot()
    assert (root.findtext("Title"), root.findtext("SRS")) == ("Rhône & Co", GRIDS[grid][1])
    assert root.find("TileSets").get("profile") == f"global-{grid}"
    sets = [(int(node.get("order")), float(node.get("units-per-pixel"))) for node in root.iter("TileSet")]
    assert sets == [(level, pytest.approx(pixel / 2**level)) for level in range(10)]
    assert float(root.find("BoundingBox").get("minx")) == pytest.approx(west)
    assert float(root.find("Origin").get("x")) == pytest.approx(origin)
    run_external_tool("xmllint", "--noout", out / "tilemapresource.xml")


def test_geodetic_world_has_two_tiles_at_level_0(tmp_path):
    pixels = make_clear_image(256, 512)
    export(
        write_raster(tmp_path / "in.tif", pixels, **make_wgs84_georeference(-180, -90, 180, 90, (256, 512))),
        tmp_path / "out",
        format="tms",
        grid="geodetic",
    )
    tiles = find_web_tiles(tmp_path / "out")
    assert tiles.keys() == {(0, 0, 0), (0, 1, 0)}
    assert np.array_equal(
        np.hstack([read_rgba(tiles[0, x, 0]) for x in (0, 1)])[..., :3], pixels.transpose(1, 2, 0)
    )


@pytest.mark.parametrize(
    "georeference",
    [
        make_utm_georeference(1000, 650_000, 1_900_000, "EPSG:32660"),
        make_wgs84_georeference(178.5, 14.5, 181.5, 17, (300, 300)),
        make_wgs84_georeference(-181.5, 14.5, -178.5, 17, (300, 300)),
        make_utm_georeference(1050, 19_880_000, 1_900_000, "EPSG:3857"),
    ],
)
def test_tiles_wrap_at_antimeridian(tmp_path, georeference):
    report = export(
        write_constant_raster(tmp_path / "in.tif", RED, **georeference), tmp_path / "out", format="xyz"
    )
    finest = find_web_tiles(tmp_path / "out", 8)
    assert report["zoom"] == [0, 8]
    assert {0, 255} <= {column for _, column, _ in finest} <= {0, 1, 254, 255}
    assert sum((read_rgba(path)[..., 3] > 0).sum() for path in finest.values()) == pytest.approx(
        260_000, rel=0.05
    )


def test_geodetic_tiles_cover_pole(tmp_path):
    source = write_constant_raster(
        tmp_path / "in.tif", RED, (100, 100), **make_utm_georeference(4000, -230_000, 170_000, "EPSG:3031")
    )
    report = export(source, tmp_path / "out", format="tms", grid="geodetic")
    assert report["zoom"] == [0, 5]
    last_rows = [read_rgba(find_web_tiles(tmp_path / "out", 5)[5, column, 0])[-1] for column in range(64)]
    assert (np.array(last_rows) == (*RED, 255)).all()
    with pytest.raises(InputError, match="Mercator ends"):
        plan_export(source, tmp_path / "other", format="xyz")


@pytest.mark.parametrize(("tile_format", "tolerance"), [("png", 1), ("webp", 6)])
def test_no_level_has_a_fringe(tmp_path, tile_format, tolerance):
    visible = np.tri(500, 500, dtype=bool) & (np.random.default_rng(0).random((500, 500)) > 0.01)
    pixels = np.uint8(RED)[:, None, None] * visible
    rotated = make_utm_georeference(2)["transform"] @ Affine.rotation(20)
    source = write_raster(tmp_path / "in.tif", pixels, nodata=0, transform=rotated)
    report = export(source, tmp_path / "out", format="xyz", tile_format=tile_format)
    assert "filled_share" not in report
    for path in find_web_tiles(tmp_path / "out").values():
        assert read_rgba(path)[..., 3].any()
        image = read_rgba(path)[read_rgba(path)[..., 3] >= (tile_format == "webp")]
        assert compute_abs_difference(image[..., :3], RED).max() <= tolerance


def test_partial_alpha_is_kept_and_blends_with_background(tmp_path):
    source = write_constant_raster(
        tmp_path / "in.tif", (*RED, 102), roles=("red", "green", "blue", "alpha"), **make_utm_georeference(2)
    )
    middle = MERCATOR.tile(15.004, 49.65, 17)
    for background, expected in ((None, (*RED, 102)), ("20,60,220", (92, 52, 144, 255))):
        export(source, tmp_path / "out", format="xyz", zoom=17, background=background, overwrite=True)
        assert (read_rgba(find_web_tiles(tmp_path / "out")[17, middle.x, middle.y]) == expected).all()


@pytest.mark.parametrize(
    ("background", "colour"), [("grey", (128,) * 3), ("#143cdc", BLUE), ("navy", (0, 0, 128))]
)
def test_jpeg_tiles_are_filled(tmp_path, background, colour):
    source = write_constant_raster(
        tmp_path / "in.tif", RED, (128, 128), **make_wgs84_georeference(0, -90, 90, 0, (128, 128))
    )
    report = export(
        source, tmp_path / "out", format="xyz", grid="geodetic", tile_format="jpeg", background=background
    )
    assert (report["filled_share"], report["filled_tiles"]) == (0.75, ["0/1/0.jpg"])
    image = read_rgba(tmp_path / "out/0/1/0.jpg")[..., :3]
    assert compute_abs_difference(image[:120], colour).max() < 4
    assert compute_abs_difference(image[136:, :120], RED).max() < 4


def test_background_raster_fills_every_level(tmp_path):
    world = write_constant_raster(
        tmp_path / "world.tif", BLUE, (20, 20), **make_wgs84_georeference(0, 0, 180, 90, (20, 20))
    )
    export(
        write_constant_raster(tmp_path / "in.tif", RED, **make_utm_georeference(30)),
        tmp_path / "out",
        format="xyz",
        background=world,
        zoom="0-11",
    )
    for (level, _, _), path in find_web_tiles(tmp_path / "out").items():
        image = read_rgba(path).astype(int)
        assert (image[..., 3] == 255).mean() == (1 if level else 0.25)
        assert (
            compute_abs_difference(image[..., 0] + image[..., 2], 235).max() <= 7
        )  # red, blue, or a mix of the two


def test_empty_tiles_are_skipped_and_each_pixel_is_read_once(tmp_path):
    pixels = np.zeros((1, 2600, 2600), np.uint8)
    pixels[:, :100, :100] = pixels[:, -100:, -100:] = 90
    recorder, source = ReadRecorder(), write_raster(tmp_path / "in.tif", pixels, nodata=0, tiled=True)
    export(source, tmp_path / "out", wrap=recorder, format="xyz", zoom=18)
    assert 2 <= len(read_public_files(tmp_path / "out")) - 1 <= 8
    assert recorder.pixel_count == pixels.size


def test_input_without_a_valid_pixel_is_refused(tmp_path):
    with pytest.raises(InputError, match="no tile"):
        export(
            write_constant_raster(tmp_path / "in.tif", (0, 0, 0), nodata=0), tmp_path / "out", format="xyz"
        )
    assert not (tmp_path / "out").exists()
