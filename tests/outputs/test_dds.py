"""DDS textures, as Pillow decodes them, in the flightgear and xplane formats."""

import io
import os
import struct
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.outputs.stores import (
    BLUE,
    RED,
    compute_error_against_gdal,
    export,
    list_validation_errors,
    make_utm_georeference,
    make_wgs84_georeference,
    plan_export,
    read_rgba,
    write_constant_raster,
    write_scene,
)
from tests.rasters import compute_abs_difference, make_clear_image, read_pixels
from tsdehaze import validate
from tsdehaze.core.errors import OutputError
from tsdehaze.outputs.codecs import tiles as codecs
from tsdehaze.outputs.formats import flightgear, xplane
from tsdehaze.outputs.tiling.grids import Tile

XPLANE = {"format": "xplane", "tile_size": 256}
DSF_TEXT = "Earth nav data/+40+010/+47+011.txt"


def decode_levels(data):
    """Pillow reads only the first level, so each level is given a header of its own."""
    height, width, _, _, level_count = struct.unpack_from("<5I", data, 12)
    levels, offset = [], 128
    for level in range(level_count):
        shape = max(height >> level, 1), max(width >> level, 1)
        size = -(-shape[0] // 4) * -(-shape[1] // 4) * {b"DXT1": 8, b"DXT5": 16}[data[84:88]]
        header = data[:12] + struct.pack("<2I", *shape) + data[20:128]
        levels.append(read_rgba(io.BytesIO(header + data[offset : offset + size])))
        offset += size
    assert (offset, levels[-1].shape) == (len(data), (1, 1, 4))
    return levels


def measure_level_psnrs(image):
    """Return the PSNR of each level against the mean of the pixels of the RGB `image` that it covers."""
    psnrs = []
    for level in decode_levels(codecs.encode_image(image, "dds", 100)):
        height, width = level.shape[:2]
        expected = image.reshape(height, len(image) // height, width, -1, 3).mean(axis=(1, 3))
        psnrs.append(10 * np.log10(255**2 / np.mean((level[..., :3] - expected) ** 2)))
    return psnrs


def read_polygons(root):
    """Yield each polygon's texture path, .pol commands and (longitude, latitude, s, t) points."""
    for path in root.glob("Earth nav data/*/*.txt"):
        lines = [line.split() for line in path.read_text().splitlines() if line]
        assert lines[:3] == [["A"], ["800"], ["DSF2TEXT"]]
        properties = {line[1]: line[2] for line in lines if line[0] == "PROPERTY"}
        west, south = int(properties["sim/west"]), int(properties["sim/south"])
        assert (path.stem, properties["sim/overlay"]) == (f"{south:+03}{west:+04}", "1")
        definitions = [root / line[1] for line in lines if line[0] == "POLYGON_DEF"]
        for index, line in enumerate(lines):
            if line[0] == "BEGIN_POLYGON":
                assert line[2:] == ["65535", "4"]
                points = np.array([point[1:] for point in lines[index + 2 : index + 6]], float)
                assert (np.abs(points[:, :2] - (west + 0.5, south + 0.5)) <= 0.5).all()
                pol_lines = (pol_path := definitions[int(line[1])]).read_text().splitlines()
                assert pol_lines[:3] == ["A", "850", "DRAPED_POLYGON"]
                commands = dict(line.split(" ", 1) for line in pol_lines[4:])
                yield pol_path.with_name(commands["TEXTURE_NOWRAP"]), commands, points


def write_square(path, colour, size=64, side_length=0.125):
    georeference = make_wgs84_georeference(11, 47, 11 + side_length, 47 + side_length, (size, size))
    return write_constant_raster(path, colour, (size, size), **georeference)


@pytest.fixture
def install_dsftool(tmp_path, monkeypatch):
    """Return a function that puts a mock DSFTool, given as shell commands, on the PATH."""
    if sys.platform == "win32":
        pytest.skip("needs a POSIX shell")

    def install_mock(commands):
        (path := tmp_path / "DSFTool").write_text(f"#!/bin/sh\n{commands}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install_mock


def test_every_level_is_close():
    """BC1 has four colours for each block, which limits a mipmap of many small fields to about 30 dB."""
    psnrs = measure_level_psnrs(np.ascontiguousarray(make_clear_image(256, 512).transpose(1, 2, 0)))
    assert (psnrs[0] >= 34, min(psnrs) >= 29) == (True, True)


def test_levels_of_aerial_imagery_are_close(sample_data):
    pixels = read_pixels(sample_data / "scenes/alpine_meadow.tif")[:3, :1024, :1024]
    psnrs = measure_level_psnrs(np.ascontiguousarray(pixels.transpose(1, 2, 0)))
    assert min(psnrs[:6]) >= 35  # down to 32 px


@given(st.integers(3, 7), st.integers(3, 7), st.integers(0, 2**32 - 1))
def test_transparent_colour_does_not_leak_into_mipmaps(height_exponent, width_exponent, seed):
    shape = 1 << height_exponent, 1 << width_exponent
    is_visible = np.random.default_rng(seed).random(shape) < 0.5
    image = np.where(is_visible[..., None], np.uint8((*RED, 255)), np.uint8((*BLUE, 0)))
    data = codecs.encode_image(image, "dds", 100)
    levels = decode_levels(data)
    assert np.array_equal(levels[0][..., 3], image[..., 3])
    assert compute_abs_difference(codecs.decode_image(data, shape), levels[0]).max() <= 1
    for level in levels:
        assert compute_abs_difference(level[..., :3], RED).max() <= 8
        assert level[..., 3].mean() == pytest.approx(image[..., 3].mean(), abs=12)


def test_flightgear_dds(tmp_path):
    source = write_scene(
        tmp_path / "in.tif", 200, **make_utm_georeference(30, 446_000, 5_413_000, "EPSG:32631")
    )
    export(source, out := tmp_path / "out", format="flightgear", tile_format="dds")
    path = out / "Orthophotos/e000n40/e002n48/2990769.dds"
    image = decode_levels(path.read_bytes())[0]
    assert (image.shape, image[-1, -1, 3]) == ((512, 1024, 4), 0)
    assert compute_error_against_gdal(image, source, "EPSG:4326", (2.25, 48.75, 2.5, 48.875)) < 4
    georeference = make_wgs84_georeference(2.25, 48.75, 2.5, 48.875, (8, 8))
    base = write_constant_raster(tmp_path / "base.tif", BLUE, (8, 8), **georeference)
    export(base, out, format="flightgear", merge=True)
    assert path.read_bytes()[84:88] == b"DXT5"  # although it is opaque
    assert list_validation_errors(out) == []
    data = path.read_bytes()
    for damaged, message in (
        (data[:28] + struct.pack("<I", 1) + data[32:], "1 mipmap levels, not 11"),
        (data[:-16], "bytes, not"),
        (codecs.encode_image(np.ascontiguousarray(image[..., :3]), "dds", 100), "has no alpha"),
    ):
        path.write_bytes(damaged)
        assert message in list_validation_errors(out)[0]


def test_largest_flightgear_texture_fits_a_graphics_card():
    grid = flightgear.Scheme("flightgear", "buckets", "dds", 16384).tile_grid
    assert {zone.shape for zone in grid.zones} == {(16384, 16384)}


@pytest.mark.parametrize(("west", "south"), [(10.95, 46.95), (-0.05, -0.05), (179.95, 59.95)])
def test_xplane_polygons_georeference_their_textures(tmp_path, west, south):
    georeference = make_wgs84_georeference(west, south, west + 0.1, south + 0.1, (200, 200))
    source, out = write_scene(tmp_path / "in.tif", 200, **georeference), tmp_path / "out"
    report = export(source, out, **XPLANE)
    polygons = list(read_polygons(out))
    assert len(polygons) == len(list(out.rglob("*.txt"))) == report["tiles"] == 4
    for path, commands, points in polygons:
        assert points[:, 2:].tolist() == [[0, 0], [1, 0], [1, 1], [0, 1]]  # anticlockwise from the south-west
        bounds = np.append(points[0, :2], points[2, :2]) + (360, 0, 360, 0) * (points[0, :1] < west - 180)
        assert compute_error_against_gdal(image := read_rgba(path), source, "EPSG:4326", bounds) < 5
        assert (image[..., 3] / 255).mean() == pytest.approx(0.16, abs=0.01)
        assert [*map(float, commands["LOAD_CENTER"].split()[1::-1])] == pytest.approx(
            points[:, :2].mean(axis=0)
        )
    validation = validate(out)
    assert (validation.faults, report["dsf_compiled"]) == ([], False)
    assert "put DSFTool on the PATH" in validation.warnings[0]


@given(st.integers(0, 12), st.floats(0, 1, exclude_max=True), st.floats(0, 1, exclude_max=True))
def test_xplane_paths_round_trip(level, row_fraction, column_fraction):
    scheme = xplane.Scheme("xplane", "degrees", "dds", 2048)
    tile = Tile(level, int(row_fraction * (180 << level)), int(column_fraction * (360 << level)))
    assert scheme.parse_path(scheme.get_paths(tile)[0]) == tile


def test_xplane_merge_draws_finer_imagery_on_top(tmp_path):
    out = tmp_path / "out"
    export(write_square(tmp_path / "inset.tif", RED, 256, 1 / 32), out, **XPLANE)
    export(write_square(tmp_path / "base.tif", BLUE, 256), out, format="xplane", merge=True)
    layers = {commands["LAYER_GROUP"]: path for path, commands, _ in read_polygons(out)}
    assert layers.keys() == {"terrain 4", "beaches -5"}
    with Image.open(layers["beaches -5"]) as texture:
        assert compute_abs_difference(np.asarray(texture)[..., :3], RED).max() <= 8
    assert list_validation_errors(out) == []
    layers["terrain 4"].with_suffix(".pol").unlink()
    assert ".pol is missing" in list_validation_errors(out)[0]
    layers["terrain 4"].unlink()
    assert "with no texture" in list_validation_errors(out)[0]
    export(tmp_path / "base.tif", out, overwrite=True, zoom=2, **XPLANE)
    assert [path.name for path in sorted(out.glob("orthophotos/*/*"))] == ["L02_R3_C0.dds", "L02_R3_C0.pol"]


def test_xplane_compiles_with_dsftool(tmp_path, install_dsftool):
    out, source = tmp_path / "out", write_square(tmp_path / "in.tif", RED)
    export(source, out, **XPLANE)
    (dsf_path := (out / DSF_TEXT).with_suffix(".dsf")).write_bytes(b"XPLNEDSF of other textures")
    assert "lacks some of the textures" in list_validation_errors(out)[0]
    install_dsftool('[ "$1" = --text2dsf ] && cp "$2" "$3"')
    assert validate(out, upgrade=True).ok
    for mode in ("merge", "overwrite"):
        dsf_path.unlink()
        assert export(source, out, **XPLANE, **{mode: True})["dsf_compiled"]
        assert dsf_path.read_bytes() == (out / DSF_TEXT).read_bytes()
    install_dsftool("echo bad winding; exit 3")
    with pytest.raises(OutputError, match=r"cannot compile .*exit status 3: bad winding"):
        export(source, out, overwrite=True, **XPLANE)
    assert list_validation_errors(out) == []


def test_xplane_keeps_a_foreign_dsf(tmp_path):
    (dsf_path := (tmp_path / "out" / DSF_TEXT).with_suffix(".dsf")).parent.mkdir(parents=True)
    dsf_path.write_bytes(b"an airport")
    with pytest.raises(OutputError, match=r"\+47\+011\.dsf exists, and tsdehaze did not write it"):
        plan_export(write_square(tmp_path / "in.tif", RED), tmp_path / "out", merge=True, **XPLANE)
