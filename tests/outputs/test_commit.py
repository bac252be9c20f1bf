"""Committing an output: no replacement without --overwrite, syncing, other file systems, concurrent jobs."""

import errno
import os
import shutil
import sqlite3
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

import tsdehaze
from tests.outputs.stores import (
    BLUE,
    GREY_CDB,
    RED,
    export,
    list_validation_errors,
    make_utm_georeference,
    plan_export,
    read_files,
    read_public_files,
    write_constant_raster,
)
from tests.outputs.test_simulators import get_cdb_tile_path, write_foreign_tile, write_square
from tests.processes import wait_until
from tests.rasters import make_hazy_image, read_pixels, write_raster
from tsdehaze.core import files
from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs import registry as formats
from tsdehaze.raster.io.source import open_source
from tsdehaze.settings.output import OutputOptions

FORMAT_OPTIONS = {
    "cog": {},
    "gtiff": {},
    "mbtiles": {"zoom": "8-9"},
    "gpkg": {"zoom": "8-9"},
    "tiles": {},
    "p3d": {},
    "xyz": {"zoom": "8-9"},
    "tms": {"zoom": "8-9"},
    "cdb": {"zoom": -4, "background": "grey"},
    "flightgear": {"tile_size": 64},
    "xplane": {"zoom": 0, "tile_size": 256},
}
SUFFIXES = {"cog": ".tif", "gtiff": ".tif", "mbtiles": ".mbtiles", "gpkg": ".gpkg"}
XYZ = {"format": "xyz", "zoom": "8-9"}


@pytest.fixture
def red(tmp_path):
    return write_constant_raster(tmp_path / "red.tif", RED, (100, 100), **make_utm_georeference(100))


@pytest.fixture
def blue(tmp_path):
    return write_constant_raster(
        tmp_path / "blue.tif", BLUE, (100, 100), **make_utm_georeference(100, 510_000)
    )


@pytest.fixture
def other_device(tmp_path):
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


def get_output(directory, format_name):
    """The output path and the options for `format_name`."""
    directory.mkdir(exist_ok=True)
    options = {"format": format_name, **FORMAT_OPTIONS[format_name]}
    return directory / f"out{SUFFIXES.get(format_name, '')}", options


def create_runner(callback):
    """A runner that calls `callback` once, at the first progress report."""
    callbacks = [callback]
    return Runner(progress_callback=lambda progress: callbacks and callbacks.pop()())


def write_planned(output, source, work_directory, runner=None):
    work_directory.mkdir()
    return output.write(open_source(source), WorkDirectory(work_directory, "job"), runner or Runner())


@contextmanager
def pause_merge(source, output_path, **options):
    """Run a merge that is paused, with its locks held, until the block exits."""
    paused, resumed = threading.Event(), threading.Event()

    def pause_job(progress):
        if progress.done:
            paused.set()
            resumed.wait(60)

    with ThreadPoolExecutor(1) as executor:
        merge = executor.submit(
            export, source, output_path, Runner(progress_callback=pause_job), merge=True, **options
        )
        try:
            assert paused.wait(60)
            yield
        finally:
            resumed.set()
        merge.result()


@pytest.mark.parametrize("format_name", FORMAT_OPTIONS)
def test_file_created_during_run_is_not_replaced(red, tmp_path, format_name):
    output_path, options = get_output(tmp_path, format_name)
    output = plan_export(red, output_path, **options)
    output_path.write_bytes(b"foreign")
    with pytest.raises(OutputError):
        write_planned(output, red, tmp_path / "work")
    assert output_path.read_bytes() == b"foreign"


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("format_name", SUFFIXES)
def test_file_created_just_before_rename_is_not_replaced(
    red, tmp_path, monkeypatch, format_name, has_hard_links
):
    output_path, options = get_output(tmp_path, format_name)

    def reject_link(source, target):
        raise OSError(errno.EPERM, "no hard links")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    with monkeypatch.context() as context:
        context.setattr(os, "fsync", lambda descriptor: output_path.write_bytes(b"foreign"))
        with pytest.raises(OutputError, match="--overwrite"):
            export(red, output_path, **options)
    assert output_path.read_bytes() == b"foreign"
    output_path.unlink()
    export(red, output_path, **options)
    assert list_validation_errors(output_path) == []


