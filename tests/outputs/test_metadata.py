"""The metadata and directory layouts that consumers expect."""

import json
import logging
import os
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
from PIL import Image

from tests.outputs.stores import (
    BLUE,
    RED,
    export,
    list_validation_errors,
    make_utm_georeference,
    make_wgs84_georeference,
    plan_export,
    read_rgba,
    write_constant_raster,
    write_scene,
)
from tests.rasters import compute_abs_difference
from tsdehaze import OptionError, OutputError, dehaze_batch, validate

TEXTURE = "22960_34768_CZ16"  # crosses 11 degrees east
ORTHO4XP = {"format": "ortho4xp", "provider": "CZ", "zoom": 16}


def write_box(path, *bounds):
    return write_constant_raster(path, RED, (40, 40), **make_wgs84_georeference(*bounds, (40, 40)))


@pytest.fixture
def source(tmp_path):
    return write_box(tmp_path / "in.tif", 10.995, 47.29, 11.005, 47.3)


def read_mbtiles_metadata(path):
    with closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT name, value FROM metadata"))


def write_provider(root, content):
    (root / "Providers/Europe").mkdir(parents=True, exist_ok=True)
    (root / "Providers/Europe/CZ.lay").write_bytes(content.encode())
    return root


def test_tms_has_a_document_for_each_consumer(source, tmp_path):
    export(source, tmp_path / "out", format="tms", zoom="9-11")
    cesium, osgearth = (
        ElementTree.parse(tmp_path / "out" / name) for name in ("tilemapresource.xml", "tms.xml")
    )
    assert [node.get("href") for node in cesium.iter("TileSet")] == ["9", "10", "11"]
    assert [node.get("href") for node in osgearth.iter("TileSet")] == [""] * 3
    extent = {key: float(value) for key, value in osgearth.find("DataExtents/DataExtent").items()}
    assert extent == pytest.approx(
        {"minx": 10.995, "miny": 47.29, "maxx": 11.005, "maxy": 47.3, "minlevel": 9, "maxlevel": 11}
    )


def test_base_url_and_attribution_survive_a_merge(source, tmp_path):
    out, options = tmp_path / "out", {"zoom": "11-12", "attribution": "© A & <b>B"}
    export(source, out, format="xyz", zoom="11-12")
    assert "--base-url" in validate(out).warnings[0]
    export(source, out, format="xyz", merge=True, base_url="https://example.com/tiles/", **options)
    export(source, out, format="xyz", merge=True)
    document = json.loads((out / "tiles.json").read_bytes())
    assert document["tiles"] == ["https://example.com/tiles/{z}/{x}/{y}.png"]
    assert (validate(out).faults, validate(out).warnings) == ([], [])
    export(source, tmp_path / "out.mbtiles", **options)
    export(source, tmp_path / "out.mbtiles", merge=True)
    attribution = read_mbtiles_metadata(tmp_path / "out.mbtiles")["attribution"]
    assert attribution == document["attribution"] == "© A &amp; &lt;b&gt;B"
    (out / "tiles.json").write_text(json.dumps(document | {"tiles": ["{z}/{x}/{y}.png"]}))
    assert "no absolute tile URL" in list_validation_errors(out)[0]


@pytest.mark.parametrize(
    "boxes", [[(179.9, -17, 180.1, -16.8)], [(10, 47, 10.2, 47.2), (20, 40, 20.2, 40.2)]]
)
def test_mbtiles_centre_is_within_the_data(tmp_path, boxes):
    for index, box in enumerate(boxes):
        export(write_box(tmp_path / f"{index}.tif", *box), tmp_path / "out.mbtiles", merge=True, zoom="11-12")
    longitude, latitude, _ = map(float, read_mbtiles_metadata(tmp_path / "out.mbtiles")["center"].split(","))
    assert any(
        west <= longitude % 360 <= east and south <= latitude <= north for west, south, east, north in boxes
    )
    assert list_validation_errors(tmp_path / "out.mbtiles") == []


@pytest.mark.parametrize(
    ("content", "directories"),
    [
        ("extent=CZ\r\nimagery_dir=code\r\n", ["CZ"]),
        ("# imagery_dir=code\nimagery_dir=normal # comment\n", ["+47+010", "+47+011"]),
        ("imagery_dir=Czech [2020]", ["Czech [2020]"]),
        ("extent=CZ\n", ["+40+010/+47+010", "+40+010/+47+011"]),
    ],
)
def test_ortho4xp_layout_follows_the_provider(source, tmp_path, content, directories):
    out = write_provider(tmp_path / "out", content)
    writer = plan_export(source, out, background="grey", **ORTHO4XP)
    (tile,) = writer.scheme.tile_grid.list_tiles(writer.store.boxes, 12)
    names = [f"Orthophotos/{directory}/CZ_16/{TEXTURE}.jpg" for directory in directories]
    for name in names:
        (out / name).parent.mkdir(parents=True)
        (out / name).touch()
    assert sorted(writer.scheme.iter_files(out)) == [(name, tile) for name in names]


