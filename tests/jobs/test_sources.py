"""Georeferencing, metadata, mosaics and remote inputs."""

import base64

import numpy as np
import pytest
import rasterio
import tifffile
from affine import Affine
from PIL import ImageCms
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from tests.http_server import serve_directory
from tests.processes import run_tsdehaze
from tests.rasters import (
    UTM,
    compute_abs_difference,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    read_valid_mask,
    write_raster,
    write_vrt,
)
from tsdehaze import InputError, dehaze_file
from tsdehaze.nets.model import Model
from tsdehaze.raster.io.source import FileSource

HAZY = make_hazy_image(90, 120)
POINTS = [
    GroundControlPoint(row, column, 10 + column / 100, 50 - row / 100, 3)
    for row, column in ((0, 0), (0, 9), (9, 0))
]
ONE = [1.0] + [0.0] * 19
RPCS = RPC(100, 500, 50, 0.1, ONE, ONE, 45, 45, 10, 0.1, ONE, ONE, 60, 60, 1, 1)


def read_metadata(path):
    with rasterio.open(path) as dataset:
        points, crs = dataset.gcps
        return {
            "georeference": (
                dataset.crs,
                dataset.transform,
                [(p.row, p.col, p.x, p.y, p.z) for p in points],
                crs,
            ),
            "rpcs": dataset.rpcs and dataset.rpcs.to_dict(),
            "bands": (
                dataset.descriptions,
                dataset.scales,
                dataset.offsets,
                dataset.units,
                dataset.colorinterp,
            ),
            "tags": {key: value for key, value in dataset.tags().items() if not key.startswith("TSDEHAZE")},
            "other_tags": (
                dataset.tags(min(2, dataset.count)),
                dataset.tags(ns="SURVEY"),
                dataset.tags(ns="COLOR_PROFILE"),
            ),
        }


def add_metadata(dataset):
    dataset.descriptions, dataset.units = ("Red <1>", "Green & ü", "Blue"), ("W",) * 3
    dataset.scales, dataset.offsets = (0.5, 0.25, 2), (1, 2, 3)
    dataset.update_tags(2, WAVELENGTH="560")
    dataset.update_tags(ns="SURVEY", PILOT='A "B" <c>')


@pytest.mark.parametrize(
    "profile",
    [
        {"transform": Affine(0.4, 0.3, 500_000.123456789, 0.3, -0.4, 5_500_000.987654321)},
        {"transform": Affine(0.5, 0, 500_000, 0, 0.5, 5_500_000)},
        {"transform": Affine(4, 3, 500_000, 3, -4, 5_500_000), "tags": {"AREA_OR_POINT": "Point"}},
        {"crs": None},
        {"crs": None, "transform": None},
        {"crs": "EPSG:4326", "transform": None, "gcps": POINTS},
        {"crs": None, "transform": None, "rpcs": RPCS},
        {"crs": "+proj=eqearth +lon_0=11 +datum=WGS84"},
        {"crs": "EPSG:2263+6360"},
        {"edit": add_metadata, "tags": {"TIFFTAG_COPYRIGHT": "Someone", "FLOWN": "</Item> &amp; 1999"}},
        {
            "source_icc_profile": base64.b64encode(
                ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
            ).decode()
        },
    ],
    ids=lambda profile: "-".join(profile),
)
def test_metadata_is_preserved(dehaze, tmp_path, profile):
    source = write_raster(tmp_path / "in.tif", HAZY, **profile)
    assert read_metadata(dehaze(source)) == read_metadata(source)


def test_band_statistics_are_dropped(dehaze):
    output = dehaze(HAZY, {"edit": lambda dataset: dataset.update_tags(1, STATISTICS_MINIMUM="80")})
    with rasterio.open(output) as dataset:
        assert not dataset.tags(1)


