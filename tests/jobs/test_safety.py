"""No data is lost: refusals before the work, and failures during it."""

import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio

from tests.processes import PROGRAM, run_tsdehaze, start_process, wait_until
from tests.rasters import make_hazy_image, read_pixels, write_raster, write_vrt
from tsdehaze import InputError, OptionError, OutputError, dehaze_file
from tsdehaze.outputs.geotiff import assembly
from tsdehaze.outputs.geotiff.file_prefix import can_insert_prefix, insert_prefix
from tsdehaze.raster.io.source import FileSource

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, signals or resource limits")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def set_resource_limit(name, limit):
    import resource

    return {"preexec_fn": lambda: resource.setrlimit(getattr(resource, name), (limit, limit))}


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    """Eight regions."""
    pixels = np.tile(make_hazy_image(600, 2048), 8)
    return write_raster(
        tmp_path_factory.mktemp("mosaic") / "mosaic.tif", pixels, tiled=True, compress="zstd", zstd_level=1
    )


def test_existing_output_needs_overwrite_which_removes_stale_sidecars(hazy_file, tmp_path):
    for suffix in ("", ".ovr", ".msk", ".aux.xml"):
        (tmp_path / f"out.tif{suffix}").write_text("old")
    with pytest.raises(OutputError, match="--overwrite"):
        dehaze_file(hazy_file, tmp_path / "out.tif")
    assert (tmp_path / "out.tif").read_text() == "old"
    dehaze_file(hazy_file, tmp_path / "out.tif", overwrite=True)
    assert list_names(tmp_path) == ["hazy.tif", "out.tif"]


@requires_posix
@pytest.mark.parametrize("target", ["out", "save_field", "report", "preview"])
def test_no_output_replaces_an_input(hazy_file, tmp_path, target):
    original = hazy_file.read_bytes()
    (tmp_path / "soft.tif").symlink_to(hazy_file)
    os.link(hazy_file, tmp_path / "hard.tif")
    inner = write_vrt(tmp_path / "inner.vrt", 600, 700, [(hazy_file, 0, 0)])
    outer = write_vrt(tmp_path / "outer.vrt", 600, 700, [(inner, 0, 0)])
    for source in (hazy_file, inner, outer):
        for name in ("hazy.tif", "soft.tif", "hard.tif"):
            with pytest.raises(OutputError, match=r"would replace the input|a raster's name"):
                dehaze_file(source, **{"out": tmp_path / "out.tif", target: tmp_path / name}, overwrite=True)
    assert hazy_file.read_bytes() == original


