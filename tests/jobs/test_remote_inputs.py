"""Inputs over HTTP: secrets, retries, timeouts and resuming. Jobs run in a subprocess, as GDAL may hold the GIL."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.http_server import STALL, serve_directory
from tests.processes import PROGRAM, run_tsdehaze, start_process
from tests.rasters import make_hazy_image, read_pixels, write_raster, write_vrt

SECRETS = ("hunter2", "SIGNATURE")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.01")
    write_raster(tmp_path / "www/a.tif", make_hazy_image(600), driver="COG")
    with serve_directory(tmp_path / "www") as http_server:
        http_server.url = f"http://alice:hunter2@{http_server.address}/a.tif?expires=1&sig=SIGNATURE"
        yield http_server


def assert_no_secrets(directory, *processes):
    contents = [(process.stdout + process.stderr).encode() for process in processes]
    contents += [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    assert not [secret for secret in SECRETS for content in contents if secret.encode() in content]


@pytest.mark.parametrize("command", ["run", "batch", "inspect"])
def test_url_secrets_are_redacted(server, tmp_path, command):
    out, missing_url = tmp_path / "out", server.url.replace("a.tif", "missing.tif")
    out.mkdir()
    (tmp_path / "urls.txt").write_text(f"{server.url}\n{missing_url}\n")
    documents = "--report", out / "report.json", "--preview", out / "page.html"
    arguments, expected_status = {
        "run": ((server.url, "--out", out / "a.tif", "--match", server.url, *documents), 0),
        "batch": ((tmp_path / "urls.txt", "--out", out, *documents), 1),
        "inspect": ((server.url, missing_url, "--json"), 1),
    }[command]
    process = run_tsdehaze(command, *arguments, "-v")
    assert process.returncode == expected_status, process.stderr
    assert_no_secrets(out, process)


def test_secrets_of_a_vrt_source_are_redacted_from_tracebacks(server, tmp_path):
    source = write_vrt(tmp_path / "a.vrt", 600, 600, [(tmp_path / "www/a.tif", 0, 0)])
    escaped_url = server.url.replace("&", "&amp;")
    source.write_text(source.read_text().replace(str(tmp_path / "www/a.tif"), f"/vsicurl/{escaped_url}"))
    server.select_failure = lambda offset: 403 if offset else None
    script = (
        "import logging, sys, tsdehaze; logging.basicConfig(level=20); tsdehaze.dehaze_file(*sys.argv[1:])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, source, tmp_path / "a.tif"], capture_output=True, text=True
    )
    assert "cannot be read" in process.stderr
    assert_no_secrets(tmp_path / "www", process)


def test_transient_server_errors_are_retried(server, tmp_path, dehaze):
    failures = [503, 503, 503, None, None, None, 503, 500, 503]
    server.select_failure = lambda offset: failures.pop(0) if failures else None
    assert run_tsdehaze("run", server.url, "--out", tmp_path / "a.tif").returncode == 0
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), read_pixels(dehaze(tmp_path / "www/a.tif")))


def test_persistent_error_names_http_status_and_renewed_url_resumes(server, tmp_path):
    path = write_raster(
        tmp_path / "www/a.tif", np.tile(make_hazy_image(300, 2048), 4), driver="COG", interleave="pixel"
    )
    size = path.stat().st_size
    server.select_failure = lambda offset: 500 if offset > size * 0.7 else None
    failed = run_tsdehaze("run", server.url, "--out", tmp_path / "a.tif", "--threads", 1)
    assert (failed.returncode, "HTTP status 500" in failed.stderr) == (1, True)
    server.select_failure = lambda offset: None
    resumed = run_tsdehaze("run", server.url.replace("SIGNATURE", "RENEWED"), "--out", tmp_path / "a.tif")
    assert (resumed.returncode, "Resuming" in resumed.stderr) == (0, True)


def test_stalled_server_times_out(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "1")
    server.select_failure = lambda offset: STALL
    process = run_tsdehaze("run", server.url, "--out", tmp_path / "a.tif")
    assert (process.returncode, "too slow" in process.stderr) == (1, True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_ends_a_stalled_read(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "600")
    server.select_failure = lambda offset: STALL
    command = *PROGRAM, "run", server.url, "--out", tmp_path / "a.tif"
    with start_process(*command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        assert server.has_stalled.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(45) == 130
