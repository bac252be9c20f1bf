import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from tests.outputs.stores import RED, make_utm_georeference, plan_export, write_constant_raster
from tests.rasters import write_raster
from tsdehaze.cli.run import command
from tsdehaze.core.errors import InputError, OptionError, OutputError
from tsdehaze.outputs.registry import get_output_suffix, is_mergeable
from tsdehaze.settings.formats import FORMATS
from tsdehaze.settings.output import OutputOptions


@pytest.fixture
def source(tmp_path):
    return write_constant_raster(tmp_path / "in.tif", RED, (20, 20))


def test_every_option_is_a_flag():
    assert {option.name for option in fields(OutputOptions)} <= {flag.name for flag in command.params}


@pytest.mark.parametrize(
    ("name", "expected_format"),
    [("a.tif", "cog"), ("a.TIFF", "cog"), ("a.mbtiles", "mbtiles"), ("a.gpkg", "gpkg")],
)
def test_suffix_chooses_the_format(source, name, expected_format):
    assert plan_export(source, source.with_name(name)).format == expected_format


@pytest.mark.parametrize(
    ("zoom", "levels"),
    [("3-9", (3, 9)), ("-10-8", (-10, 8)), ("-10--2", (-10, -2)), (7, (7, 7)), ([0, 4], (0, 4))],
)
def test_zoom_range_is_parsed(zoom, levels):
    assert OutputOptions(zoom=zoom).parse_zoom_range() == levels


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("a.bmp", {}, "--format"),
        ("a.tif", {"format": "xyz"}, "suffix of another format"),
        ("a.gpkg", {"format": "mbtiles"}, "suffix of another format"),
        ("a", {"format": "kml"}, "unknown"),
        ("a.tif", {"zoom": 0}, "--zoom applies to"),
        ("a.tif", {"merge": True}, "--merge applies to"),
        ("a.tif", {"dst_crs": "EPSG:0"}, "not the CRS of a map"),
        ("a.tif", {"dst_crs": "EPSG:4978"}, "not the CRS of a map"),
        ("a.tif", {"res": "nan"}, "not a pixel size"),
        ("a.tif", {"res": 0}, "not a pixel size"),
        ("a.mbtiles", {"grid": "geodetic"}, "--grid applies to"),
        ("a.gpkg", {"co": {"COMPRESS": "JPEG"}}, "--co applies to"),
        ("a.gpkg", {"quality": 80}, "lossless"),
        ("a.gpkg", {"quality": 0}, "from 1 to 100"),
        ("a.gpkg", {"tile_size": 300}, "power of two"),
        ("a.gpkg", {"tile_size": 4096}, "maximum for gpkg is 1024"),
        ("a.gpkg", {"zoom": "9-3"}, "not a range"),
        ("a.gpkg", {"zoom": "0-30"}, "0 to 24"),
        ("a.gpkg", {"background": "300,0,0"}, "neither a colour nor a file"),
        ("a.gpkg", {"background": "missing.tif"}, "neither a colour nor a file"),
        ("a.gpkg", {"merge": True, "overwrite": True}, "only one"),
        ("a", {"format": "cdb", "selectors": "S003_T013"}, "not an imagery component"),
        ("a", {"format": "xyz", "tile_format": "dds"}, "does not apply to xyz"),
        ("a", {"format": "flightgear", "tile_format": "jpeg"}, "one of png, dds"),
        ("a", {"format": "xplane", "tile_size": 8192}, "maximum for xplane"),
        ("a", {"format": "xplane", "tile_size": 64}, "minimum for xplane"),
        ("a", {"format": "xyz", "base_url": "tiles/"}, "absolute"),
        ("a", {"format": "xyz", "base_url": "https://user:secret@example.com/"}, "without credentials"),
        ("a", {"format": "xyz", "grid": "geodetic", "attribution": "x"}, "only --grid mercator"),
        ("a", {"format": "cdb", "zoom": "0-8"}, "every level"),
        ("a", {"format": "msfs", "zoom": 19}, "--zoom applies to"),
        ("a", {"format": "ortho4xp", "zoom": "16-17"}, "one level"),
        ("a", {"format": "ortho4xp", "provider": "../BI"}, "provider code"),
        ("a", {"format": "p3d", "sheet_size": 8192}, "maximum for p3d is 4096"),
        ("a", {"format": "tiles", "co": {"COMPRESS": "RAR"}}, "COMPRESS"),
    ],
)
def test_invalid_options_are_rejected(source, name, options, reason):
    with pytest.raises(OptionError, match=reason):
        plan_export(source, source.with_name(name), **options)


