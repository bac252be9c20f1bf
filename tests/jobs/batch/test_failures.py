"""Batches whose inputs or outputs change, fail or are damaged."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import rasterio

from tests.rasters import (
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    read_valid_mask,
    write_raster,
    write_vrt,
)
from tsdehaze import InputError, dehaze_batch, dehaze_file, validate
from tsdehaze.raster.io import source

PIXELS = make_hazy_image(64)
FORMATS = [None, "tiles", "xyz"]


def run_batch(directory, **options):
    return [result.status for result in dehaze_batch(directory / "in", directory / "out", **options)]


def call_once_at_stage(stages, action):
    """Return a progress callback that calls `action` when one of `stages` first starts."""
    pending_actions = [action]

    def handle_progress(progress):
        if progress.stage in stages and pending_actions:
            pending_actions.pop()()

    return handle_progress


def inject_read_error(monkeypatch, name, error, should_fail=lambda rect: True):
    read_window = source.FileSource.read

    def read_or_raise(self, rect):
        if Path(self.name).name == name and should_fail(rect):
            raise error
        return read_window(self, rect)

    monkeypatch.setattr(source.FileSource, "read", read_or_raise)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "name", ["sheet.tif.msk", "sheet.tif.aux.xml", "sheet.tfw", "sheet.TIF.MSK", "sheet.wld"]
)
def test_sidecar_of_vrt_source_invalidates_output(tmp_path, name, is_nested):
    path = write_raster(tmp_path / "sheets/sheet.tif", PIXELS)
    if is_nested:
        path = write_vrt(tmp_path / "sheets/inner.vrt", 64, 64, [(path, 0, 0)])
    (tmp_path / "in").mkdir()
    write_vrt(tmp_path / "in/mosaic.vrt", 64, 64, [(path, 0, 0)])
    assert run_batch(tmp_path) == ["done"]
    (tmp_path / "sheets/other.tif.msk").touch()
    assert run_batch(tmp_path) == ["skipped"]
    (sidecar := tmp_path / "sheets" / name).write_text("<PAMDataset/>")
    assert run_batch(tmp_path) == ["done"]
    sidecar.unlink()
    assert run_batch(tmp_path) == ["done"]


def test_uppercase_mask_sidecar_is_applied_by_rerun(tmp_path):
    path = write_raster(tmp_path / "in/a.tif", PIXELS)
    run_batch(tmp_path)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_raster(tmp_path / "masked.tif", PIXELS, mask=np.tri(64, dtype=bool))
    (tmp_path / "masked.tif.msk").rename(f"{path}.MSK")
    assert run_batch(tmp_path) == ["done"]
    assert (read_valid_mask(tmp_path / "out/a.tif") == np.tri(64, dtype=bool)).all()


@pytest.mark.parametrize("offset", [0, 2**17])
@pytest.mark.parametrize("output_format", [None, "tiles"])
def test_rerun_rewrites_outputs_that_validate_found_damaged(tmp_path, cli, output_format, offset):
    write_raster(tmp_path / "in/a.tif", PIXELS, **make_offset_profile(0, 90_000))
    write_raster(tmp_path / "in/north/b.tif", make_hazy_image(400))
    run_batch(tmp_path, format=output_format)
    write_raster(tmp_path / "out/unrelated.tif", PIXELS)
    assert "2 checked, faults: 0" in cli("validate", tmp_path / "out").stdout
    damaged_path = next((tmp_path / "out/north").rglob("*.tif"))
    expected = read_pixels(damaged_path)
    with damaged_path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(2**16))
    assert damaged_path.name in cli("validate", tmp_path / "out", status=1).stdout
    assert run_batch(tmp_path, format=output_format) == ["skipped", "done"]
    assert run_batch(tmp_path, format=output_format) == ["skipped", "skipped"]
    assert (read_pixels(damaged_path) == expected).all()
    assert validate(tmp_path / "out").ok


def test_validate_does_not_make_a_foreign_file_replaceable(tmp_path):
    write_raster(tmp_path / "in/a.tif", PIXELS)
    run_batch(tmp_path)
    (tmp_path / "out/a.tif").write_text("not a raster")
    assert "a.tif" in validate(tmp_path / "out").faults[0]
    assert run_batch(tmp_path) == ["failed"]
    assert (tmp_path / "out/a.tif").read_text() == "not a raster"


@pytest.mark.parametrize("output_format", FORMATS)
@pytest.mark.parametrize("successful_read_count", [0, 1], ids=["survey", "write"])
def test_unexpected_exception_fails_only_its_input(
    tmp_path, monkeypatch, output_format, successful_read_count
):
    for name, left in (("a", 0), ("b", 64), ("c", 90_000)):
        write_raster(tmp_path / f"in/{name}.tif", PIXELS, **make_offset_profile(0, left))
    read_indices = iter(range(10**6))
    with monkeypatch.context() as patch:
        inject_read_error(
            patch,
            "b.tif",
            ZeroDivisionError("injected"),
            lambda rect: next(read_indices) >= successful_read_count,
        )
        assert run_batch(tmp_path, format=output_format, report=tmp_path / "report.json") == [
            "done",
            "failed",
            "done",
        ]
    assert (
        "ZeroDivisionError: injected"
        in json.loads((tmp_path / "report.json").read_text())["files"][1]["error"]
    )
    neighbour_status = "skipped" if successful_read_count and output_format != "xyz" else "done"
    assert run_batch(tmp_path, format=output_format) == [neighbour_status, "done", "skipped"]
    assert validate(tmp_path / "out").ok


def test_exception_in_progress_callback_cancels_the_batch(tmp_path):
    write_raster(tmp_path / "in/a.tif", PIXELS)
    with pytest.raises(ZeroDivisionError):
        run_batch(tmp_path, progress=call_once_at_stage({"write"}, lambda: 1 / 0))


def test_finished_work_survives_a_transient_read_failure(tmp_path, monkeypatch):
    path = write_raster(
        tmp_path / "in/a.tif", np.tile(make_hazy_image(64, 512), 20), tiled=True, blockysize=64
    )
    open_dataset, windows = source.acquire_dataset, []

    def make_unreadable(progress):
        if progress.stage == "write" and progress.done:
            monkeypatch.setattr(
                source, "acquire_dataset", lambda name, token: open_dataset(f"{name}.gone", object())
            )

    assert run_batch(tmp_path, progress=make_unreadable, threads=1) == ["failed"]
    monkeypatch.undo()
    assert any(path.stat().st_size > 10_000 for path in (tmp_path / "out").rglob("*") if path.is_file())
    inject_read_error(monkeypatch, "a.tif", None, windows.append)
    assert run_batch(tmp_path) == ["done"]
    resumed_read_count = len(windows)
    (tmp_path / "out/a.tif").rename(tmp_path / "resumed.tif")
    assert run_batch(tmp_path) == ["done"]
    assert resumed_read_count < len(windows) - resumed_read_count
    assert (read_pixels(tmp_path / "resumed.tif") == read_pixels(tmp_path / "out" / path.name)).all()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".tsdehaze-batch", "a.tif"]


@pytest.mark.parametrize("stage", ["survey", "write"])
@pytest.mark.parametrize("is_rerun", [False, True])
def test_file_that_appears_at_an_output_path_is_kept(tmp_path, stage, is_rerun):
    write_raster(tmp_path / "in/a.tif", PIXELS)
    if is_rerun:
        run_batch(tmp_path, strength=0.5)
    progress = call_once_at_stage({stage}, lambda: write_raster(tmp_path / "out/a.tif", make_clear_image(64)))
    assert run_batch(tmp_path, progress=progress) == ["failed"]
    assert (read_pixels(tmp_path / "out/a.tif") == make_clear_image(64)).all()


@pytest.mark.parametrize(("output_format", "name"), [("tiles", "out/a"), ("xyz", "out")])
def test_store_that_appears_at_an_output_path_is_kept(tmp_path, output_format, name):
    write_raster(tmp_path / "in/a.tif", PIXELS)
    dehaze_file(
        write_raster(tmp_path / "other.tif", make_clear_image(64)), tmp_path / "other", format=output_format
    )
    expected_manifest = (tmp_path / "other/.tsdehaze/store.json").read_bytes()
    progress = call_once_at_stage({"survey"}, lambda: (tmp_path / "other").rename(tmp_path / name))
    assert run_batch(tmp_path, format=output_format, progress=progress) == ["failed"]
    assert (tmp_path / name / ".tsdehaze/store.json").read_bytes() == expected_manifest


def test_protect_mask_must_intersect_an_input(tmp_path):
    write_raster(tmp_path / "in/a.tif", PIXELS, **make_offset_profile(0, -90_000))
    write_raster(tmp_path / "in/b.tif", PIXELS)
    ring = [(14.99, 49.6), (15.01, 49.6), (15.01, 49.7), (14.99, 49.7), (14.99, 49.6)]
    mask = tmp_path / "mask.geojson"
    mask.write_text(json.dumps({"type": "Polygon", "coordinates": [[point[::-1] for point in ring]]}))
    with pytest.raises(InputError, match="--protect"):
        run_batch(tmp_path, protect=mask)
    assert not (tmp_path / "out").exists()
    mask.write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    assert [run_batch(tmp_path, protect=mask, shard=(index, 2)) for index in (1, 2)] == [["done"], ["done"]]
    assert (read_pixels(tmp_path / "out/b.tif") == PIXELS).all()


def test_input_swapped_for_one_with_equal_size_and_timestamps_is_redone(tmp_path, monkeypatch):
    path = write_raster(tmp_path / "in/a.tif", PIXELS)
    stat, status = os.stat, path.stat()
    monkeypatch.setattr(
        os, "stat", lambda name, **options: status if name == str(path) else stat(name, **options)
    )
    run_batch(tmp_path, strength=0)
    write_raster(path, make_clear_image(64))
    assert run_batch(tmp_path, strength=0) == ["done"]
    assert (read_pixels(tmp_path / "out/a.tif") == make_clear_image(64)).all()


@pytest.mark.parametrize("output_format", [None, "tiles", "mbtiles"])
def test_input_rewritten_during_the_batch_is_not_published(tmp_path, output_format):
    path = write_raster(tmp_path / "in/a.tif", PIXELS)
    replacement = write_raster(tmp_path / "replacement.tif", make_clear_image(64)).read_bytes()
    progress = call_once_at_stage({"write", "sheets", "tiles"}, lambda: path.write_bytes(replacement))
    (result,) = dehaze_batch(tmp_path / "in", tmp_path / "out", format=output_format, progress=progress)
    assert "changed during the batch" in result.error
    assert not Path(result.output).exists() or not Path(result.output).stat().st_size
    assert run_batch(tmp_path, format=output_format) == ["done"]


@pytest.mark.parametrize(
    ("value", "left", "message"), [(0, 0, "all its pixels are zero"), (1, 900, "lie elsewhere")]
)
def test_unused_raster_mask_is_refused_with_its_cause(tmp_path, value, left, message):
    path = write_raster(tmp_path / "in/a.tif", PIXELS)
    mask = write_raster(
        tmp_path / "mask.tif", np.full((1, 64, 64), value, np.uint8), **make_offset_profile(0, left)
    )
    with pytest.raises(InputError, match=message):
        run_batch(tmp_path, protect=mask)
    with pytest.raises(InputError, match=message):
        dehaze_file(path, tmp_path / "out.tif", protect=mask)
