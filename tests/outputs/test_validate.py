import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.outputs.stores import (
    RED,
    export,
    list_validation_errors,
    make_wgs84_georeference,
    write_constant_raster,
    write_scene,
)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("written")
    source = write_scene(directory / "in.tif", 600, **make_wgs84_georeference(0, 0, 1, 1, (600, 600)))
    export(source, directory / "tms", format="tms", tile_format="jpeg")
    export(source, directory / "cdb", format="cdb", zoom=-3)
    export(source, directory / "tiles", format="tiles", sheet_size=512)
    export(source, directory / "a.mbtiles")
    export(source, directory / "a.tif")
    export(source, directory / "a.png")
    return directory


@pytest.fixture
def copied_outputs(outputs, tmp_path):
    return shutil.copytree(outputs, tmp_path / "copy")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


@pytest.mark.parametrize("name", ["tms", "cdb", "tiles", "a.mbtiles", "a.tif", "a.png"])
def test_valid_outputs_pass(outputs, cli, name):
    result = json.loads(cli("validate", outputs / name, "--json", "-q").stdout)
    assert (result["ok"], result["faults"]) == (True, [])
    assert result["checked"] > 0


@pytest.mark.parametrize(
    ("name", "pattern", "damage", "message"),
    [
        ("tms", "5/*/*", lambda path: path.unlink(), "lacks its parent, 5/"),
        ("tms", "10/*/*", lambda path: path.unlink(), "tiles were written"),
        ("tms", "10/*/*", truncate_file, "truncated"),
        ("tms", "10/*/*", lambda path: path.write_bytes(b""), "not an image"),
        (
            "tms",
            "10/*/*",
            lambda path: write_constant_raster(path, RED, (255, 256), driver="JPEG"),
            "is 256 x 255 px",
        ),
        (
            "tms",
            "10/*/*",
            lambda path: write_constant_raster(path, RED, (256, 256), driver="PNG"),
            "not a jpg file",
        ),
        ("tms", "10/*/*", lambda path: path.rename(path.with_name("4096.jpg")), "not the name of a tile"),
        ("tms", "*.xml", truncate_file, "is damaged"),
        ("cdb", "**/*LC03*", truncate_file, "cannot be decoded"),
        ("cdb", "**/*LC10*", lambda path: path.unlink(), "lacks its parent"),
        ("cdb", "**/*LC03*", lambda path: path.rename(str(path).replace("LC03", "LC02")), "not 256 x 256"),
        ("cdb", "Metadata/*.xml", lambda path: path.unlink(), "Version.xml is missing"),
        ("tiles", "r000_c000.tfw", lambda path: path.write_text("1 0 0 -1 0 0"), "contradicts the GeoTIFF"),
        ("cdb", "**/*LC03*", lambda path: path.write_bytes(b""), "is not an image"),
        ("cdb", "Metadata/Schema", lambda path: path.rmdir(), "Metadata/Schema is missing"),
        ("cdb", "Tiles", lambda path: path.with_name("notes.txt").touch(), "does not permit notes.txt"),
        ("tms", "tms.xml", lambda path: shutil.copy(path, path.with_name("tilemapresource.xml")), "Cesium"),
        ("tms", "tile*.xml", lambda path: shutil.copy(path, path.with_name("tms.xml")), "osgEarth needs"),
        ("tiles", "r001_c001.tif", lambda path: path.unlink(), "is missing"),
        ("tiles", "r000_c000.tif", truncate_file, "cannot be read"),
    ],
)
def test_damaged_directory_fails(copied_outputs, cli, name, pattern, damage, message):
    damage(next((copied_outputs / name).glob(pattern)))
    assert message in cli("validate", copied_outputs / name, status=1).stdout


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("DELETE FROM tiles WHERE zoom_level = 4", "lacks its parent"),
        ("UPDATE metadata SET value = '90,0,9' WHERE name = 'center'", "no tile at the metadata's `center`"),
        ("DELETE FROM metadata WHERE name = 'format'", "lacks `format`"),
        ("DELETE FROM tiles", "no tile"),
        ("UPDATE tiles SET tile_data = substr(tile_data, 1, 200) WHERE zoom_level = 4", "truncated"),
        ("UPDATE tiles SET tile_data = NULL WHERE zoom_level = 4", "missing"),
        ("UPDATE tiles SET tile_row = -1 WHERE zoom_level = 0", "not the name of a tile"),
    ],
)
def test_damaged_database_fails(copied_outputs, statement, message):
    with closing(sqlite3.connect(copied_outputs / "a.mbtiles")) as database, database:
        database.execute(statement)
    assert message in " ".join(list_validation_errors(copied_outputs / "a.mbtiles"))


@pytest.mark.parametrize("name", ["a.mbtiles", "a.tif", "a.png"])
def test_truncated_file_fails(copied_outputs, name):
    truncate_file(copied_outputs / name)
    assert list_validation_errors(copied_outputs / name)


def test_damaged_overview_fails(copied_outputs):
    data = bytearray((copied_outputs / "a.tif").read_bytes())
    data[20_000:30_000] = bytes(10_000)  # the overviews' pixels come first
    (copied_outputs / "a.tif").write_bytes(data)
    assert list_validation_errors(copied_outputs / "a.tif")


def test_cdb_validates_without_manifest(copied_outputs):
    shutil.rmtree(copied_outputs / "cdb/ExtMetadata")
    assert list_validation_errors(copied_outputs / "cdb") == []


@pytest.mark.parametrize("name", ["missing", ".", "tms/tilemapresource.xml"])
def test_unknown_format_fails(outputs, cli, name):
    assert "Error: " in cli("validate", outputs / name, status=1).stderr