@pytest.mark.parametrize(
    "options", [{"format": "msfs"}, {"format": "cdb", "zoom": 23}, {"format": "tiles", "res": 1}]
)
def test_output_past_the_limits_is_refused(tmp_path, options):
    with pytest.raises(OptionError, match="past the limit"):
        plan_export(
            write_constant_raster(tmp_path / "in.tif", RED, **make_utm_georeference(4000)),
            tmp_path / "out",
            **options,
        )


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"cog", "gtiff", "jpeg", "png", "jp2"}))
def test_input_without_georeference_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="not georeferenced"):
        plan_export(write_constant_raster(tmp_path / "in.tif", RED, crs=None), tmp_path / "out", format=name)


def test_metre_coordinates_in_geographic_crs_are_rejected(tmp_path):
    with pytest.raises(InputError, match="check its CRS"):
        plan_export(write_constant_raster(tmp_path / "in.tif", RED, crs="EPSG:4326"), tmp_path / "out.gpkg")


def test_invalid_backgrounds_are_rejected(source, tmp_path):
    wide = write_raster(tmp_path / "wide.tif", np.ones((3, 9, 9), np.uint16))
    for path, reason in (
        (wide, "8-bit"),
        (write_constant_raster(tmp_path / "lost.tif", RED, crs=None), "not georeferenced"),
    ):
        with pytest.raises(InputError, match=f"{path.name}.*{reason}"):
            plan_export(source, tmp_path / "out.gpkg", background=path)


def test_output_path_of_wrong_type_is_rejected(source, tmp_path):
    (tmp_path / "file").touch()
    for name, out in (("xyz", "file"), ("flightgear", "file"), ("tiles", "file"), ("gpkg", ".")):
        with pytest.raises(OutputError, match=r"is a (file|directory)"):
            plan_export(source, tmp_path / out, format=name, overwrite=True)


@pytest.mark.parametrize("name", FORMATS)
def test_dry_run_writes_nothing(source, tmp_path, cli, name):
    options = ["--background=grey"] if "background" in FORMATS[name].options else []
    cli("run", source, "--out", tmp_path / "out", "--format", name, "--dry-run", *options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("path", "name", "mergeable", "suffix"),
    [
        ("dir", None, False, ".tif"),
        ("v1.2", "gtiff", False, ".tif"),
        ("dir", "tiles", False, ""),
        ("dir", "p3d", False, ""),
        ("dir", "cdb", True, ""),
        ("a.gpkg", None, True, ".gpkg"),
    ],
)
def test_batch_mergeability_and_suffix(path, name, mergeable, suffix):
    options = OutputOptions(format=name)
    assert (is_mergeable(Path(path), options), get_output_suffix(Path(path), options)) == (mergeable, suffix)


def test_plain_geotiff_imports_no_pyramid_code(source, tmp_path):
    code = (
        "import sys, tsdehaze; tsdehaze.dehaze_file(*sys.argv[1:], strength=0); "
        "print({'pyproj', 'tsdehaze.outputs.pyramid'} & set(sys.modules))"
    )
    arguments = [sys.executable, "-c", code, source, tmp_path / "out.tif"]
    assert subprocess.run(arguments, check=True, capture_output=True, text=True).stdout.strip() == "set()"