def test_file_created_during_directory_commit_survives_rerun(red, tmp_path, monkeypatch):
    foreign_path, fsync = tmp_path / "out/tiles.json", os.fsync
    with monkeypatch.context() as context:
        context.setattr(
            os, "fsync", lambda descriptor: (foreign_path.write_bytes(b"foreign"), fsync(descriptor))
        )
        with pytest.raises(OutputError, match="did not write it"):
            export(red, tmp_path / "out", **XYZ)
    with pytest.raises(OutputError, match="did not write it"):
        export(red, tmp_path / "out", **XYZ)
    assert foreign_path.read_bytes() == b"foreign"


def test_saved_field_does_not_replace_file_created_during_run(tmp_path):
    source, field_path = write_raster(tmp_path / "in.tif", make_hazy_image(128)), tmp_path / "field.tif"

    def create_file(progress):
        if progress.stage == "estimate":
            field_path.write_bytes(b"foreign")

    with pytest.raises(OutputError, match="--overwrite"):
        tsdehaze.dehaze_file(source, tmp_path / "out.tif", save_field=field_path, progress=create_file)
    assert field_path.read_bytes() == b"foreign"


@pytest.mark.parametrize(("name", "suffix"), [("a.tif", ".ovr"), ("a.tif", ".aux.xml"), ("a.gpkg", "-wal")])
def test_sidecar_is_deleted_only_with_overwrite(red, tmp_path, name, suffix):
    output, sidecar = plan_export(red, tmp_path / name), tmp_path / (name + suffix)
    sidecar.write_bytes(b"foreign")
    with pytest.raises(OutputError, match="--overwrite"):
        plan_export(red, tmp_path / name)
    with pytest.raises(OutputError, match="--overwrite"):
        write_planned(output, red, tmp_path / "work")
    assert sidecar.read_bytes() == b"foreign"
    export(red, tmp_path / name, overwrite=True)
    assert not sidecar.exists()


@pytest.mark.parametrize("format_name", [name for name in FORMAT_OPTIONS if name != "cdb"])
def test_output_is_synced_before_it_is_visible(red, tmp_path, monkeypatch, format_name):
    output_path, options = get_output(tmp_path, format_name)
    synced_inodes = set()

    def list_output_inodes():
        paths = (output_path, *output_path.rglob("*"))
        return {path.stat().st_ino for path in paths if path.is_file() and ".tsdehaze" not in path.parts}

    monkeypatch.setattr(
        os,
        "fsync",
        lambda descriptor: synced_inodes.update({os.fstat(descriptor).st_ino} - list_output_inodes()),
    )
    export(red, output_path, **options)
    assert set() < list_output_inodes() <= synced_inodes


@pytest.mark.skipif(sys.platform != "linux", reason="syncfs is Linux only")
@pytest.mark.parametrize("merge", [False, True])
def test_large_store_is_synced_once_before_it_is_finished(red, tmp_path, monkeypatch, merge):
    from tsdehaze.outputs.storage import stores

    output_path, states, sync_file_system = tmp_path / "out", [], files.sync_file_system

    def record_sync(path):
        states.append((len(list(tmp_path.rglob("*.png"))), (output_path / "tiles.json").exists()))
        sync_file_system(path)

    for module in (files, stores):
        monkeypatch.setattr(module, "sync_file_system", record_sync)
    details = export(red, output_path, format="xyz", zoom="12-14", tile_size=64, merge=merge)
    assert states == [(details["tiles"], False)]


