"""Batches, through `dehaze_batch` and the command line."""

import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import rasterio

from tests.rasters import (
    add_haze,
    compute_abs_difference,
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    make_smooth_noise,
    read_pixels,
    write_raster,
    write_vrt,
)
from tsdehaze import InputError, OptionError, OutputError, dehaze_batch, dehaze_file
from tsdehaze.core import scheduling
from tsdehaze.jobs.batch import partitions, tree_processor

SMALL_IMAGE = make_hazy_image(64)


def get_statuses(results):
    return {Path(result.input).name: result.status for result in results}


def list_outputs(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith(".tsdehaze-batch/"))


def write_sheets(directory, pixels, sheet_size, name="r{row}c{column}.tif", **profile):
    for top in range(0, pixels.shape[1], sheet_size):
        for left in range(0, pixels.shape[2], sheet_size):
            path = directory / name.format(row=top // sheet_size, column=left // sheet_size)
            write_raster(
                path,
                pixels[:, top : top + sheet_size, left : left + sheet_size],
                **make_offset_profile(top, left),
                **profile,
            )
    return directory


def read_mosaic(directory, rows, columns, name="r{row}c{column}.tif"):
    return np.block(
        [
            [read_pixels(directory / name.format(row=row, column=column)) for column in range(columns)]
            for row in range(rows)
        ]
    )


@pytest.fixture
def archive(tmp_path):
    directory = tmp_path / "archive"
    write_raster(directory / "a.tif", SMALL_IMAGE)
    write_raster(directory / "north/B.TIF", SMALL_IMAGE, **make_offset_profile(0, 90_000))
    write_raster(directory / "north/deep/c.v2.png", SMALL_IMAGE, driver="PNG", crs=None, transform=None)
    for name in ("a.tif.ovr.txt", "north/._B.TIF", "notes.txt", "north/B.tfw"):
        (directory / name).write_text("no raster")
    return directory


def test_tree_is_mirrored_and_each_output_equals_that_of_run(archive, tmp_path):
    results = dehaze_batch(archive, archive / "clean")
    assert set(get_statuses(results).values()) == {"done"}
    assert list_outputs(archive / "clean") == ["a.tif", "north/B.tif", "north/deep/c.v2.tif"]
    for result in results:
        dehaze_file(result.input, tmp_path / "alone.tif", overwrite=True)
        assert (read_pixels(result.output) == read_pixels(tmp_path / "alone.tif")).all()
    assert len(dehaze_batch(archive, archive / "clean")) == 3
    assert len(dehaze_batch(f"{archive}/**/*.tif", archive / "clean")) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_list_file_with_windows_encoding_and_separators(archive, tmp_path, encoding):
    shutil.copy(archive / "a.tif", archive / "north/Zürich 1.tif")
    lines = [
        "# sheets",
        "archive\\north\\Zürich 1.tif ",
        "",
        f'"{archive / "a.tif"}"',
        "archive/a.tif",
        "archive/gone.tif",
        "",
    ]
    (tmp_path / "list.txt").write_bytes("\r\n".join(lines).encode(encoding))
    results = dehaze_batch(tmp_path / "list.txt", tmp_path / "out")
    assert get_statuses(results) == {"a.tif": "done", "gone.tif": "failed", "Zürich 1.tif": "done"}
    assert list_outputs(tmp_path / "out") == ["a.tif", "north/Zürich 1.tif"]


def test_invalid_inputs_fail_individually_and_are_reported(archive, tmp_path, cli):
    (archive / "empty.tif").touch()
    os.truncate(
        write_raster(archive / "cut.tif", make_hazy_image(64, seed=1), **make_offset_profile(0, 64)), 5000
    )
    result = cli(
        "batch", archive, "--out", tmp_path / "out", "--report", tmp_path / "out/report.json", status=1
    )
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["counts"] == {"done": 3, "failed": 2}
    for entry in report["files"]:
        assert Path(entry["output"]).exists() == (entry["status"] == "done")
        assert entry["status"] == "done" or (
            entry["input"] in entry["error"] and entry["error"] in result.stderr
        )


def test_invalid_options_are_refused_before_any_work(archive, tmp_path, cli):
    for arguments in (
        ("--co", "COMPRESS=NOPE"),
        ("--shard", "3/2"),
        ("--shard", "x"),
        ("--zoom", "3"),
        ("--min-haze", "7"),
    ):
        cli("batch", archive, "--out", tmp_path / "out", *arguments, status=2)
    cli("batch", archive, "--out", archive, status=2)
    write_raster(archive / "A.png", SMALL_IMAGE, driver="PNG")
    with pytest.raises(OptionError, match="same output name"):
        dehaze_batch(archive, tmp_path / "out")
    with pytest.raises(InputError, match="no raster"):
        dehaze_batch(f"{archive}/*.jp2", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rerun_rewrites_only_changed_outputs(archive, tmp_path):
    def list_rewritten_inputs(**options):
        results = dehaze_batch(archive, tmp_path / "out", **options)
        assert all(result.haze > 0.2 for result in results)
        return {name for name, status in get_statuses(results).items() if status != "skipped"}

    assert len(list_rewritten_inputs()) == 3
    assert list_rewritten_inputs(threads=1) == set()
    write_raster(archive / "next.tif", SMALL_IMAGE, **make_offset_profile(0, 64))
    assert list_rewritten_inputs() == {"a.tif", "next.tif"}
    before = (archive / "next.tif").stat()
    write_raster(archive / "next.tif", SMALL_IMAGE[:, ::-1], **make_offset_profile(0, 64))
    os.utime(archive / "next.tif", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list_rewritten_inputs() == {"a.tif", "next.tif"} or os.name == "nt"
    os.truncate(tmp_path / "out/north/B.tif", 4000)
    (tmp_path / "out/north/deep/c.v2.tif").unlink()
    assert list_rewritten_inputs() == {"B.TIF", "c.v2.png"}
    assert (
        len(list_rewritten_inputs(strength=0.9))
        == len(list_rewritten_inputs(strength=0.9, overwrite=True))
        == 4
    )


def test_foreign_output_needs_overwrite_and_input_is_never_replaced(archive, tmp_path):
    user_file = write_raster(tmp_path / "out/a.tif", make_clear_image(64))
    assert get_statuses(dehaze_batch(archive, tmp_path / "out"))["a.tif"] == "failed"
    assert (read_pixels(user_file) == make_clear_image(64)).all()
    assert get_statuses(dehaze_batch(archive, tmp_path / "out", overwrite=True))["a.tif"] == "done"
    (tmp_path / "list.txt").write_text("archive/a.tif")
    assert get_statuses(dehaze_batch(tmp_path / "list.txt", archive, overwrite=True)) == {"a.tif": "failed"}
    assert (read_pixels(archive / "a.tif") == SMALL_IMAGE).all()


def make_variable_haze(height, width):
    return add_haze(
        make_clear_image(height, width),
        0.4 + 0.45 * make_smooth_noise(height, width, 600, np.random.default_rng(2)),
    )


@pytest.mark.parametrize(
    "max_small_area", [2**24, 400_000, 0], ids=["one task", "one task per sheet", "tasks within sheets"]
)
def test_adjacent_sheets_equal_their_mosaic(tmp_path, dehaze, monkeypatch, max_small_area):
    for module in (tree_processor, scheduling):
        monkeypatch.setattr(module, "MAX_SMALL_AREA", max_small_area)
    hazy = make_variable_haze(1002, 1503)
    write_raster(tmp_path / "in/far.tif", SMALL_IMAGE, **make_offset_profile(0, 90_000))
    dehaze_batch(write_sheets(tmp_path / "in", hazy, 501), tmp_path / "out")
    assert compute_abs_difference(read_mosaic(tmp_path / "out", 2, 3), read_pixels(dehaze(hazy))).max() <= 1
    assert len(list_outputs(tmp_path / "out")) == 7


def test_adjacent_sheets_equal_their_mosaic_with_pixel_model(tmp_path, dehaze):
    hazy = make_variable_haze(300, 600)
    dehaze_batch(write_sheets(tmp_path / "in", hazy, 300), tmp_path / "out", model="dcp")
    assert (
        compute_abs_difference(
            read_mosaic(tmp_path / "out", 1, 2), read_pixels(dehaze(hazy, model="dcp"))
        ).max()
        <= 1
    )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_haze_step_between_sheets_is_corrected(tmp_path, is_transposed):
    clear = make_clear_image(500, 1000)
    hazy = np.concatenate([clear[..., :500], add_haze(clear[..., 500:])], axis=2)
    transpose_pixels = (
        (lambda pixels: pixels.transpose(0, 2, 1)) if is_transposed else (lambda pixels: pixels)
    )
    dehaze_batch(write_sheets(tmp_path / "in", transpose_pixels(hazy), 500), tmp_path / "out")
    errors = compute_abs_difference(
        transpose_pixels(read_mosaic(tmp_path / "out", 1 + is_transposed, 2 - is_transposed)), clear
    ).mean(axis=(0, 1))
    assert errors[:500].max() < 3
    assert errors[500:532].max() < errors[600:].mean() + 4


def test_overlapping_acquisitions_are_estimated_independently(tmp_path):
    acquisitions = {"2019": make_variable_haze(300, 600), "2024": add_haze(make_clear_image(300, 600), 0.8)}
    for year, pixels in acquisitions.items():
        write_sheets(tmp_path / "both", pixels, 300, "r{row}c{column}_" + year + ".tif")
        dehaze_batch(write_sheets(tmp_path / year, pixels, 300), tmp_path / f"{year}-out")
    dehaze_batch(tmp_path / "both", tmp_path / "out")
    for year in acquisitions:
        mosaic = read_mosaic(tmp_path / "out", 1, 2, "r{row}c{column}_" + year + ".tif")
        assert (mosaic == read_mosaic(tmp_path / f"{year}-out", 1, 2)).all()


def test_shards_and_partitions_do_not_change_pixels(tmp_path, monkeypatch):
    archive = write_sheets(
        tmp_path / "in", make_variable_haze(400, 6000).astype(np.uint16) * 7 + 100, 400, photometric="rgb"
    )
    dehaze_batch(archive, tmp_path / "whole", tile=64)
    monkeypatch.setattr(partitions, "_PARTITION_SIZE", 1500)
    shard_results = [
        dehaze_batch(archive, tmp_path / f"shard{index}", shard=(index, 3), tile=64) for index in (1, 2, 3)
    ]
    assert [len(results) for results in shard_results] == [5, 5, 5]
    assert len({result.input for results in shard_results for result in results}) == 15
    for result in (result for results in shard_results for result in results):
        assert (
            compute_abs_difference(
                read_pixels(result.output), read_pixels(tmp_path / "whole" / Path(result.output).name)
            ).max()
            <= 1
        )


def test_added_input_uses_stored_value_range(tmp_path):
    def read_value_range(name):
        with rasterio.open(tmp_path / "out" / name) as dataset:
            return json.loads(dataset.tags()["TSDEHAZE_SETTINGS"])["range"]

    write_raster(tmp_path / "in/dark.tif", SMALL_IMAGE.astype(np.uint16) * 3 + 1)
    dehaze_batch(tmp_path / "in", tmp_path / "out")
    write_raster(
        tmp_path / "in/bright.tif", SMALL_IMAGE.astype(np.uint16) * 50, **make_offset_profile(0, 90_000)
    )
    assert get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out")) == {
        "bright.tif": "done",
        "dark.tif": "skipped",
    }
    assert read_value_range("bright.tif") == read_value_range("dark.tif")


def test_min_haze_leaves_clear_sheets_unchanged(tmp_path):
    thin = add_haze(make_clear_image(300), 0.93)
    write_raster(tmp_path / "in/thin.tif", thin)
    write_raster(tmp_path / "in/thick.tif", make_hazy_image(300), **make_offset_profile(0, 90_000))
    assert get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out", min_haze=0.2)) == {
        "thick.tif": "done",
        "thin.tif": "clear",
    }
    assert (read_pixels(tmp_path / "out/thin.tif") == thin).all()


def test_batch_merges_into_one_pyramid(tmp_path, cli):
    hazy = make_variable_haze(300, 600)
    archive, store, expected_store = (
        write_sheets(tmp_path / "in", hazy, 300),
        tmp_path / "tiles",
        tmp_path / "whole",
    )
    dehaze_file(write_raster(tmp_path / "mosaic.tif", hazy), expected_store, format="xyz")
    with pytest.raises(OutputError, match="--merge"):
        dehaze_batch(archive, expected_store, format="xyz")
    assert set(get_statuses(dehaze_batch(archive, store, format="xyz")).values()) == {"done"}
    for tile in expected_store.glob("*/*/*.png"):
        assert (
            compute_abs_difference(
                read_pixels(tile), read_pixels(store / tile.relative_to(expected_store))
            ).max()
            <= 2
        )
    write_raster(archive / "far.tif", SMALL_IMAGE, **make_offset_profile(0, 90_000))
    assert list(get_statuses(dehaze_batch(archive, store, format="xyz")).values()) == [
        "done",
        "skipped",
        "skipped",
    ]
    cli("validate", store)
    shutil.rmtree(store)
    assert set(get_statuses(dehaze_batch(archive, store, format="xyz")).values()) == {"done"}


def test_directory_format_writes_one_directory_per_input(tmp_path):
    write_raster(tmp_path / "in/a.tif", SMALL_IMAGE)
    for expected in ("done", "skipped"):
        assert get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out", format="tiles")) == {
            "a.tif": expected
        }
    assert get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out", format="tiles", strength=0)) == {
        "a.tif": "done"
    }
    assert (read_pixels(next((tmp_path / "out/a").glob("*.vrt"))) == SMALL_IMAGE).all()


