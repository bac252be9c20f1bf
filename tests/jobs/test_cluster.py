"""Real processes: a Dask scheduler and its workers on loopback, and batches that are killed."""

import json
import operator
import random
import socket
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import psutil
import pytest

from tests.processes import PROGRAM, run_tsdehaze, start_process, wait_until
from tests.rasters import make_hazy_image, make_offset_profile, read_pixels, write_raster
from tsdehaze import TsdehazeError, dehaze_batch, dehaze_file
from tsdehaze.core.runner import get_cpu_count, ignore_progress
from tsdehaze.pipeline import cluster
from tsdehaze.settings.job import Settings

LOOPBACK = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    """Twelve regions, and their result from a single process."""
    directory = tmp_path_factory.mktemp("mosaic")
    path = write_raster(directory / "mosaic.tif", np.tile(make_hazy_image(520, 2048), 12), tiled=True)
    dehaze_file(path, directory / "expected.tif")
    return path, (directory / "expected.tif").read_bytes()


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Sixteen adjacent sheets of two acquisitions and forty isolated ones, and their results from a single process."""
    directory, hazy = tmp_path_factory.mktemp("archive"), make_hazy_image(1200)
    for index in range(56):
        top, left = index // 4 % 4 * 300, index % 4 * 300
        pixels = (hazy[:, top : top + 300, left : left + 300] * (0.8 if top else 1)).astype(np.uint8)
        write_raster(
            directory / f"in/{index}.tif",
            pixels,
            **make_offset_profile(top, left + 90_000 * max(index - 15, 0)),
        )
    dehaze_batch(directory / "in", directory / "expected")
    return directory / "in", read_outputs(directory / "expected")


def read_outputs(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.tif")}


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """The address of a cluster, and its three workers."""
    directory = tmp_path_factory.mktemp("cluster")
    dask, file = (sys.executable, "-m", "dask"), directory / "scheduler.json"
    with ExitStack() as stack:
        stack.enter_context(
            start_process(*dask, "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file, cwd=directory)
        )
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        worker = *dask, "worker", address, *LOOPBACK, "--no-nanny", "--nthreads", 1
        workers = [stack.enter_context(start_process(*worker, cwd=directory)) for _ in range(3)]
        wait_until(
            lambda: all(
                any(connection.raddr for connection in worker.net_connections()) for worker in workers
            )
        )
        yield address, workers


def test_local_cluster_writes_identical_files_and_listens_only_on_loopback(archive, tmp_path):
    addresses = set()

    def record_addresses(progress):
        for process in (
            (psutil.Process(), *psutil.Process().children(recursive=True)) if not progress.done else ()
        ):
            with suppress(psutil.NoSuchProcess):
                addresses.update(connection.laddr.ip for connection in process.net_connections())

    results = dehaze_batch(archive[0], tmp_path, workers=2, progress=record_addresses)
    assert {result.status for result in results} == {"done"}
    assert read_outputs(tmp_path) == archive[1]
    assert addresses == {"127.0.0.1"}


def test_local_cluster_exits_with_empty_stderr(archive, tmp_path):
    finished = run_tsdehaze("batch", archive[0], "--out", tmp_path, "--workers", 2, "--quiet")
    assert (finished.returncode, finished.stderr) == (0, "")


def test_task_cpu_count_equals_worker_thread_count(scheduler):
    with cluster.open_runner(Settings(scheduler=scheduler[0]), ignore_progress) as runner:
        assert runner.map("count", operator.call, [get_cpu_count]) == [1]


def test_job_survives_killed_client_and_killed_worker(mosaic, scheduler, tmp_path):
    address, workers = scheduler
    with start_process(
        *PROGRAM,
        "run",
        mosaic[0].name,
        "--out",
        tmp_path / "out.tif",
        "--scheduler",
        address,
        cwd=mosaic[0].parent,
    ):
        wait_until(lambda: any(tmp_path.glob("*/*/sizes*")))
    assert not (tmp_path / "out.tif").exists()
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/sizes*")}
    unchanged_flags = []

    def kill_worker(progress):
        if (progress.stage, progress.done) == ("write", 1):
            workers[0].kill()
        if progress.stage == "overviews":
            unchanged_flags.append(finished == {path: path.stat().st_mtime_ns for path in finished})

    dehaze_file(mosaic[0], tmp_path / "out.tif", scheduler=address, progress=kill_worker)
    assert workers[0].wait() != 0
    assert set(unchanged_flags) == {True}
    assert (tmp_path / "out.tif").read_bytes() == mosaic[1]


def test_cluster_writes_pyramid_and_preview(hazy_file, scheduler, tmp_path):
    dehaze_file(hazy_file, tmp_path / "local", format="xyz")
    dehaze_file(
        hazy_file, tmp_path / "cluster", format="xyz", scheduler=scheduler[0], preview=tmp_path / "page.html"
    )
    tiles = list((tmp_path / "local").glob("*/*/*.png"))
    assert len(tiles) > 20
    for tile in tiles:
        assert (
            read_pixels(tile) == read_pixels(tmp_path / "cluster" / tile.relative_to(tmp_path / "local"))
        ).all()


def test_unreachable_scheduler_error_names_its_address(hazy_file, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(TsdehazeError, match=f"scheduler at {address}"):
            dehaze_file(hazy_file, tmp_path / "out.tif", scheduler=address)


def is_working_or_finished(process):
    with suppress(psutil.Error):  # it may end at any moment
        if any("tsdehaze-work" in file.path for file in process.open_files()):
            return True
    return process.poll() is not None


def test_twenty_kills_leave_no_corrupt_or_missing_output(archive, tmp_path):
    source, expected = archive
    rng, kill_count, round_count = random.Random(0), 0, 0
    while kill_count < 20:
        out = tmp_path / str(round_count := round_count + 1)
        while kill_count < 20 and read_outputs(out) != expected:
            start_ns = time.time_ns()
            with start_process(*PROGRAM, "batch", source, "--out", out) as process:
                wait_until(partial(is_working_or_finished, process))
                time.sleep(rng.uniform(0, 0.3) * min((time.time_ns() - start_ns) / 1e9, 2))
                kill_count += process.poll() is None
            assert read_outputs(out).items() <= expected.items()
        assert run_tsdehaze("batch", source, "--out", out).returncode == 0
        assert read_outputs(out) == expected
        assert {path.name for path in out.iterdir()} == {*expected, ".tsdehaze-batch"}


def test_adaptive_cluster_starts_workers_and_uses_all_threads():
    from distributed import LocalCluster

    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(
        n_workers=0, threads_per_worker=80, processes=False, protocol="tcp", **options
    ) as adaptive:
        adaptive.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1000)
        with cluster.open_runner(Settings(scheduler=adaptive.scheduler_address), ignore_progress) as runner:
            assert runner.map("stage", abs, [-1, -2]) == [1, 2]
            assert runner.count_workers() == 80
