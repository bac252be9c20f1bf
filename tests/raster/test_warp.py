import pickle

import numpy as np
import pytest
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import from_bounds
from rasterio.warp import transform_bounds

from tests.outputs.stores import (
    ReadRecorder,
    make_utm_georeference,
    make_wgs84_georeference,
    warp_with_gdal,
    write_scene,
)
from tests.rasters import UTM, compute_abs_difference, make_clear_image, write_raster
from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.geo.warp import WarpedRaster
from tsdehaze.raster.io.source import open_source
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.profile import Band, Georeference, RasterProfile

ZONE, GRID = CRS.from_epsg(32633), UTM["transform"]
WGS84 = CRS.from_epsg(4326)


def make_raster(pixels, mask=None, georeference=None, **fields):
    height, width, count = pixels.shape
    colour = (0, 1, 2) if count > 2 else (0,)
    fields |= {"georeference": georeference or Georeference(ZONE, GRID), "has_mask_band": mask is not None}
    return ArrayRaster(
        RasterProfile(height, width, pixels.dtype.name, (Band(),) * count, colour, **fields), pixels, mask
    )


def read_all(raster):
    pixels, valid = raster.read(raster.profile.bounds)
    return pixels, np.ones(pixels.shape[:2], bool) if valid is None else valid


@pytest.mark.parametrize(
    ("metres", "crs", "size"),
    [
        (1, "EPSG:4326", 900),
        (1, "EPSG:32632", 600),
        (1, "EPSG:3857", 400),
        (1, "EPSG:3857", 90),
        (300, "EPSG:3857", 700),
        (3000, "EPSG:4326", 700),
    ],
)
def test_agrees_with_gdal(tmp_path, metres, crs, size):
    path = write_scene(tmp_path / "in.tif", 600, metres)
    bounds = transform_bounds(ZONE, crs, 500_000, 5_500_000 - 600 * metres, 500_000 + 600 * metres, 5_500_000)
    pixels, valid = read_all(
        WarpedRaster(open_source(path), CRS.from_string(crs), from_bounds(*bounds, size, size), size, size)
    )
    expected, inside = warp_with_gdal(path, crs, bounds, (size, size))
    assert (valid != inside).mean() < 0.002
    assert compute_abs_difference(pixels, expected)[valid & inside].mean() < 2.5


@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]
)
@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_integer_shift_is_exact(dtype, count):
    top = 2**30 if dtype.endswith("int32") else 127 if dtype.endswith("8") else 30000
    source = np.random.default_rng(0).integers(top, size=(40, 50, count)).astype(dtype)
    pixels, valid = read_all(
        WarpedRaster(make_raster(source), ZONE, GRID @ Affine.translation(-5, 7), 40, 50)
    )
    assert np.array_equal(pixels[:33, 5:], source[7:, :45])
    assert valid.sum() == 33 * 45
    assert not np.nan_to_num(pixels[~valid]).any()


@given(st.floats(0, 360), st.floats(0.3, 9), st.sampled_from(["uint8", "int16", "float32"]))
def test_masked_values_affect_no_pixel(angle, scale, dtype):
    mask = np.tri(120, 120, dtype=np.uint8)
    source = np.where(mask[..., None], [200, 90, 7], np.nan if dtype == "float32" else 0).astype(dtype)
    transform = (
        Affine.translation(60, 60)
        @ Affine.rotation(angle)
        @ Affine.scale(scale)
        @ Affine.translation(-40, -40)
    )
    pixels, valid = read_all(WarpedRaster(make_raster(source, mask), ZONE, GRID @ transform, 80, 80))
    assert 0 < valid.mean() < 0.6
    assert compute_abs_difference(pixels[valid], [200, 90, 7]).max() < 0.01


@given(st.integers(0, 600), st.integers(0, 600), st.integers(1, 300), st.sampled_from([0.4, 1.5, 2.7]))
def test_a_pixel_does_not_depend_on_the_block(top, left, size, scale):
    warped = WarpedRaster(IMAGE, ZONE, GRID @ Affine.rotation(10) @ Affine.scale(scale / 3), 700, 700)
    rect = Rect.from_size(size, size, top, left).intersect(warped.profile.bounds)
    expected, block = (
        warped.read(warped.profile.bounds).get_view(rect.to_slices(warped.profile.bounds)),
        warped.read(rect),
    )
    assert np.array_equal(block.valid, expected.valid)
    assert compute_abs_difference(block.pixels, expected.pixels).max() <= 1