def test_sheet_directory_is_not_replaced_when_it_is_the_input(hazy_file, tmp_path):
    dehaze_file(hazy_file, tmp_path, format="tiles")
    with pytest.raises(OutputError, match="would replace the input"):
        dehaze_file(tmp_path / "mosaic.vrt", tmp_path, format="tiles", overwrite=True)
    dehaze_file(hazy_file, tmp_path, format="tiles", overwrite=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": "none/out.tif"}, OutputError, "no directory"),
        ({"out": "https://127.0.0.1/out.tif"}, OptionError, "upload"),
        ({"save_field": "out.tif"}, OptionError, "different"),
        ({"strength": 1.6}, OptionError, "--strength"),
        ({"strength": float("nan")}, OptionError, "--strength"),
        ({"tile": 100}, OptionError, "--tile"),
        ({"overlap": 512}, OptionError, "--overlap"),
        ({"bands": (1, 1, 2)}, OptionError, "--bands"),
        ({"range": (5, 5)}, OptionError, "--range"),
        ({"nodata": -1}, InputError, "cannot hold"),
        ({"co": {"COMPRES": "JPEG"}}, OptionError, "COMPRES "),
        ({"model": "dcp", "save_field": "field.tif"}, OptionError, "no haze field"),
        ({"protect": "none.json"}, InputError, "does not exist"),
    ],
)
def test_invalid_options_are_refused_before_any_work(
    hazy_file, tmp_path, monkeypatch, options, error, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(FileSource, "read")
    with pytest.raises(error, match=message):
        dehaze_file(hazy_file, **{"out": "out.tif", **options})
    assert list_names(tmp_path) == ["hazy.tif"]


def test_insufficient_disk_space_is_refused_before_any_work(hazy_file, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(OutputError, match=r"100\.0 kB free"):
        dehaze_file(hazy_file, tmp_path / "out.tif")
    assert list_names(tmp_path) == ["hazy.tif"]


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("plain.tif", {}),
        ("packed.tif", {"compress": "deflate", "tiled": True}),
        ("cog.tif", {"driver": "COG", "compress": "jpeg"}),
        ("photo.jpg", {"driver": "JPEG"}),
        ("image.png", {"driver": "PNG"}),
        ("wavelets.jp2", {"driver": "JP2OpenJPEG"}),
    ],
)
def test_truncated_input_is_named_and_existing_output_is_kept(tmp_path, name, profile):
    source = write_raster(tmp_path / "in" / name, make_hazy_image(600), **profile)
    os.truncate(source, source.stat().st_size * 2 // 3)
    (tmp_path / "out.tif").write_text("old")
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        dehaze_file(source, tmp_path / "out.tif", overwrite=True)
    assert list_names(tmp_path) == ["in", "out.tif"]
    assert (tmp_path / "out.tif").read_text() == "old"


def test_vrt_with_missing_source_raises(hazy_file, tmp_path):
    missing_path = write_raster(tmp_path / "lost.tif", make_hazy_image(50))
    mosaic = write_vrt(tmp_path / "mosaic.vrt", 600, 750, [(hazy_file, 0, 0), (missing_path, 0, 700)])
    missing_path.unlink()
    with pytest.raises(InputError, match=r"lost\.tif"):
        dehaze_file(mosaic, tmp_path / "out.tif")


@requires_posix
@pytest.mark.parametrize("limit", [200_000, 5_000_000], ids=["in a region", "in the assembly"])
def test_full_disk_keeps_existing_output_and_rerun_finishes(mosaic, tmp_path, limit):
    (tmp_path / "out.tif").write_text("old")
    command = "run", mosaic, "--out", tmp_path / "out.tif", "--overwrite", "-q"
    failed = run_tsdehaze(*command, **set_resource_limit("RLIMIT_FSIZE", limit))
    assert failed.returncode == 1
    assert failed.stderr.count("\n") == 1
    assert "cannot be written" in failed.stderr
    assert (tmp_path / "out.tif").read_text() == "old"
    assert list_names(tmp_path) == ["out.tif", "out.tif.tsdehaze-work"]
    assert run_tsdehaze(*command).returncode == 0
    assert list_names(tmp_path) == ["out.tif"]


@requires_posix
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_stopped_run_resumes_without_rewriting_regions(mosaic, tmp_path, monkeypatch, signal_name):
    out = tmp_path / "out.tif"
    out.write_text("old")
    process_options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start_process(
        *PROGRAM, "run", mosaic, "--out", out, "--overwrite", "--threads", 1, **process_options
    ) as process:
        wait_until(lambda: len(list(tmp_path.glob("*/*/sizes*"))) >= 2)
        process.send_signal(getattr(signal, signal_name))
        assert process.wait() == {"SIGINT": 130, "SIGKILL": -9}[signal_name]
    assert out.read_text() == "old"
    assert list_names(tmp_path) == ["out.tif", "out.tif.tsdehaze-work"]
    finished_count, rects, original = len(list(tmp_path.glob("*/*/sizes*"))), [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda source, rect: rects.append(rect) or original(source, rect))
    dehaze_file(mosaic, out, overwrite=True)
    assert len(rects) == 8 - finished_count
    dehaze_file(mosaic, tmp_path / "again.tif")
    assert out.read_bytes() == (tmp_path / "again.tif").read_bytes()


@pytest.fixture(scope="module")
def tall_raster(tmp_path_factory):
    """Four rows of regions. Return the input and the bytes of its output."""
    directory = tmp_path_factory.mktemp("tall")
    source = write_raster(directory / "tall.tif", np.tile(make_hazy_image(1000, 600), (7, 1)), tiled=True)
    dehaze_file(source, directory / "out.tif")
    return source, (directory / "out.tif").read_bytes()


def resume_and_count_reads(source, output, monkeypatch):
    rects, original = [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda source, rect: rects.append(rect) or original(source, rect))
    dehaze_file(source, output)
    return len(rects)


@pytest.mark.parametrize(("is_corrupt", "rewritten_region_count"), [(False, 0), (True, 2)])
def test_interrupted_assembly_resumes_unless_its_file_is_corrupt(
    tall_raster, tmp_path, monkeypatch, is_corrupt, rewritten_region_count
):
    def raise_interrupt(progress):
        if (progress.stage, progress.done) == ("assemble", 8):
            raise KeyboardInterrupt

    source, expected = tall_raster
    monkeypatch.setattr(assembly, "can_insert_prefix", lambda directory: False)
    with pytest.raises(KeyboardInterrupt):
        dehaze_file(source, tmp_path / "out.tif", progress=raise_interrupt)
    assert len(list(tmp_path.glob("*/*/tiles*"))) == 2
    with next(tmp_path.glob("*/*/output.partial")).open("r+b") as partial:
        partial.seek(-100_000 * is_corrupt, os.SEEK_END)
        partial.write(bytes(4096))
    assert resume_and_count_reads(source, tmp_path / "out.tif", monkeypatch) == rewritten_region_count
    assert (tmp_path / "out.tif").read_bytes() == expected


@pytest.mark.parametrize("is_inserted", [False, True])
def test_run_that_stops_at_the_insertion_of_the_prefix_resumes(
    tall_raster, tmp_path, monkeypatch, is_inserted
):
    def raise_interrupt(descriptor, size):
        if is_inserted:
            insert_prefix(descriptor, size)
        raise KeyboardInterrupt

    if not can_insert_prefix(tmp_path):
        pytest.skip("needs a file system that inserts ranges")
    source, expected = tall_raster
    with monkeypatch.context() as patch:
        patch.setattr(assembly, "insert_prefix", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            dehaze_file(source, tmp_path / "out.tif")
    assert len(list(tmp_path.glob("*/*/tiles*"))) == 1
    assert resume_and_count_reads(source, tmp_path / "out.tif", monkeypatch) == 0
    assert (tmp_path / "out.tif").read_bytes() == expected


def test_work_from_other_settings_is_not_resumed(mosaic, tmp_path):
    def raise_interrupt(progress):
        if progress.stage == "write" and progress.done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dehaze_file(mosaic, tmp_path / "out.tif", progress=raise_interrupt)
    dehaze_file(mosaic, tmp_path / "out.tif", strength=0)
    assert (read_pixels(tmp_path / "out.tif") == read_pixels(mosaic)).all()


@requires_linux
@pytest.mark.parametrize(
    ("height", "width", "count", "message"),
    [
        (2_000_000_000, 2_000_000_000, 3, "px a side"),
        (10**7, 10**7, 3, "px in all"),
        (9, 9, 5000, "limit of 512"),
    ],
)
def test_oversized_header_is_refused_within_resource_limits(tmp_path, height, width, count, message):
    source = write_vrt(tmp_path / "huge.vrt", height, width, count=count)
    for process_options in (set_resource_limit("RLIMIT_DATA", 2**30), set_resource_limit("RLIMIT_CPU", 10)):
        process = run_tsdehaze("run", source, "--out", tmp_path / "out.tif", **process_options)
        assert (process.returncode, message in process.stderr) == (1, True)


def test_tags_record_the_job_and_second_pass_warns(hazy_file, dehaze, tmp_path):
    output = dehaze(hazy_file, strength=0.5)
    with rasterio.open(output) as dataset:
        tags = dataset.tags()
    assert json.loads(tags["TSDEHAZE_SETTINGS"])["strength"] == 0.5
    assert len(tags["TSDEHAZE_WEIGHTS"]) == 16
    (warning,) = dehaze_file(output, tmp_path / "twice.tif").warnings
    assert f"already been dehazed, by tsdehaze {tags['TSDEHAZE_VERSION']}" in warning


def test_report_replaces_only_a_report(hazy_file, dehaze, tmp_path):
    for _ in range(2):
        output = dehaze(hazy_file, report=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    (entry,) = report["files"]
    assert (report["version"], entry["status"], entry["output"]) == (1, "done", str(output))
    assert 0.25 < entry["haze"] < 0.55
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(OutputError, match="--overwrite"):
        dehaze(hazy_file, report=tmp_path / "notes.json")


def test_failed_run_replaces_previous_report(hazy_file, tmp_path):
    dehaze_file(hazy_file, tmp_path / "out.tif", report=tmp_path / "report.json")
    with pytest.raises(OutputError):
        dehaze_file(hazy_file, tmp_path / "out.tif", report=tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["counts"] == {"failed": 1}


def test_source_of_match_vrt_is_not_replaced(hazy_file, tmp_path):
    base = write_raster(tmp_path / "base.tif", make_hazy_image(600, 700))
    with pytest.raises(OutputError, match="would replace the input"):
        dehaze_file(
            hazy_file, base, match=write_vrt(tmp_path / "base.vrt", 600, 700, [(base, 0, 0)]), overwrite=True
        )


def test_foreign_database_is_not_overwritten(hazy_file, tmp_path):
    with closing(sqlite3.connect(tmp_path / "project.gpkg")) as database:
        database.execute("CREATE TABLE airports (name)")
    with pytest.raises(OutputError, match="left alone"):
        dehaze_file(hazy_file, tmp_path / "project.gpkg", overwrite=True)
