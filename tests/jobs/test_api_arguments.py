"""Unusual arguments either work or raise OptionError, and no call changes process-wide state."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from rasterio.crs import CRS
from rasterio.env import get_gdal_config

from tests.rasters import make_hazy_image, read_pixels, write_raster
from tsdehaze import OptionError, Settings, dehaze_array, dehaze_batch, dehaze_file, inspect_file

IMAGE = make_hazy_image(64)


@pytest.mark.parametrize(
    ("options", "equivalent"),
    [
        ({"co": None, "strength": None, "model": None, "tile": None, "output": None, "progress": None}, {}),
        ({"bands": [3, 2, 1], "strength": np.float32(0.5)}, {"bands": (3, 2, 1), "strength": 0.5}),
        ({"bands": np.array([3, 2, 1]), "tile": np.int64(256)}, {"bands": (3, 2, 1), "tile": 256}),
        ({"dst_crs": 4326}, {"dst_crs": "EPSG:4326"}),
        ({"dst_crs": CRS.from_epsg(4326), "model": Path("field")}, {"dst_crs": "EPSG:4326"}),
    ],
)
def test_equivalent_arguments_give_equal_pixels(dehaze, options, equivalent):
    assert np.array_equal(read_pixels(dehaze(IMAGE, **options)), read_pixels(dehaze(IMAGE, **equivalent)))


@pytest.mark.parametrize(
    "options",
    [
        {"overwrite": "false"},
        {"dry_run": "no"},
        {"strength": "0.5"},
        {"strength": True},
        {"bands": "321"},
        {"bands": ()},
        {"bands": (1.5, 2, 3)},
        {"range": 255},
        {"tile": 512.0},
        {"threads": 1.5},
        {"nodata": "0"},
        {"co": ["COMPRESS=JPEG"]},
        {"output": "xyz"},
        {"report": 5},
        {"settings": {"strength": 1}},
        {"progress": True},
        {"inputs": None},
        {"inputs": b"in.tif"},
        {"out": None},
        {"out": ""},
        {"out": "-"},
    ],
    ids=str,
)
def test_invalid_type_raises_option_error(tmp_path, options):
    arguments = {"inputs": write_raster(tmp_path / "in.tif", IMAGE), "out": tmp_path / "out.tif"} | options
    with pytest.raises(OptionError):
        dehaze_file(**arguments)


def test_background_tuple_is_a_colour(tmp_path):
    source = write_raster(tmp_path / "in/a.tif", IMAGE)
    for name, background in (("tuple", (1, 2, 3)), ("text", "1,2,3")):
        dehaze_batch(source.parent, tmp_path / name, format="xyz", zoom=18, background=background)
    first, second = (
        [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.png"))] for name in ("tuple", "text")
    )
    assert first
    assert first == second


def test_inspection_accepts_cluster_settings(hazy_file):
    assert inspect_file(hazy_file, Settings(workers=1)) == inspect_file(hazy_file)


def test_trailing_band_axis_of_one_is_a_grey_image():
    assert np.array_equal(dehaze_array(IMAGE[0][..., None]), dehaze_array(IMAGE[0])[..., None])


def test_concurrent_jobs_leave_global_state_unchanged(hazy_file, tmp_path):
    def get_state(progress=None):
        return cv2.getNumThreads(), get_gdal_config("GDAL_CACHEMAX")

    def run_job(index):
        dehaze_file(
            hazy_file, tmp_path / f"{index}.tif", progress=lambda _: thread_counts.add(cv2.getNumThreads())
        )

    previous_count, thread_counts = cv2.getNumThreads(), set()
    cv2.setNumThreads(3)
    expected = get_state()
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(run_job, range(4)))
    actual = get_state()
    cv2.setNumThreads(previous_count)
    assert (actual, thread_counts) == (expected, {3})


@pytest.mark.parametrize("options", [{"progress": True}, {"report": "report.json"}, {"workers": 2}], ids=str)
def test_array_refuses_invalid_options_and_writes_no_file(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OptionError):
        dehaze_array(IMAGE, **options)
    assert not list(tmp_path.iterdir())
