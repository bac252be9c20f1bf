"""The work directory: what it deletes, what it keeps, and which job may resume it."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.rasters import make_hazy_image, read_pixels, write_raster, write_vrt
from tsdehaze import InputError, dehaze_batch, dehaze_file, validate


def make_callback(stage, action):
    """Return a progress callback that calls `action` when the first task of `stage` has finished."""
    return lambda progress: action() if (progress.stage, progress.done) == (stage, 1) else None


def raise_interrupt():
    raise KeyboardInterrupt


def write_wide_image(path, seed=0, **profile):
    return write_raster(
        path,
        np.tile(make_hazy_image(64, 2048, seed), 8),
        tiled=True,
        blockxsize=512,
        blockysize=64,
        **profile,
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
@pytest.mark.parametrize("location", ["symlink", "directory", "work_dir"])
def test_user_files_in_the_work_directory_survive(hazy_file, tmp_path, location):
    directory = tmp_path / ("out.tif.tsdehaze-work" if location == "directory" else "scratch")
    names = ["job.json", "lock", "photos/a.jpg"]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    if location == "symlink":
        (tmp_path / "out.tif.tsdehaze-work").symlink_to(directory)
    options, file_counts = {"work_dir": directory} if location == "work_dir" else {}, []
    callback = make_callback("write", lambda: file_counts.append(len(list(directory.rglob("*")))))
    dehaze_file(hazy_file, tmp_path / "out.tif", progress=callback, **options)
    assert file_counts[0] > 4
    assert {path.read_text() for path in directory.rglob("*") if path.is_file()} == set(names)


def test_work_survives_a_transient_read_failure(tmp_path, dehaze, caplog, monkeypatch):
    monkeypatch.setattr("tsdehaze.raster.io.memory_cache._MEMORY_CACHE_BYTES", 0)
    source = write_wide_image(tmp_path / "in.tif", compress="deflate", interleave="pixel")
    content, status = source.read_bytes(), source.stat()
    with pytest.raises(InputError):
        dehaze_file(
            source,
            tmp_path / "out.tif",
            threads=1,
            progress=make_callback("write", lambda: os.truncate(source, 9000)),
        )
    source.write_bytes(content)
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    with caplog.at_level("INFO", "tsdehaze"):
        dehaze_file(source, tmp_path / "out.tif")
    assert "Resuming" in caplog.text
    assert np.array_equal(read_pixels(tmp_path / "out.tif"), read_pixels(dehaze(source)))


def test_another_input_with_equal_size_and_timestamps_does_not_resume(tmp_path, dehaze, monkeypatch):
    first, second = (write_wide_image(tmp_path / f"{seed}.tif", seed) for seed in (1, 2))
    expected, get_status = read_pixels(dehaze(second)), os.stat
    # ctime cannot be set, so both files report the status of the first.
    monkeypatch.setattr(
        os, "stat", lambda path, **options: get_status(first if str(path) == str(second) else path, **options)
    )
    with pytest.raises(KeyboardInterrupt):
        dehaze_file(first, tmp_path / "out.tif", progress=make_callback("write", raise_interrupt))
    dehaze_file(second, tmp_path / "out.tif")
    assert np.array_equal(read_pixels(tmp_path / "out.tif"), expected)


@pytest.mark.parametrize(
    ("name", "options"), [("out.tif", {}), ("out", {"format": "tiles"}), ("out.mbtiles", {"zoom": 15})]
)
def test_input_rewritten_during_the_run_fails_before_publishing(tmp_path, name, options):
    source, replacement = (
        write_raster(tmp_path / f"{seed}.tif", make_hazy_image(300, seed=seed)) for seed in (1, 2)
    )
    status = source.stat()

    def rewrite_source():
        source.write_bytes(replacement.read_bytes())
        os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))

    with pytest.raises(InputError, match="changed while"):
        dehaze_file(source, tmp_path / name, progress=make_callback("survey", rewrite_source), **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.tif", "2.tif"]


@pytest.mark.parametrize("has_new_sidecar", [False, True])
def test_new_sidecar_of_vrt_source_prevents_resuming(tmp_path, caplog, has_new_sidecar):
    sheet = write_raster(tmp_path / "sheets/a.tif", make_hazy_image(64))
    source = write_vrt(tmp_path / "in.vrt", 64, 64, [(sheet, 0, 0)])
    with pytest.raises(KeyboardInterrupt):
        dehaze_file(source, tmp_path / "out.tif", progress=make_callback("write", raise_interrupt))
    if has_new_sidecar:
        (tmp_path / "sheets/a.tif.aux.xml").write_text("<PAMDataset/>")
    with caplog.at_level("INFO", "tsdehaze"):
        dehaze_file(source, tmp_path / "out.tif")
    assert ("Resuming" in caplog.text) != has_new_sidecar


@pytest.mark.parametrize("output_format", ["cog", "gtiff", "tiles", "xyz", "mbtiles"])
@pytest.mark.parametrize("command", ["run", "batch"])
def test_work_dir_on_another_file_system(tmp_path, command, output_format):
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs /dev/shm on a separate file system")
    source = write_raster(tmp_path / "in/a.tif", make_hazy_image(64))
    suffix = {"cog": ".tif", "gtiff": ".tif", "mbtiles": ".mbtiles"}.get(output_format, "")
    out, entry_counts = tmp_path / f"out{suffix}", []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        work_directory = Path(name)
        progress = make_callback("survey", lambda: entry_counts.append(len(list(work_directory.iterdir()))))
        options = {"format": output_format, "work_dir": work_directory, "progress": progress}
        results = (
            [dehaze_file(source, out, **options)]
            if command == "run"
            else dehaze_batch(source.parent, out, **options)
        )
        assert (entry_counts, list(work_directory.iterdir())) == ([1], [])
    assert [result.status for result in results] == ["done"]
    assert validate(results[0].output).ok
