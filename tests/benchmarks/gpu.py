"""Jobs on a machine with a GPU and many cores. Without a GPU, nothing is measured."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from tests.benchmarks.features import measure_rates
from tests.benchmarks.harness import Measurement, make_scene_tile
from tests.benchmarks.mosaics import LOSSLESS, build_gdal_copy_command
from tsdehaze.core.runner import get_cpu_count
from tsdehaze.nets.devices import is_gpu_usable
from tsdehaze.nets.registry import load_model

_MOSAIC_SIZE = 36864  # large enough to repay starting the GPU


def bench_gpu(bench):
    if not is_gpu_usable():
        print("There is no GPU, so its benchmarks are skipped.", file=sys.stderr)
        return
    source, workers = bench.create_mosaic(_MOSAIC_SIZE, _MOSAIC_SIZE), max(get_cpu_count() // 4, 1)
    jobs = {
        f"{_MOSAIC_SIZE:,} px to a DEFLATE COG": bench.build_run_command(source, device="auto"),
        "`--device cuda`": bench.build_run_command(source, device="cuda"),
        f"`--workers {workers}`": bench.build_run_command(source, "--workers", workers),
    }
    gdal, *runs = bench.measure_commands(build_gdal_copy_command(bench, source, *LOSSLESS), *jobs.values())
    for job, run in zip(jobs, runs, strict=True):
        rate, ratio = _MOSAIC_SIZE**2 / run.seconds / 1e6, gdal.seconds / run.seconds
        bench.print_row(
            job, run, f"{rate:.0f} Mpx/s, {ratio:.2f}x the speed of GDAL's copy ({gdal.seconds:.2f} s)"
        )
    measure_rates(
        bench,
        _MOSAIC_SIZE**2,
        {"`--model msga`": bench.build_run_command(source, "--model", "msga", device="auto")},
    )
    measure_network(bench, load_model("msga", "cuda"))


def measure_network(bench, model, batches=1000):
    """Measure window area per second, transfers included. A job's overlapping windows cover 1.78 times its area."""
    batch = np.stack(np.split(make_scene_tile(0, 0)[:, :512, :1024], 2, axis=2)) / np.float32(255)
    model(batch), model(batch)
    started = time.perf_counter()
    with ThreadPoolExecutor(4) as threads:
        pixels = sum(threads.map(lambda _: model(batch)[:, 0].size, range(batches)))
    run = Measurement(time.perf_counter() - started, psutil.Process().memory_info().rss / 2**20)
    bench.print_row(
        f"the `{model.name}` network alone", run, f"{pixels / run.seconds / 1e6:.0f} Mpx/s of window area"
    )
