"""cdb, msfs, ortho4xp, p3d and flightgear, as other software reads them."""

import configparser
import re
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import morecantile
import numpy as np
import pytest
import rasterio
import tifffile

from tests.outputs.stores import (
    BLUE,
    GREY_CDB,
    RED,
    compute_error_against_gdal,
    export,
    list_validation_errors,
    make_utm_georeference,
    make_wgs84_georeference,
    plan_export,
    read_files,
    read_rgba,
    run_external_tool,
    write_constant_raster,
    write_scene,
)
from tests.rasters import compute_abs_difference, read_pixels
from tsdehaze.core.errors import OutputError
from tsdehaze.outputs.storage.stores import LiveTiles

MERCATOR = morecantile.tms.get("WebMercatorQuad")
CELL = "Tiles/N32/W118/004_Imagery"


def read_image(path):
    return read_pixels(path).transpose(1, 2, 0)


def get_cdb_tile_path(root, lod, up=0, right=0):
    directory = "LC" if lod.startswith("LC") else lod
    return root / CELL / directory / f"U{up}" / f"N32W118_D004_S001_T001_{lod}_U{up}_R{right}.jp2"


def write_square(path, colour, west, south, side_length=0.25, pixels=256):
    """A square in the geocell N32 W118. 256 px a quarter degree are LOD 0."""
    bounds = -118 + west, 32 + south, -118 + west + side_length, 32 + south + side_length
    return write_constant_raster(
        path, colour, (pixels, pixels), **make_wgs84_georeference(*bounds, (pixels, pixels))
    )


def write_foreign_tile(path, colour, side_length=1024):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_constant_raster(
        path, colour, (side_length, side_length), driver="JP2OpenJPEG", quality=100, reversible=True
    )


@pytest.fixture(scope="module")
def cdb(tmp_path_factory):
    """A scene across the edge of a latitude zone, at 50 north."""
    directory = tmp_path_factory.mktemp("cdb")
    source = write_scene(directory / "in.tif", 400, **make_utm_georeference(60, 505_000, 5_550_000))
    return source, directory / "out", export(source, directory / "out", **GREY_CDB)


def test_cdb_tile_bounds_match_names(cdb):
    source, out, report = cdb
    assert report["zoom"] == [-10, 1]
    paths = list(out.rglob("*.jp2"))
    assert len(paths) == report["tiles"] == 24
    for path in paths:
        south, west, lod, up, right = re.match(
            r"N(..)E(...)_D004_S001_T001_L(C?..)_U(.+)_R(.+)", path.stem
        ).groups()
        lod = int(lod.replace("C", "-"))
        height = 0.5 ** max(lod, 0)
        width = height * (2 if south == "50" else 1)
        left, bottom = int(west) + int(right) * width, int(south) + int(up) * height
        with rasterio.open(path) as dataset:
            assert (dataset.driver, dataset.crs.to_epsg()) == ("JP2OpenJPEG", 4326)
            assert dataset.shape == (min(1024, 2 ** (10 + lod)),) * 2
            assert dataset.bounds == pytest.approx((left, bottom, left + width, bottom + height))
            if lod >= 0:
                assert compute_error_against_gdal(read_image(path), source, "EPSG:4326", dataset.bounds) < (
                    2 if lod else 5
                )
                assert (read_image(path)[0, -1] == 128).all()
    assert sorted(report["filled_tiles"]) == sorted(
        path.relative_to(out).as_posix() for path in out.rglob("*L01_*")
    )
    assert list_validation_errors(out) == []


def test_cdb_codestreams(cdb):
    for lod, side_length in (("L01", 1024), ("LC10", 1)):
        dump = run_external_tool("opj_dump", "-i", next(cdb[1].rglob(f"*_{lod}_*")))
        assert all(
            field in dump
            for field in (f"x1={side_length}, y1={side_length}", "numcomps=3", "prec=8", "tw=1, th=1")
        )