def test_dry_run_writes_nothing(archive, tmp_path, cli):
    assert "3 planned" in cli("batch", archive, "--out", tmp_path / "out", "--dry-run").stdout
    assert not (tmp_path / "out").exists()


def test_damaged_headers_fail_individually(tmp_path):
    with rasterio.open(
        truncated_path := write_raster(
            tmp_path / "in/cut.tif", make_hazy_image(600), **make_offset_profile(0, 9000)
        ),
        "r+",
    ) as dataset:
        dataset.build_overviews([2])
    os.truncate(truncated_path, truncated_path.stat().st_size // 2)
    valid_bytes = write_raster(tmp_path / "in/a.tif", SMALL_IMAGE).read_bytes()
    for name, east in (("nan", float("nan")), ("far", 1e300)):
        (tmp_path / f"in/{name}.tif").write_bytes(
            valid_bytes.replace(struct.pack("<d", 500_000), struct.pack("<d", east))
        )
    latin1_path = write_raster(
        tmp_path / "in/latin.tif", SMALL_IMAGE, edit=lambda dataset: dataset.set_band_description(1, "Gruen")
    )
    latin1_path.write_bytes(latin1_path.read_bytes().replace(b"Gruen", b"Gr\xfcn "))
    statuses = get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out"))
    assert (statuses.pop("a.tif"), set(statuses.values()), len(statuses)) == ("done", {"failed"}, 4)


def test_output_of_another_archive_needs_overwrite(tmp_path):
    for name, pixels, expected in (("north", SMALL_IMAGE, "done"), ("south", SMALL_IMAGE // 2, "failed")):
        write_raster(tmp_path / name / "1.tif", pixels)
        assert get_statuses(dehaze_batch(tmp_path / name, tmp_path / "out")) == {"1.tif": expected}


def test_mask_sources_count_as_inputs(tmp_path):
    write_raster(tmp_path / "in/a.tif", SMALL_IMAGE)
    mask = write_vrt(
        tmp_path / "mask.vrt", 64, 64, [(write_raster(tmp_path / "out/b.tif", 255 - SMALL_IMAGE), 0, 0)]
    )
    dehaze_batch(tmp_path / "in", tmp_path / "out", protect=mask)
    write_raster(tmp_path / "out/b.tif", SMALL_IMAGE)
    write_raster(tmp_path / "in/b.tif", SMALL_IMAGE, **make_offset_profile(0, 90_000))
    assert get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out", protect=mask))["a.tif"] == "done"
    assert (
        get_statuses(dehaze_batch(tmp_path / "in", tmp_path / "out", protect=mask, overwrite=True))["b.tif"]
        == "failed"
    )


def test_sheet_outside_shared_value_range_gets_warning(tmp_path):
    write_raster(tmp_path / "in/a.tif", SMALL_IMAGE.astype(np.uint16) * 16, photometric="rgb")
    dehaze_batch(tmp_path / "in", tmp_path / "out")
    write_raster(
        tmp_path / "in/b.tif",
        SMALL_IMAGE.astype(np.uint16) * 256,
        photometric="rgb",
        **make_offset_profile(0, 90_000),
    )
    assert "another bit depth" in dehaze_batch(tmp_path / "in", tmp_path / "out")[1].warnings[0]