def test_ortho4xp_rejects_unusable_provider(source, tmp_path):
    out = write_provider(tmp_path / "out", "imagery_dir=../..")
    with pytest.raises(OptionError, match="not a directory within Orthophotos"):
        plan_export(source, out, **ORTHO4XP)
    with pytest.raises(OptionError, match=r"has no BI\.lay; give --provider one of CZ"):
        plan_export(source, out, format="ortho4xp")


def test_ortho4xp_merges_over_a_download(source, tmp_path):
    out = write_provider(tmp_path / "out", "imagery_dir=code\n")
    path, dds_name = (
        out / f"Orthophotos/CZ/CZ_16/{TEXTURE}.jpg",
        f"Tiles/zOrtho4XP_+47+011/textures/{TEXTURE}.dds",
    )
    for parent in (path.parent, (out / dds_name).parent):
        parent.mkdir(parents=True)
    Image.new("RGB", (4096, 4096), BLUE).save(path)
    (out / dds_name).touch()
    os.utime(out / dds_name, (0, 0))
    download = path.read_bytes()
    with pytest.raises(OutputError, match="--merge"):
        dehaze_batch(source, out, strength=0, **ORTHO4XP)
    assert export(source, out, merge=True, **ORTHO4XP)["stale_textures"] == [dds_name]
    pixels = read_rgba(path)[::16, ::16, :3]
    assert compute_abs_difference(pixels[0], BLUE).max() < 4
    assert (compute_abs_difference(pixels, RED).max(axis=2) < 4).any()
    assert path.with_suffix(".jpg.bak").read_bytes() == download
    validation = validate(out)
    assert (validation.faults, dds_name in validation.warnings[0]) == ([], True)
    write_provider(out, "imagery_dir=normal\n")
    assert "looks for CZ by imagery_dir=normal" in list_validation_errors(out)[0]


def test_msfs_project_is_complete_and_keeps_edits(tmp_path):
    source, out = write_scene(tmp_path / "in.tif", 8, 0.3), tmp_path / "Zürich <&> LSZH"
    export(source, out, format="msfs")
    (project_path,) = out.glob("*.xml")
    package_path = out / ElementTree.parse(project_path).findtext("Packages/Package").replace("\\", "/")
    package = ElementTree.parse(package_path)
    assert (package_path.stem, package.findtext("ItemSettings/Title")) == (
        "tsdehaze-aerial-z-rich-lszh",
        out.name,
    )
    asset_directory = out / package.findtext("AssetGroups/AssetGroup/AssetDir").replace("\\", "/")
    assert (asset_directory / "CGLBuilderConfig.xml").exists()
    package_path.write_bytes(edited := package_path.read_bytes().replace(b"0.1.0", b"2.0.0"))
    out = out.rename(tmp_path / "renamed")
    export(source, out, format="msfs", overwrite=True)
    assert [path.read_bytes() for path in out.glob("PackageDefinitions/*")] == [edited]
    assert list_validation_errors(out) == []
    (out / project_path.name).unlink()
    assert "No project file" in list_validation_errors(out)[0]


@pytest.mark.parametrize("options", [{}, {"dst_crs": "EPSG:4326"}])
def test_gdal_reads_world_files(tmp_path, options):
    source = write_scene(tmp_path / "in.tif", 300, 0.5)
    export(source, tmp_path / "out", format="tiles", sheet_size=256, **options)
    for path in (tmp_path / "out").glob("*.tif"):
        assert "e" not in path.with_suffix(".tfw").read_text()
        with rasterio.open(path) as tagged, rasterio.open(path, GEOREF_SOURCES="WORLDFILE") as sheet:
            assert sheet.crs is None
            assert np.allclose(~tagged.transform @ sheet.transform, np.eye(3).ravel(), atol=1e-5)
    assert list_validation_errors(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("name", "options"),
    [("out.mbtiles", {"zoom": 12}), ("out.tif", {"dst_crs": "EPSG:4326"}), ("out", {"format": "p3d"})],
)
def test_missing_datum_grid_is_reported(tmp_path, caplog, name, options):
    source = write_scene(
        tmp_path / "in.tif", 100, **make_utm_georeference(0.5, 400_000, 300_000, "EPSG:27700")
    )
    report = export(source, tmp_path / name, **options)
    if report.get("datum_accuracy_m") == 1:
        pytest.skip("the OSTN15 grid is installed")
    assert report["datum_accuracy_m"] == 2
    assert (
        "accuracy of 2 m, and a pixel is 0.5 m; for 1 m, run `pyproj sync --file uk_os_OSTN15" in caplog.text
    )


@pytest.mark.parametrize(("crs", "metres"), [("EPSG:27700", 5), ("EPSG:32633", 0.1), ("EPSG:3857", 0.1)])
def test_accuracy_within_a_pixel_is_not_reported(tmp_path, caplog, crs, metres):
    caplog.set_level(logging.INFO)
    source = write_scene(tmp_path / "in.tif", 20, **make_utm_georeference(metres, 400_000, 300_000, crs))
    assert "datum_accuracy_m" not in export(source, tmp_path / "out.tif", dst_crs="EPSG:4326")
    assert "accuracy" not in caplog.text