def test_cdb_version_file(cdb):
    path, namespace = cdb[1] / "Metadata/Version.xml", "{http://www.opengis.net/cdb/1.0/Version}"
    root = ElementTree.parse(path).getroot()
    assert [node.tag.removeprefix(namespace) for node in root.iter()] == [
        "Version",
        "Comment",
        "Specification",
    ]
    assert root[1].attrib == {"version": "1.0", "authority": "OGC"}
    assert run_external_tool("xmllint", "--xpath", "namespace-uri(/*)", path).strip() == namespace[1:-1]


@pytest.mark.parametrize(("metres", "lod"), [(0.5, 8), (0.425, 8), (0.1, 10), (3, 6), (30, 2), (1000, -3)])
def test_cdb_lod_follows_the_resolution(tmp_path, metres, lod):
    source = write_constant_raster(
        tmp_path / "in.tif", RED, (20, 20), **make_utm_georeference(metres, north=6_900_000)
    )
    assert plan_export(source, tmp_path / "out", **GREY_CDB).manifest.levels == (-10, lod)


def test_lossy_cdb_is_smaller_and_close(tmp_path):
    source = write_scene(tmp_path / "in.tif", 256, **make_wgs84_georeference(-118, 32, -117, 33, (256, 256)))
    exact, lossy = (
        export(source, tmp_path / str(quality), format="cdb", quality=quality) for quality in (100, 85)
    )
    assert lossy["bytes"] < 0.6 * exact["bytes"]
    assert np.array_equal(read_pixels(get_cdb_tile_path(tmp_path / "100", "LC02")), read_pixels(source))
    assert (
        compute_abs_difference(
            read_pixels(get_cdb_tile_path(tmp_path / "85", "LC02")), read_pixels(source)
        ).mean()
        < 2
    )


def test_merge_into_foreign_cdb(tmp_path):
    out = tmp_path / "out"
    write_foreign_tile(get_cdb_tile_path(out, "LC01"), BLUE, 512)
    (out / "Metadata").mkdir()
    (out / "Metadata/Version.xml").write_text("<Version><Comment>theirs</Comment></Version>")
    export(write_square(tmp_path / "in.tif", RED, 0, 0, pixels=512), out, format="cdb", merge=True)
    assert "theirs" in (out / "Metadata/Version.xml").read_text()
    for lod, fraction in (("L01", 1 / 4), ("L00", 1 / 16), ("LC01", 1 / 16), ("LC08", 1 / 16)):
        pixels = read_image(get_cdb_tile_path(out, lod))
        assert ((pixels == RED).all(axis=2).mean(), (pixels == BLUE).all(axis=2).mean()) == (
            fraction,
            1 - fraction,
        )
    assert list_validation_errors(out) == []


def test_cdb_merges_into_a_tile_of_the_cesium_sample(tmp_path, sample_data):
    path = get_cdb_tile_path(tmp_path / "out", "L02", 1, 3)
    path.parent.mkdir(parents=True)
    path.write_bytes((sample_data / "rasters" / path.name).read_bytes())
    expected = read_image(path)
    expected[512:, :512] = RED
    export(
        write_square(tmp_path / "in.tif", RED, 0.75, 0.25, 0.125, 512),
        tmp_path / "out",
        **GREY_CDB,
        merge=True,
    )
    assert compute_abs_difference(read_image(path), expected).max() <= 1
    assert list_validation_errors(tmp_path / "out") == []


def test_cdb_keeps_finer_imagery_only_of_other_inputs(tmp_path):
    out = tmp_path / "out"
    export(write_square(tmp_path / "red.tif", RED, 0, 0), out, zoom=1, **GREY_CDB)
    export(write_square(tmp_path / "blue.tif", BLUE, 0, 0), out, zoom=-1, **GREY_CDB)
    assert all(
        (read_image(get_cdb_tile_path(out, lod))[-1, 0] == BLUE).all() for lod in ("L01", "L00", "LC01")
    )
    report = export(write_square(tmp_path / "coarse.tif", RED, 0, 0, 1, 512), out, **GREY_CDB)
    assert report["finer_kept"] == 1
    assert (read_image(get_cdb_tile_path(out, "L00"))[-1, 0] == BLUE).all()