def test_world_file_transform_is_preserved(dehaze, tmp_path):
    source = write_raster(tmp_path / "in.jpg", HAZY, driver="JPEG", crs=None, transform=None)
    (tmp_path / "in.jgw").write_bytes(b"2\r\n0\r\n0\r\n-2\r\n101\r\n899\r\n")
    with rasterio.open(dehaze(source)) as dataset:
        assert dataset.transform == Affine(2, 0, 100, 0, -2, 900)
        assert dataset.compression.name == "deflate"


def test_mosaic_of_crops_matches_original(dehaze, tmp_path):
    hazy = make_hazy_image(700, 900)
    parts = {"c": (333, 0, 700, 900), "a": (0, 0, 350, 421), "b": (0, 401, 333, 900)}
    sheets = [
        write_raster(
            tmp_path / f"{name}.tif", hazy[:, top:bottom, left:right], **make_offset_profile(top, left)
        )
        for name, (top, left, bottom, right) in parts.items()
    ]
    mosaic, uncut = dehaze(sheets), dehaze(hazy)
    assert (read_pixels(mosaic) == read_pixels(uncut)).all()
    assert read_metadata(mosaic) == read_metadata(uncut)


def test_gaps_are_invalid_and_nodata_does_not_cover_other_inputs(dehaze, tmp_path):
    with_nodata = HAZY.copy()
    with_nodata[:, :, :30] = 0
    sheets = [
        write_raster(tmp_path / "a.tif", HAZY),
        write_raster(tmp_path / "b.tif", with_nodata, nodata=0, **make_offset_profile(20, 100)),
    ]
    output = dehaze(sheets, strength=0)
    expected = np.zeros((110, 220), bool)
    expected[:90, :120] = expected[20:, 130:] = True
    assert (read_valid_mask(output) == expected).all()
    assert (read_pixels(output)[:, :90, :120] == HAZY).all()


def test_unaligned_input_is_resampled(dehaze, tmp_path):
    coarse = write_raster(
        tmp_path / "b.tif",
        np.full((3, 45, 60), 77, np.uint8),
        transform=make_offset_profile(0, 120)["transform"] @ Affine.scale(2),
    )
    result = read_pixels(dehaze([write_raster(tmp_path / "a.tif", HAZY), coarse], strength=0))
    assert result.shape == (3, 90, 240)
    assert (result[:, :, :120] == HAZY).all()
    assert (result[:, :, 120:] == 77).all()


@pytest.mark.parametrize(
    ("pixels", "profile", "message"),
    [
        (HAZY[:1], {}, "differs"),
        (HAZY, {"crs": None, "transform": None}, "not georeferenced"),
        (HAZY, {"crs": None}, "CRS"),
    ],
)
def test_inputs_that_cannot_be_one_mosaic_are_refused(dehaze, tmp_path, pixels, profile, message):
    with pytest.raises(InputError, match=message):
        dehaze([write_raster(tmp_path / "a.tif", HAZY), write_raster(tmp_path / "b.tif", pixels, **profile)])


def test_result_is_independent_of_extent_beyond_receptive_field(dehaze):
    hazy, receptive_field = make_hazy_image(400, 7000), (128 + 32) * 16 + 1408
    hazy = (hazy * np.linspace(0.7, 1, 7000)).astype(np.uint8)
    uncut = read_pixels(dehaze(hazy, tile=128))
    part = read_pixels(dehaze(hazy[:, :, 1237:], make_offset_profile(0, 1237), tile=128))
    assert (
        compute_abs_difference(uncut[:, :, 1237 + receptive_field :], part[:, :, receptive_field:]).max() <= 1
    )


def test_strips_are_read_once_and_match_tiles(dehaze, monkeypatch):
    hazy = make_hazy_image(600, 9000)
    tiled, rects, original = read_pixels(dehaze(hazy, {"tiled": True})), [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda source, rect: rects.append(rect) or original(source, rect))
    assert (read_pixels(dehaze(hazy, {"blockysize": 1})) == tiled).all()
    assert {rect.width for rect in rects} == {9000}
    assert sum(rect.height for rect in rects) == 600


