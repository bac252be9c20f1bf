"""A batch balances the acquisitions of an archive."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.jobs.batch.test_batch import get_statuses, read_mosaic, write_sheets
from tests.mosaic.scenes import compute_column_step, make_scene, simulate_date, write_quadrants
from tests.rasters import compute_abs_difference, compute_psnr, make_offset_profile, read_pixels, write_raster
from tsdehaze import InputError, OptionError, dehaze_batch, dehaze_file
from tsdehaze.jobs.batch import partitions
from tsdehaze.mosaic import balance, estimation

CLEAR = make_scene(512, 512)
SEAMLINE = 253


def write_strip(directory, sheet_count, width=128):
    """Write a row of sheets whose date changes at every fourth one."""
    clear = np.pad(CLEAR[:, :64], ((0, 0), (0, 0), (0, width * sheet_count)), "symmetric")
    for index in range(sheet_count):
        pixels = simulate_date(clear[..., index * width : (index + 1) * width], index // 4 % 4)
        write_raster(directory / f"{index:02}.tif", pixels, **make_offset_profile(0, index * width))
    return directory


def compare_stores(first, second):
    """Return the absolute differences of all pixels of two XYZ stores, which must have the same tiles."""
    names, other_names = (
        sorted(path.relative_to(store) for path in store.glob("*/*/*.png")) for store in (first, second)
    )
    assert names == other_names != []
    return np.stack(
        [
            compute_abs_difference(read_pixels(first / name)[:3], read_pixels(second / name)[:3])
            for name in names
        ]
    )


@pytest.fixture
def small_windows(monkeypatch):
    """Shrink the adjustment's halo, so that a small archive exceeds it."""
    for module in (balance, estimation):
        monkeypatch.setattr(module, "WINDOW_SIZE", 16)


@pytest.mark.parametrize("overlap", [0, 4, 100])
def test_each_sheet_of_a_tree_is_balanced(tmp_path, overlap):
    write_quadrants(tmp_path / "in", CLEAR, overlap)
    psnr = {}
    for is_balanced in (False, True):
        results = dehaze_batch(tmp_path / "in", tmp_path / "out", balance=is_balanced)
        psnr[is_balanced] = compute_psnr(
            read_pixels(results[3].output), CLEAR[:, SEAMLINE - overlap :, SEAMLINE - overlap :]
        )
    assert psnr[True] > max(30, psnr[False] + 4)
    entries = [entry for result in results for entry in result.details["acquisitions"]]
    assert [sorted(entry) for entry in entries] == [["gain", "label", "offset", "remaining_step"]] * 4
    assert entries[0]["gain"] == pytest.approx([1, 1, 1], abs=0.03)
    assert max(entry["remaining_step"] for entry in entries) < 4


@pytest.mark.parametrize(
    "options", [{}, {"feather": 20}, {"composite": "clearest"}, {"strength": 0}], ids=str
)
def test_store_equals_that_of_run_in_any_order_of_shards(tmp_path, options):
    paths, options = write_quadrants(tmp_path / "in", CLEAR, 60), options | {"format": "xyz", "zoom": 18}
    dehaze_file(paths, tmp_path / "run", **options)
    dehaze_batch(tmp_path / "in", tmp_path / "batch", **options)
    assert compare_stores(tmp_path / "run", tmp_path / "batch").max() <= 1
    for index in (2, 1):
        assert len(dehaze_batch(tmp_path / "in", tmp_path / "shards", shard=(index, 2), **options)) == 2
    assert compare_stores(tmp_path / "run", tmp_path / "shards").max() <= 1


def test_clearest_composites_a_time_series_into_a_store(tmp_path):
    cloudy = simulate_date(CLEAR, 2)
    cloudy[:, 150:350, 150:350] = 245
    paths = [write_raster(tmp_path / "in/2019.tif", CLEAR), write_raster(tmp_path / "in/2024.tif", cloudy)]
    options = {"format": "xyz", "zoom": 18}
    results = dehaze_batch(tmp_path / "in", tmp_path / "out", composite="clearest", **options)
    assert [(result.status, result.details["unfilled_cloud_fraction"]) for result in results] == [
        ("done", 0)
    ] * 2
    dehaze_file(paths[0], tmp_path / "expected", strength=0, **options)
    assert compare_stores(tmp_path / "out", tmp_path / "expected").mean() < 1


def test_store_balances_the_last_sheet_of_each_footprint(tmp_path):
    options = {"format": "xyz", "zoom": 18}
    write_quadrants(tmp_path / "in", CLEAR)
    shutil.copytree(tmp_path / "in", tmp_path / "latest")
    shutil.move(tmp_path / "latest/1.tif", tmp_path / "in/9.tif")
    shutil.copy(tmp_path / "in/9.tif", tmp_path / "latest")
    assert get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out", **options))["1.tif"] == "failed"
    dehaze_batch(tmp_path / "latest", tmp_path / "expected", **options)
    assert compare_stores(tmp_path / "out", tmp_path / "expected").max() == 0