@pytest.mark.usefixtures("small_cdb_tiles")
def test_cdb_retries_after_concurrent_write(tmp_path, monkeypatch):
    red, blue = (
        write_square(tmp_path / "red.tif", RED, 0, 0, pixels=64),
        write_square(tmp_path / "blue.tif", BLUE, 0.25, 0, pixels=64),
    )
    for source in (red, blue):
        export(source, tmp_path / "in turn", **GREY_CDB)
    expected = {name: data for name, data in read_files(tmp_path / "in turn").items() if name.endswith("jp2")}
    put = LiveTiles.put
    for call_index in range(4):
        calls = iter(range(99))

        def put_after_concurrent_merge(self, *arguments, call_index=call_index, calls=calls):
            if next(calls) == call_index:
                export(blue, self.directory.path, **GREY_CDB)
            return put(self, *arguments)

        monkeypatch.setattr(LiveTiles, "put", put_after_concurrent_merge)
        export(red, tmp_path / str(call_index), **GREY_CDB)
        assert read_files(tmp_path / str(call_index)).items() >= expected.items()


@pytest.mark.usefixtures("small_cdb_tiles")
def test_concurrent_cdb_jobs(tmp_path):
    colours = [(40 * index, 200, 9) for index in range(4)]
    sources = [
        write_square(tmp_path / f"{n}.tif", colour, n / 4, 0, pixels=64) for n, colour in enumerate(colours)
    ]
    with ThreadPoolExecutor(4) as jobs:
        list(jobs.map(lambda source: export(source, tmp_path / "out", **GREY_CDB), sources))
    assert read_image(get_cdb_tile_path(tmp_path / "out", "LC05"))[-1].tolist() == list(map(list, colours))
    assert list_validation_errors(tmp_path / "out") == []


def test_cdb_rejects_damaged_tile_and_nested_root(tmp_path, cdb):
    source = write_square(tmp_path / "in.tif", RED, 0, 0)
    write_foreign_tile(get_cdb_tile_path(tmp_path / "out", "L00"), BLUE, 100)
    with pytest.raises(OutputError, match=r"L00_U0_R0\.jp2 is 100 x 100 px"):
        export(source, tmp_path / "out", format="cdb", merge=True)
    with pytest.raises(OutputError, match="within the CDB"):
        plan_export(source, cdb[1] / "Tiles", **GREY_CDB)


