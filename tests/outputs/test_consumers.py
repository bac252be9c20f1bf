"""Outputs in real consumers and in their validators. `.ci/run` installs them, and a test skips without its own."""

import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from jpylyzer import jpylyzer
from playwright.sync_api import sync_playwright
from pmtiles.convert import mbtiles_to_pmtiles
from pmtiles.reader import MmapSource, all_tiles

from tests.outputs.stores import (
    GREY_CDB,
    export,
    find_web_tiles,
    make_wgs84_georeference,
    run_external_tool,
    write_scene,
)
from tests.rasters import write_raster

# The north-west, north-east, south-west and south-east quadrant. A flip or a wrong tile shows as a wrong colour.
QUADRANT_COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220), (220, 220, 30)]
BOUNDS, VIEW_BOUNDS = (11, 47, 12, 48), (10.75, 46.75, 12.25, 48.25)
POINTS = [(11.45, 47.55), (11.55, 47.55), (11.45, 47.45), (11.55, 47.45), (10.9, 47.5), (11.5, 48.1)]
EXPECTED_COLOURS = np.array([*QUADRANT_COLOURS, (0, 0, 0), (0, 0, 0)])  # transparent outside `BOUNDS`
# WebGL runs in software. Only the loopback address resolves.
BROWSER_FLAGS = (
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def web_root(tmp_path):
    """Yield the URL at which `tmp_path` is served, with the web clients in it."""
    node_modules = Path(os.environ.get("TSDEHAZE_TEST_NODE_MODULES", "node_modules"))
    if not (
        shutil.which("chromium") and all((node_modules / name).is_dir() for name in ("cesium", "maplibre-gl"))
    ):
        pytest.skip("needs Chromium, and cesium and maplibre-gl in TSDEHAZE_TEST_NODE_MODULES")
    (tmp_path / "node_modules").symlink_to(node_modules.resolve())
    shutil.copy(Path(__file__).with_name("web_clients.js"), tmp_path)
    (tmp_path / "index.html").write_text("<!doctype html><body></body>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def sample_colours(web_root):
    """Yield a function that calls one of web_clients.js, and returns the colours at `POINTS`."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
        ).new_page()
        page.goto(web_root)
        script = "async ([name, options]) => (await import('/web_clients.js'))[name](options)"
        yield lambda name, **options: page.evaluate(
            script, [name, {"bounds": [*VIEW_BOUNDS], "points": [*map(list, POINTS)], **options}]
        )


@pytest.fixture
def quadrants(tmp_path):
    pixels = np.reshape(np.uint8(QUADRANT_COLOURS).T, (3, 2, 2)).repeat(64, axis=1).repeat(64, axis=2)
    return write_raster(tmp_path / "quadrants.tif", pixels, **make_wgs84_georeference(*BOUNDS, (128, 128)))


def run_gdal_validator(name, *arguments):
    """Run one of GDAL's sample scripts with the Python of the GDAL installation. It exits with 1 on an error."""
    python = Path(shutil.which("gdal") or pytest.skip("GDAL is not installed")).with_name("python")
    if not shutil.which(python) or subprocess.run([python, "-I", "-c", "import osgeo_utils"]).returncode:
        pytest.skip("GDAL's Python bindings are not installed")
    return run_external_tool(python, "-I", "-m", f"osgeo_utils.samples.{name}", *arguments)


def test_cesium_draws_tms_and_xyz(quadrants, tmp_path, web_root, sample_colours):
    for name, grid in (("tms", "mercator"), ("tms", "geodetic"), ("xyz", "mercator")):
        report = export(quadrants, tmp_path / f"{name}-{grid}", format=name, grid=grid)
        url = f"{web_root}/{name}-{grid}/" + ("{z}/{x}/{y}.png" if name == "xyz" else "")
        colours = sample_colours("sampleCesium", url=url, format=name, maxLevel=report["zoom"][1])
        assert colours == pytest.approx(EXPECTED_COLOURS, abs=12), (name, grid)


def test_maplibre_draws_xyz_and_tms(quadrants, tmp_path, web_root, sample_colours):
    export(quadrants, tmp_path / "xyz", format="xyz", tile_format="webp", base_url=f"{web_root}/xyz")
    finest = export(quadrants, tmp_path / "tms", format="tms")["zoom"][1]
    tms_source = {"tiles": [f"{web_root}/tms/{{z}}/{{x}}/{{y}}.png"], "scheme": "tms", "maxzoom": finest}
    for source in ({"url": f"{web_root}/xyz/tiles.json"}, tms_source | {"tileSize": 256}):
        assert sample_colours("sampleMapLibre", source=source) == pytest.approx(EXPECTED_COLOURS, abs=12), (
            source
        )


@pytest.mark.parametrize("quality", [100, 85])
def test_jpylyzer_accepts_cdb_tiles(tmp_path, quality):
    source = write_scene(tmp_path / "in.tif", 200, **make_wgs84_georeference(11, 47, 12.5, 48, (200, 200)))
    export(source, tmp_path / "out", quality=quality, **GREY_CDB)
    paths = list((tmp_path / "out").rglob("*.jp2"))
    assert len(paths) == 18  # an opaque geocell, and one with fill
    assert [
        path.name for path in paths if jpylyzer.checkOneFile(str(path)).findtext("isValid") != "True"
    ] == []


@pytest.mark.parametrize("options", [{}, {"dst_crs": "EPSG:4326", "co": {"COMPRESS": "JPEG"}}])
def test_gdal_validates_cog(tmp_path, options):
    export(write_scene(tmp_path / "in.tif", 1100), tmp_path / "out.tif", **options)
    output = run_gdal_validator("validate_cloud_optimized_geotiff", "--full-check=yes", tmp_path / "out.tif")
    assert "is a valid cloud optimized GeoTIFF" in output
    assert "warning" not in output


@pytest.mark.parametrize("options", [{"tile_format": "jpeg", "grid": "geodetic"}, {"tile_format": "webp"}])
def test_gdal_validates_geopackage(quadrants, tmp_path, options):
    for _ in range(2):
        export(quadrants, tmp_path / "out.gpkg", merge=True, **options)
    assert run_gdal_validator("validate_gpkg", "--extra", "--warning-as-error", tmp_path / "out.gpkg") == ""


def test_pmtiles_converts_mbtiles(quadrants, tmp_path):
    export(quadrants, tmp_path / "out.mbtiles", tile_format="webp")
    export(quadrants, tmp_path / "xyz", format="xyz", tile_format="webp")
    mbtiles_to_pmtiles(tmp_path / "out.mbtiles", tmp_path / "out.pmtiles", None)
    with (tmp_path / "out.pmtiles").open("rb") as file:
        tiles = dict(all_tiles(MmapSource(file)))
    assert tiles == {key: path.read_bytes() for key, path in find_web_tiles(tmp_path / "xyz").items()}
