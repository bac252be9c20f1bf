"""--feather at the outer edge of a job."""

import numpy as np
import pytest
import rasterio
from affine import Affine

from tests.rasters import (
    UTM,
    compute_abs_difference,
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    read_valid_mask,
    write_raster,
)
from tsdehaze import InputError, dehaze_file
from tsdehaze.core.array_store import MemoryArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.mosaic.edge_distance import create_edge_ramp
from tsdehaze.raster.io.source import open_source

ROWS, COLUMNS = np.mgrid[:600, :600] + 0.5


def compute_expected_weights(distances, width):
    fractions = (distances / width).clip(0, 1)
    return fractions**2 * (3 - 2 * fractions)


def write_base_layer(path, value=40, dtype="uint8"):
    transform = UTM["transform"] @ Affine.translation(-1000, -1000) @ Affine.scale(20)
    return write_raster(path, np.full((3, 130, 130), value, dtype), transform=transform)


@pytest.mark.parametrize("width", [10, 50, 200, 40_000])
def test_ramp_follows_the_valid_area_and_ignores_small_holes(tmp_path, width):
    distances = 280 - np.hypot(ROWS - 300, COLUMNS - 300)
    pixels = make_clear_image(600) * (distances > 0)
    pixels[:, 298:302, 298:302] = 0
    source = open_source(write_raster(tmp_path / "in.tif", pixels, nodata=0))
    bounds = source.profile.bounds
    ramp = create_edge_ramp(source, list(bounds.split_on_grid(250, 130)), width, MemoryArrayStore(), Runner())
    weights = ramp.compute_weights(bounds)
    assert np.abs(weights - compute_expected_weights(distances, width)).max() < 0.12
    part = Rect(33, 101, 290, 400)
    assert np.allclose(ramp.compute_weights(part), weights[part.to_slices(bounds)], atol=1e-5)


@pytest.mark.parametrize(("dtype", "opaque_alpha"), [("uint8", 255), ("uint16", 65535), ("float32", 255)])
def test_geotiff_gets_an_alpha_ramp(tmp_path, dtype, opaque_alpha):
    pixels = make_hazy_image(600).astype(dtype)
    pixels[:, :, :100] = 0
    source = write_raster(tmp_path / "in.tif", pixels, nodata=0)
    dehaze_file(source, tmp_path / "plain.tif")
    dehaze_file(source, tmp_path / "out.tif", feather=25)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.colorinterp[3].name == "alpha"
        result = dataset.read()
    distances = np.minimum.reduce([ROWS, 600 - ROWS, COLUMNS - 100, 600 - COLUMNS])
    assert np.abs(result[3] / opaque_alpha - compute_expected_weights(distances, 50)).max() < 0.01
    assert (result[:3] == read_pixels(tmp_path / "plain.tif")).all()
    assert (read_valid_mask(tmp_path / "out.tif") == (COLUMNS > 100)).all()


def test_existing_alpha_is_scaled(tmp_path):
    pixels = np.vstack([make_hazy_image(300), np.full((1, 300, 300), 200, np.uint8)])
    source = write_raster(tmp_path / "in.tif", pixels, roles=("red", "green", "blue", "alpha"))
    dehaze_file(source, tmp_path / "out.tif", feather=20.5)
    assert read_pixels(tmp_path / "out.tif")[3:, 150, [0, 20, 150]].tolist() == [[1, 100, 200]]


@pytest.mark.parametrize(("dtype", "scale"), [("uint8", 1), ("uint16", 257)])
def test_geotiff_blends_toward_the_reference(tmp_path, dtype, scale):
    source = write_raster(tmp_path / "in.tif", make_hazy_image(600).astype(dtype) * scale)
    base = write_base_layer(tmp_path / "base.tif", 90)
    dehaze_file(source, tmp_path / "plain.tif", match=base)
    dehaze_file(source, tmp_path / "out.tif", match=base, feather=25)
    weights = compute_expected_weights(np.minimum.reduce([ROWS, 600 - ROWS, COLUMNS, 600 - COLUMNS]), 50)
    expected = weights * read_pixels(tmp_path / "plain.tif") + (1 - weights) * 90 * scale
    assert compute_abs_difference(read_pixels(tmp_path / "out.tif"), expected).max() < scale


@pytest.mark.parametrize("base_option", ["background", "merge"])
def test_tiles_fade_into_their_base(tmp_path, base_option):
    source, store = (
        write_raster(tmp_path / "in.tif", np.full((3, 600, 600), 200, np.uint8)),
        tmp_path / "out.mbtiles",
    )
    base, options = (
        write_base_layer(tmp_path / "base.tif"),
        {"strength": 0, "zoom": (17, 17), "tile_format": "png"},
    )
    if base_option == "merge":
        dehaze_file(base, store, **options)
    dehaze_file(source, store, feather=50, **options, **{base_option: base_option == "merge" or base})
    red, *_, alpha = read_pixels(store).astype(int)
    row = np.argwhere(red == 200)[:, 0].mean().astype(int)
    values = red[row, alpha[row] == 255]
    assert values.min() <= 41
    assert values.max() == 200
    assert np.abs(np.diff(values)).max() <= 6


def test_base_layer_of_the_job_is_not_faded(tmp_path):
    base = write_raster(tmp_path / "base.tif", make_hazy_image(400))
    inset = write_raster(
        tmp_path / "inset.tif", make_clear_image(400)[:, 100:300, 100:300], **make_offset_profile(100, 100)
    )
    dehaze_file([base, inset], tmp_path / "out.tif", feather=10)
    assert len(read_pixels(tmp_path / "out.tif")) == 3


def test_adjoining_inputs_fade_only_at_their_outer_edge(tmp_path):
    sheets = [
        write_raster(tmp_path / f"{left}.tif", make_hazy_image(200), **make_offset_profile(0, left))
        for left in (0, 200)
    ]
    dehaze_file(sheets, tmp_path / "out.tif", feather=10)
    assert read_pixels(tmp_path / "out.tif")[3, 100, [0, 199, 200, 399]].tolist() == [1, 255, 255, 1]


def test_unknown_resolution_is_refused(tmp_path):
    source = write_raster(tmp_path / "in.tif", make_hazy_image(64), crs=None)
    with pytest.raises(InputError, match="no known ground resolution"):
        dehaze_file(source, tmp_path / "out.tif", feather=10, dry_run=True)