@pytest.mark.parametrize("format_name", FORMAT_OPTIONS)
def test_work_directory_on_another_file_system(red, blue, tmp_path, other_device, format_name):
    results = []
    for name, work_root in (("same", tmp_path), ("other", other_device)):
        output_path, options = get_output(tmp_path / name, format_name)
        write_planned(plan_export(red, output_path, **options), red, work_root / "first")
        write_planned(plan_export(blue, output_path, overwrite=True, **options), blue, work_root / "second")
        assert list_validation_errors(output_path) == []
        assert list(output_path.parent.iterdir()) == [output_path]
        results.append(
            read_public_files(output_path) if output_path.is_dir() else read_pixels(output_path).tobytes()
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("format_name", ["cog", "mbtiles", "tiles", "xyz"])
def test_failed_copy_leaves_existing_output(red, blue, tmp_path, other_device, monkeypatch, format_name):
    output_path, options = get_output(tmp_path / "outputs", format_name)
    export(red, output_path, **options)
    expected = read_files(output_path.parent)

    def copy_partially(source, target, **options):
        Path(target).write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy_partially)
    with pytest.raises(OutputError, match="No space"):
        write_planned(plan_export(blue, output_path, overwrite=True, **options), blue, other_device / "work")
    assert read_files(output_path.parent) == expected


@pytest.mark.parametrize(
    ("format_name", "merge"), [*((name, False) for name in FORMAT_OPTIONS), ("xyz", True), ("gpkg", True)]
)
def test_before_commit_failure_prevents_commit(red, tmp_path, format_name, merge):
    output_path, options = get_output(tmp_path, format_name)

    def reject_commit():
        raise InputError("the input changed")

    with pytest.raises(InputError, match="the input changed"):
        export(red, output_path, Runner(before_commit=reject_commit), merge=merge, **options)
    if output_path.is_dir():
        assert "has not finished" in list_validation_errors(output_path)[0]
    else:
        assert not (output_path.exists() and output_path.stat().st_size)


@pytest.mark.parametrize("format_name", ["xyz", "tiles"])
def test_overwrite_fails_while_directory_merge_is_running(red, blue, tmp_path, format_name):
    output_path, options = get_output(tmp_path, format_name)
    for path in (output_path, tmp_path / "expected/out"):
        export(red, path, **XYZ)
    export(blue, tmp_path / "expected/out", merge=True, **XYZ)
    stale_plan = plan_export(red, output_path, overwrite=True, **options)
    with pause_merge(blue, output_path, **XYZ):
        with pytest.raises(OutputError, match="is merging into"):
            plan_export(red, output_path, overwrite=True, **options)
        with pytest.raises(OutputError, match="is merging into"):
            write_planned(stale_plan, red, tmp_path / "work")
    assert read_public_files(output_path) == read_public_files(tmp_path / "expected/out")
    export(red, output_path, overwrite=True, **options)
    assert list_validation_errors(output_path) == []


@pytest.mark.parametrize("name", ["out.mbtiles", "out.gpkg"])
def test_overwrite_waits_for_database_merge_beyond_timeout(red, blue, tmp_path, caplog, monkeypatch, name):
    monkeypatch.setattr("tsdehaze.outputs.storage.locking.LOCK_TIMEOUT_SECONDS", 3)
    export(red, tmp_path / name)
    expected = read_pixels(tmp_path / name)
    with ThreadPoolExecutor(1) as executor:
        with pause_merge(blue, tmp_path / name):
            overwrite = executor.submit(export, red, tmp_path / name, overwrite=True)
            wait_until(lambda: "Waiting for" in caplog.text)
            with pytest.raises(TimeoutError):
                overwrite.result(4 if name == "out.gpkg" else 0)
        overwrite.result()
    assert np.array_equal(read_pixels(tmp_path / name), expected)