def test_msfs(tmp_path):
    source, out = write_scene(tmp_path / "in.tif", 150, 0.3), tmp_path / "out"
    export(source, out, format="msfs")
    alphas = set()
    for path in (out / "PackageSources/CGL/aerial_images").iterdir():
        tile, pixels = MERCATOR.quadkey_to_tile(path.stem), read_image(path)
        assert (tile.z, pixels.shape, pixels.dtype) == (20, (256, 256, 4), np.uint16)
        assert compute_error_against_gdal(pixels // 257, source, "EPSG:3857", MERCATOR.xy_bounds(tile)) < 1
        alphas.update(np.unique(pixels[..., 3]))
    assert alphas == {0, 65535}
    config = ElementTree.parse(out / "PackageSources/CGL/CGLBuilderConfig.xml").find("CGL")
    assert config.attrib == {"type": "SecondaryAerialImage", "input": "Tiles", "directory": "aerial_images"}
    assert list_validation_errors(out) == []


def test_msfs_size_estimate_for_square_kilometre(tmp_path):
    source = write_constant_raster(
        tmp_path / "in.tif", RED, (100, 100), **make_utm_georeference(10, north=5_206_000)
    )
    assert plan_export(source, tmp_path / "out", format="msfs").estimate_size().files == pytest.approx(
        1470, rel=0.08
    )


def test_ortho4xp(tmp_path):
    source, out = (
        write_scene(
            tmp_path / "in.tif", 500, **make_wgs84_georeference(10.995, 47.29, 11.005, 47.3, (500, 500))
        ),
        tmp_path / "out",
    )
    reference = out / "Orthophotos/+40+010/+47+011/GO2_16/22976_34784_GO216.jpg"
    reference.parent.mkdir(parents=True)
    reference.write_bytes(b"downloaded")
    report = export(
        source, out, format="ortho4xp", provider="GO2", zoom=16, background="20,60,220", overwrite=True
    )
    names = [f"Orthophotos/+40+010/+47+0{degree}/GO2_16/22960_34768_GO216.jpg" for degree in (10, 11)]
    assert (report["zoom"], report["filled_tiles"]) == ([16, 16], names)
    pixels = read_rgba(out / names[0])
    assert pixels.shape[:2] == (4096, 4096)
    assert (
        compute_error_against_gdal(
            pixels, source, "EPSG:3857", MERCATOR.xy_bounds(34768 // 16, 22960 // 16, 12)
        )
        < 5
    )
    assert compute_abs_difference(pixels[0, -1, :3], BLUE).max() < 3
    assert reference.read_bytes() == b"downloaded"
    assert list_validation_errors(out) == []
    (out / names[1]).write_bytes(b"downloaded")
    with pytest.raises(OutputError, match="did not write it; add --merge"):
        plan_export(source, out, format="ortho4xp", provider="GO2", overwrite=True)


def test_flightgear(tmp_path):
    source, out = (
        write_scene(tmp_path / "in.tif", 200, **make_utm_georeference(30, 446_000, 5_413_000, "EPSG:32631")),
        tmp_path / "out",
    )
    export(source, out, format="flightgear")
    path = out / "Orthophotos/e000n40/e002n48/2990769.png"
    assert list(out.rglob("*.png")) == [path]
    assert read_pixels(path).shape == (4, 512, 1024)
    assert compute_error_against_gdal(read_image(path), source, "EPSG:4326", (2.25, 48.75, 2.5, 48.875)) < 1
    assert list_validation_errors(out) == []
    export(
        write_constant_raster(
            tmp_path / "fine.tif", RED, **make_utm_georeference(2, 458_000, 5_403_000, "EPSG:32631")
        ),
        out,
        format="flightgear",
        merge=True,
    )
    assert (read_image(path) == (*RED, 255)).all(axis=2).any()
    assert compute_error_against_gdal(read_image(path), source, "EPSG:4326", (2.25, 48.75, 2.5, 48.875)) < 1
    assert (read_image(path)[..., 3] == 0).mean() > 0.8
    path.with_suffix(".dds").write_bytes(b"which FlightGear would show instead")
    assert "2990769.dds instead of" in list_validation_errors(out)[0]
    with pytest.raises(OutputError, match=r"2990769\.dds"):
        plan_export(source, out, format="flightgear", overwrite=True)


def test_p3d(tmp_path):
    source, out = (
        write_scene(tmp_path / "in.tif", 500, **make_utm_georeference(2, 700_000)),
        tmp_path / "Zürich; [a]=b",
    )
    export(source, out, format="p3d", sheet_size=256)
    has_mask = set()
    for path in out.glob("*.inf"):
        inf = configparser.ConfigParser()
        inf.read(path, encoding="ascii")
        assert inf["Destination"]["DestBaseFileName"] == f'"Z_rich_a_b_{path.stem}"'
        has_mask.add("Source2" in inf)
        image = out / inf["Source1" if "Source2" in inf else "Source"]["SourceFile"].strip('"')
        with tifffile.TiffFile(image) as tiff, rasterio.open(image) as dataset:
            assert (tiff.is_bigtiff, tiff.pages[0].is_tiled) == (False, False)
            assert (dataset.count, dataset.crs.to_epsg()) == (3, 4326)
            assert compute_error_against_gdal(read_image(image), source, dataset.crs, dataset.bounds) < 1
            assert dataset.read().min() > 0
        if "Source2" in inf:
            assert (inf["Source"]["NumberOfSources"], inf["Source1"]["Channel_BlendMask"]) == ("2", "2.0")
            assert set(np.unique(read_pixels(out / inf["Source2"]["SourceFile"].strip('"')))) == {0, 255}
    assert has_mask == {True, False}
    assert list_validation_errors(out) == []
    assert "Compression Scheme: LZW" in run_external_tool("tiffinfo", image)