IMAGE = make_raster(make_clear_image(500).transpose(1, 2, 0))


@pytest.mark.parametrize("scale", [1.9, 2.6, 7.3])
def test_downsampling_does_not_alias(scale):
    stripes = np.tile(np.uint8([0, 255]), (400, 200))[..., None]
    pixels, _ = read_all(WarpedRaster(make_raster(stripes), ZONE, GRID @ Affine.scale(scale), 40, 40))
    assert compute_abs_difference(pixels[2:, 2:], 127.5).max() < 110 / scale**2


def test_downsampling_reads_bounded_blocks():
    class VeryWideRaster:
        profile = RasterProfile(300, 40_000, "uint8", (Band(),), (0,), georeference=Georeference(ZONE, GRID))

        def read(self, rect):
            assert max(rect.shape) <= 2048
            return make_raster(np.full((*rect.shape, 1), 77, np.uint8)).read(Rect.from_size(*rect.shape))

    pixels, valid = read_all(WarpedRaster(VeryWideRaster(), ZONE, GRID @ Affine.scale(100), 3, 400))
    assert valid.all()
    assert (pixels == 77).all()


def test_no_valid_pixel_becomes_nodata():
    source = np.tile(np.int16([-1, 1]), (10, 5))[..., None]
    pixels, valid = read_all(
        WarpedRaster(make_raster(source, nodata=0), ZONE, GRID @ Affine.translation(0.5, 0), 10, 8)
    )
    assert valid.all()
    assert pixels.all()


def test_source_is_not_read_outside_its_footprint():
    source = ReadRecorder()(IMAGE)
    assert (
        WarpedRaster(source, ZONE, GRID @ Affine.translation(900, 0), 600, 600)
        .read(Rect(0, 0, 600, 600))
        .is_empty
    )
    assert source.pixel_count == 0


@pytest.mark.parametrize("west", [0, -180])
def test_a_world_map_has_no_seam(tmp_path, west):
    longitudes = np.radians(west + 0.5 + np.arange(360))
    source = np.tile((128 + 100 * np.sin(longitudes)).astype(np.uint8), (1, 180, 1))
    path = write_raster(
        tmp_path / "world.tif", source, **make_wgs84_georeference(west, -90, west + 360, 90, (180, 360))
    )
    polar = WarpedRaster(open_source(path), CRS.from_epsg(3995), Affine(2e4, 0, -2e6, 0, -2e4, 2e6), 200, 200)
    pixels, valid = read_all(polar)
    y, x = np.mgrid[99.5:-100:-1, -99.5:100]
    assert valid.all()
    assert compute_abs_difference(pixels[..., 0], 128 + 100 * np.sin(np.arctan2(x, -y))).max() < 3


def test_gcps_match_equivalent_transform():
    points = [
        GroundControlPoint(row, column, *(GRID @ (column, row)))
        for row in (0, 250, 500)
        for column in (0, 250, 500)
    ]
    gcp_raster = make_raster(IMAGE.pixels, georeference=Georeference(gcps=tuple(points), gcp_crs=ZONE))
    frame = ZONE, GRID @ Affine.translation(-50, -50), 600, 600
    warped = pickle.loads(pickle.dumps(WarpedRaster(gcp_raster, *frame)))
    assert not warped.profile.georeference.gcps
    for actual, expected in zip(read_all(warped), read_all(WarpedRaster(IMAGE, *frame)), strict=True):
        assert compute_abs_difference(actual, expected).max() <= 1


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"georeference": Georeference()}, "not georeferenced"),
        ({"georeference": Georeference(None, GRID)}, "not georeferenced"),
        ({"georeference": Georeference(), "tags": {"RPC": {"LINE_OFF": "1"}}}, "terrain model"),
        ({"georeference": Georeference(CRS.from_string("IAU_2015:49900"), GRID)}, "no transformation from"),
        (
            {"georeference": Georeference(CRS.from_wkt('LOCAL_CS["site",UNIT["metre",1]]'), GRID)},
            "no transformation from",
        ),
        (
            {"georeference": Georeference(gcps=(GroundControlPoint(1, 1, 1, 1),) * 3, gcp_crs=ZONE)},
            "control points",
        ),
    ],
)
def test_invalid_georeference_is_refused(fields, reason):
    with pytest.raises(InputError, match=reason):
        WarpedRaster(
            make_raster(IMAGE.pixels, **fields), WGS84, make_utm_georeference(1)["transform"], 10, 10
        )