@pytest.mark.usefixtures("small_windows")
def test_shards_and_reruns_equal_one_run_and_an_added_sheet_stays_local(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_PARTITION_SIZE", 8192)
    archive, options = write_strip(tmp_path / "in", 14, 1024), {"tile": 64}
    expected = dehaze_batch(archive, tmp_path / "expected", **options)
    (archive / "13.tif").rename(tmp_path / "13.tif")
    for index in (1, 2):
        dehaze_batch(archive, tmp_path / "out", shard=(index, 2), **options)
    (tmp_path / "13.tif").rename(archive / "13.tif")
    statuses = list(get_statuses(dehaze_batch(archive, tmp_path / "out", **options)).values())
    assert statuses[:3] == ["skipped"] * 3
    assert statuses[-4:] == ["done"] * 4
    for result in expected:
        actual = read_pixels(tmp_path / "out" / Path(result.output).name)
        assert compute_abs_difference(actual, read_pixels(result.output)).max() <= 1


@pytest.mark.parametrize("is_one_image", [False, True])
def test_sheet_below_min_haze_is_unchanged_and_has_no_step(tmp_path, is_one_image):
    clear = CLEAR[:, :256]
    transmission = np.linspace(0.95, 0.6, 512) if is_one_image else np.repeat([0.9, 0.6], 256)
    hazy = (clear * transmission + 204 * (1 - transmission)).round().astype(np.uint8)
    archive = write_sheets(tmp_path / "in", hazy, 256)
    threshold = float(np.mean([result.haze for result in dehaze_batch(archive, tmp_path / "all")]))
    assert [result.status for result in dehaze_batch(archive, tmp_path / "out", min_haze=threshold)] == [
        "clear",
        "done",
    ]
    result = read_mosaic(tmp_path / "out", 1, 2)
    assert (result[..., :256] == hazy[..., :256]).all()
    continuous = hazy if is_one_image else clear * 0.9 + 204 * 0.1
    assert compute_column_step(result, continuous, 256) < 5


def test_seamlines_label_every_sheet(tmp_path):
    labels = (np.arange(512) > 150 + np.arange(512)[:, None] // 2).astype(np.uint8)
    patchwork = np.where(labels, simulate_date(CLEAR, 1), CLEAR)
    seamlines, archive = (
        write_raster(tmp_path / "labels.tif", labels[None]),
        write_sheets(tmp_path / "in", patchwork, 256),
    )
    results = dehaze_batch(archive, tmp_path / "out", seamlines=seamlines)
    assert [[entry["label"] for entry in result.details["acquisitions"]] for result in results] == [
        [0, 1],
        [0, 1],
        [0],
        [0, 1],
    ]
    dehaze_file(write_raster(tmp_path / "mosaic.tif", patchwork), tmp_path / "run.tif", seamlines=seamlines)
    assert (
        compute_abs_difference(read_mosaic(tmp_path / "out", 2, 2), read_pixels(tmp_path / "run.tif")).mean()
        < 0.5
    )
    write_raster(seamlines, labels[None], **make_offset_profile(0, 90_000))
    with pytest.raises(InputError, match=r"--seamlines.*does not intersect"):
        dehaze_batch(archive, tmp_path / "out", seamlines=seamlines)


@pytest.mark.parametrize("sheet_size", [1024, 512, 256])
def test_seamlines_are_detected_across_sheets(tmp_path, sheet_size):
    clear, count = make_scene(1024, 1024), 1024 // sheet_size
    patchwork = np.where(np.arange(1024) >= 189, simulate_date(clear, 1), clear)
    archive = write_sheets(tmp_path / "in", patchwork, sheet_size)
    results = dehaze_batch(archive, tmp_path / "out")
    assert len(results[0].details["acquisitions"]) == 2
    assert compute_column_step(read_mosaic(tmp_path / "out", count, count), clear, 189) < 9


def test_match_ties_every_sheet_to_the_reference(tmp_path):
    reference = (CLEAR * 0.75).astype(np.uint8)
    archive = write_sheets(tmp_path / "in", simulate_date(CLEAR, 2), 256)
    dehaze_batch(archive, tmp_path / "out", match=write_raster(tmp_path / "base.tif", reference))
    assert compute_abs_difference(read_mosaic(tmp_path / "out", 2, 2), reference).mean() < 4


def test_sheet_without_valid_pixels_is_written(tmp_path):
    archive = write_strip(tmp_path / "in", 3)
    write_raster(
        archive / "03.tif", np.zeros((3, 64, 128), np.uint8), nodata=0, **make_offset_profile(0, 384)
    )
    assert {result.status for result in dehaze_batch(archive, tmp_path / "out")} == {"done"}
    assert not read_pixels(tmp_path / "out/03.tif").any()


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"feather": 5}, "--feather"),
        ({"composite": "clearest"}, "--composite"),
        ({"cloud_mask": "mask.tif"}, "--cloud-mask"),
    ],
)
def test_options_without_a_meaning_are_refused(tmp_path, options, flag):
    with pytest.raises(OptionError, match=f"{flag}.*tsdehaze run"):
        dehaze_batch(write_strip(tmp_path / "in", 1), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