def test_empty_windows_skip_inference(dehaze, tmp_path, monkeypatch):
    sheet, windows, original = write_raster(tmp_path / "sheet.tif", HAZY), [], Model.__call__
    monkeypatch.setattr(
        Model, "__call__", lambda model, batch: windows.append(len(batch)) or original(model, batch)
    )
    with rasterio.open(
        dehaze(write_vrt(tmp_path / "wide.vrt", 512, 40_000, [(sheet, 100, 31_000)], nodata=0))
    ) as dataset:
        assert dataset.read(window=((100, 190), (31_000, 31_120))).min() > 0
        assert dataset.transform == UTM["transform"]
    assert 0 < sum(windows) <= 16


@pytest.fixture
def base_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_directory(tmp_path) as server:
        yield f"http://{server.address}"


def test_a_cog_on_a_web_server(dehaze, tmp_path, base_url):
    local = write_raster(tmp_path / "cog.tif", make_hazy_image(600), driver="COG")
    # Use a subprocess, because GDAL holds the GIL during some requests and would block the server thread.
    assert run_tsdehaze("run", f"{base_url}/cog.tif", "--out", tmp_path / "web.tif").returncode == 0
    assert (read_pixels(tmp_path / "web.tif") == read_pixels(dehaze(local))).all()
    missing = run_tsdehaze("run", f"{base_url}/none.tif", "--out", tmp_path / "none.tif")
    assert (missing.returncode, "404" in missing.stderr) == (1, True)


def test_sample_rasters_keep_georeference_validity_and_pixels(sample_data, tmp_path):
    paths = sorted((sample_data / "rasters").glob("*.tif"))
    assert len(paths) > 40
    for path in paths:
        for strength in (1, 0):
            output = tmp_path / f"{strength}{path.name}"
            value_range = (5000, 19000) if path.name.startswith("rgb_uint16") else None  # Landsat 8 Level 1
            result = dehaze_file(path, output, strength=strength, range=value_range)
            assert read_metadata(output)["georeference"] == read_metadata(path)["georeference"], path
            assert read_metadata(output)["rpcs"] == read_metadata(path)["rpcs"], path
            assert (read_valid_mask(output) == read_valid_mask(path)).all(), path
        assert path.stem == "paletted" or np.array_equal(
            read_pixels(output), read_pixels(path), equal_nan=True
        ), path
        assert any("as alpha" in warning for warning in result.warnings) == ("nir_tagged" in path.name), path


def test_sentinel_2_moves_toward_its_surface_reflectance(sample_data, dehaze):
    top, surface = (sample_data / "hazy" / name for name in ("s2_l1c_13band.tif", "s2_l2a_12band.tif"))
    before, after = (
        compute_abs_difference(read_pixels(path)[1:4], read_pixels(surface)[1:4]).mean()
        for path in (top, dehaze(top))
    )
    assert after < before / 2


def test_xmp_is_preserved_exactly(dehaze, tmp_path):
    xmp = '<?xpacket begin=""?><x:xmpmeta xmlns:x="adobe:ns:meta/"><by>Jörg</by></x:xmpmeta>'.encode()
    tifffile.imwrite(tmp_path / "in.tif", HAZY.transpose(1, 2, 0), extratags=[(700, 1, len(xmp), xmp, True)])
    with tifffile.TiffFile(dehaze(tmp_path / "in.tif")) as tiff:
        assert tiff.pages.first.tags[700].value == xmp


def test_nodata_applies_only_to_its_input(dehaze, tmp_path):
    sheets = [
        write_raster(tmp_path / "a.tif", HAZY, nodata=0),
        write_raster(tmp_path / "b.tif", 0 * HAZY, **make_offset_profile(0, 120)),
    ]
    output = dehaze(sheets, strength=0)
    assert (read_pixels(output)[..., 120:] == 0).all()
    assert read_valid_mask(output).all()