def test_waiting_merge_uses_database_that_replaced_locked_one(red, blue, tmp_path, caplog):
    output_path = tmp_path / "out.mbtiles"
    for name in ("out", "replacement", "expected"):
        export(red, tmp_path / f"{name}.mbtiles")
    export(blue, tmp_path / "expected.mbtiles", merge=True)
    with ThreadPoolExecutor(1) as executor:
        with closing(sqlite3.connect(output_path)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            merge = executor.submit(export, blue, output_path, merge=True)
            wait_until(lambda: "Waiting for" in caplog.text, 20)
            (tmp_path / "replacement.mbtiles").replace(output_path)
        merge.result()
    assert np.array_equal(read_pixels(output_path), read_pixels(tmp_path / "expected.mbtiles"))


@pytest.mark.parametrize("name", ["out", "out.mbtiles"])
def test_merge_fails_if_levels_changed_since_planning(red, blue, tmp_path, name):
    options = {"format": "xyz"} if name == "out" else {}
    export(red, tmp_path / name, zoom="8-9", **options)
    merge = plan_export(blue, tmp_path / name, merge=True, **options)
    export(red, tmp_path / name, zoom="6-9", overwrite=True, **options)
    with pytest.raises(OutputError, match="start at 6, not 8"):
        write_planned(merge, blue, tmp_path / "work")


@pytest.mark.parametrize("statement", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN"])
def test_merge_into_locked_database_logs_and_times_out(red, blue, tmp_path, caplog, monkeypatch, statement):
    monkeypatch.setattr("tsdehaze.outputs.storage.locking.LOCK_TIMEOUT_SECONDS", 0)
    output_path = tmp_path / "out.mbtiles"
    export(red, output_path)
    expected = output_path.read_bytes()
    with closing(sqlite3.connect(output_path)) as connection:
        connection.execute(statement)
        connection.execute("SELECT * FROM tiles").fetchall()
        with pytest.raises(OutputError, match="Timed out"):
            export(blue, output_path, merge=True)
    assert f"Waiting for {output_path}" in caplog.text
    assert output_path.read_bytes() == expected


def test_merge_into_locked_directory_logs_and_times_out(red, tmp_path, caplog, monkeypatch):
    from filelock import FileLock

    monkeypatch.setattr("tsdehaze.outputs.storage.locking.LOCK_TIMEOUT_SECONDS", 0)
    export(red, tmp_path / "out", **XYZ)
    with FileLock(tmp_path / "out/.tsdehaze/lock"), pytest.raises(OutputError, match="Timed out"):
        export(red, tmp_path / "out", merge=True, **XYZ)
    assert "Waiting for" in caplog.text


@pytest.mark.parametrize("options", [{}, {"overwrite": True}])
@pytest.mark.parametrize(("lod", "up", "side_length"), [("LC06", 0, 16), ("L02", 0, 1024)])
def test_cdb_with_foreign_imagery_needs_merge(tmp_path, lod, up, side_length, options):
    source, output_path = write_square(tmp_path / "in.tif", RED, 0, 0, pixels=16), tmp_path / "out"
    export(source, output_path, **GREY_CDB)
    write_foreign_tile(get_cdb_tile_path(output_path, lod, up), BLUE, side_length)
    expected = read_files(output_path)
    with pytest.raises(OutputError, match="--merge"):
        plan_export(source, output_path, **GREY_CDB, **options)
    with pytest.raises(OutputError, match="--merge"):
        formats.check_foreign_imagery(output_path, open_source(source).profile, OutputOptions(format="cdb"))
    assert read_files(output_path) == expected


def test_cdb_geocell_with_merged_foreign_pixels_still_needs_merge(tmp_path):
    output_path = tmp_path / "out"
    write_foreign_tile(get_cdb_tile_path(output_path, "LC04"), BLUE, 64)
    export(write_square(tmp_path / "a.tif", RED, 0, 0, pixels=16), output_path, format="cdb", merge=True)
    with pytest.raises(OutputError, match="--merge"):
        plan_export(write_square(tmp_path / "b.tif", RED, 0.5, 0, pixels=16), output_path, **GREY_CDB)
    for _ in range(2):  # another geocell, then over tsdehaze's own tiles
        export(write_square(tmp_path / "c.tif", RED, 1.5, 0, pixels=16), output_path, **GREY_CDB)
    assert list_validation_errors(output_path) == []


def test_cdb_tile_created_during_run_is_not_replaced(tmp_path):
    source, tile_path = (
        write_square(tmp_path / "in.tif", RED, 0, 0, pixels=16),
        get_cdb_tile_path(tmp_path / "out", "LC04"),
    )
    with pytest.raises(OutputError, match="--merge"):
        export(
            source,
            tmp_path / "out",
            create_runner(lambda: write_foreign_tile(tile_path, BLUE, 64)),
            **GREY_CDB,
        )
    assert (read_pixels(tile_path).transpose(1, 2, 0) == BLUE).all()
