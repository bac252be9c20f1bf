"""A job decodes its input once, and does not encode again what it has not changed."""

import pickle
from collections import Counter

import numpy as np
import pytest
import rasterio

from tests.rasters import make_clear_image, make_hazy_image, read_pixels, write_raster
from tsdehaze.core.rect import Rect
from tsdehaze.raster.io import memory_cache
from tsdehaze.raster.io.source import FileSource, open_source

TILES = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate", "predictor": 2}


def read_tile_sizes(path):
    with rasterio.open(path) as dataset:
        return np.array([dataset.block_size(1, *index) for index, _ in dataset.block_windows(1)])


@pytest.mark.parametrize(
    ("profile", "options", "is_copied"),
    [
        ({}, {}, True),
        ({}, {"co": {"LEVEL": 1}}, False),
        ({}, {"gamma": 1.2}, False),
        ({"predictor": 1}, {}, False),
    ],
)
def test_clear_tiles_are_copied(tmp_path, dehaze, profile, options, is_copied):
    clear = make_clear_image(600, 700)
    path = write_raster(tmp_path / "clear.tif", clear, **TILES | profile)
    output = dehaze(path, **options)
    assert set(read_tile_sizes(output) == read_tile_sizes(path)) == {is_copied}
    assert np.array_equal(read_pixels(output), clear) != ("gamma" in options)


def test_only_the_unchanged_tiles_of_a_hazy_file_are_copied(tmp_path, dehaze):
    hazy = make_hazy_image(600, 700)
    hazy[:, :512, :512] = 0
    path = write_raster(tmp_path / "hazy.tif", hazy, nodata=0, **TILES)
    output = dehaze(path)
    assert list(read_tile_sizes(output) == read_tile_sizes(path)) == [True, False, False, False]
    np.testing.assert_array_equal(read_pixels(output), read_pixels(dehaze(path, co={"LEVEL": 1})))


@pytest.mark.parametrize(("budget", "expected_count"), [(2**29, 1), (0, 2)])
def test_input_is_decoded_once_within_the_budget(monkeypatch, dehaze, hazy_file, budget, expected_count):
    counts, read = Counter(), FileSource.read
    monkeypatch.setattr(memory_cache, "_MEMORY_CACHE_BYTES", budget)
    monkeypatch.setattr(FileSource, "read", lambda source, rect: counts.update([rect]) or read(source, rect))
    dehaze(hazy_file, seamlines="none")
    assert counts == {Rect(0, 0, 600, 700): expected_count}


def test_cached_raster_equals_its_source_for_any_rectangle(tmp_path):
    pixels, rng = make_clear_image(90, 120), np.random.default_rng(0)
    pixels[:, 20:50, 30:45] = 0
    source = open_source(write_raster(tmp_path / "in.tif", pixels, nodata=0))
    chunks = list(source.profile.bounds.split_on_grid(32))
    cached = memory_cache.MemoryCachedRaster(source, chunks[:9])
    corners = rng.integers(0, 50, (60, 2)).tolist()
    for rect in (*chunks, *(Rect.from_size(*rng.integers(1, 40, 2).tolist(), *corner) for corner in corners)):
        for raster in (cached, pickle.loads(pickle.dumps(cached))):
            block = raster.read(rect)
            np.testing.assert_equal(block, source.read(rect))
            block.pixels[:] = 1  # callers correct blocks in place


def test_explicit_overlap_is_another_job_than_the_default(dehaze, hazy_file):
    with (
        rasterio.open(dehaze(hazy_file)) as default,
        rasterio.open(dehaze(hazy_file, overlap=280)) as explicit,
    ):
        assert default.tags()["TSDEHAZE_JOB"] != explicit.tags()["TSDEHAZE_JOB"]
