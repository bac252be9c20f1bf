"""Timing complete processes in alternation, and generating their inputs."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cv2
import numpy as np
import psutil
import rasterio
from affine import Affine
from rasterio.windows import Window

from tests.rasters import UTM, add_haze, make_clear_image, make_smooth_noise, read_pixels

TSDEHAZE = shutil.which("tsdehaze", path=Path(sys.executable).parent)
DEFLATE = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate", "predictor": 2}
_SCENE_SIZE = 3072


class Measurement(NamedTuple):
    seconds: float
    mebibytes: float


class Benchmark:
    """Generates each input once in `directory`, and prints each measurement as a Markdown table row."""

    def __init__(self, directory, repeats):
        self.directory, self.repeats, self.output_directory = directory, repeats, directory / "out"

    def print_row(self, job, measurement, comparison=""):
        print(
            f"| {job} | {measurement.seconds:.2f} s | {measurement.mebibytes:.0f} MiB | {comparison} |",
            flush=True,
        )

    def measure_commands(self, *commands, repeats=None):
        """Return the median time and the peak memory of each command. They alternate, in an empty directory."""
        rounds = [
            [self._measure_command(command) for command in commands] for _ in range(repeats or self.repeats)
        ]
        return [
            Measurement(median(run.seconds for run in runs), max(run.mebibytes for run in runs))
            for runs in zip(*rounds, strict=True)
        ]

    def _measure_command(self, command):
        shutil.rmtree(self.output_directory, ignore_errors=True)
        self.output_directory.mkdir()
        program = Path(shutil.which(command[0]))
        proj = program.parents[1] / "share/proj"  # conda's GDAL finds it only in an activated environment
        environment = os.environ | (
            {"PROJ_DATA": str(proj)} if program.name.startswith("gdal") and proj.exists() else {}
        )
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=environment)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, _get_peak_memory(process))
            time.sleep(min(0.001 + (time.perf_counter() - started) / 200, 0.05))
        assert process.returncode == 0, command
        return Measurement(time.perf_counter() - started, peak / 2**20)

    def build_run_command(self, source, *options, out="out.tif", device="cpu"):
        return (
            TSDEHAZE,
            "run",
            source,
            "--out",
            self.output_directory / out,
            "--device",
            device,
            "--quiet",
            *options,
        )

    def create_mosaic(
        self, height=12288, width=12288, *, metres=0.5, dtype="uint8", content="hazy", **profile
    ):
        """`content` is for `make_scene_tile`. Types wider than 8 bits get sensor-like noise in their low bits."""
        profile = DEFLATE | profile
        path = self.directory / (
            "-".join(map(str, (height, width, metres, dtype, content, *profile.values()))) + ".tif"
        )
        if path.exists():
            return path
        georeference = {"crs": UTM["crs"], "transform": UTM["transform"] @ Affine.scale(metres / 0.5)}
        shape = {"height": height, "width": width, "count": 3, "dtype": dtype, "photometric": "rgb"}
        with rasterio.open(
            partial := path.with_suffix(".partial"),
            "w",
            "GTiff",
            num_threads="all_cpus",
            bigtiff="if_safer",
            **shape | georeference | profile,
        ) as dataset:
            for top in range(0, height, _SCENE_SIZE):
                for left in range(0, width, _SCENE_SIZE):
                    pixels = make_scene_tile(top, left, content)[
                        : dataset.count, : height - top, : width - left
                    ]
                    if dtype != "uint8":
                        pixels = pixels.astype(dtype) * 16 + np.random.default_rng(0).integers(
                            0, 16, pixels.shape, np.uint8
                        )
                    dataset.write(pixels, window=Window(left, top, pixels.shape[2], pixels.shape[1]))
        return partial.replace(path)


def _get_peak_memory(process):
    status = Path(f"/proc/{process.pid}/status")
    with suppress(OSError, IndexError):  # Linux keeps the true peak; elsewhere it is sampled
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return process.memory_info().rss


@cache
def _load_scenes():
    paths = sorted(Path(os.environ.get("TSDEHAZE_TEST_DATA", "")).glob("scenes/*.tif"))
    if not paths:
        print("TSDEHAZE_TEST_DATA has no scenes, so synthetic imagery is used.", file=sys.stderr)
    return [read_pixels(path)[:, :_SCENE_SIZE, :_SCENE_SIZE] for path in paths] or [
        make_clear_image(_SCENE_SIZE, seed=seed) for seed in range(4)
    ]


@cache
def _make_transmission():
    """At a 32nd of the resolution, for mosaics of up to 49,152 px."""
    return 0.4 + 0.45 * make_smooth_noise(1537, 1537, 48, np.random.default_rng(0))


def make_scene_tile(top, left, content="hazy"):
    """`hazy` and `clear` mirror one scene, which leaves no seamline. `joined` is hazy, and alternates the scenes.

    `dates` is `hazy` with winding seamlines, which divide 12,288 px into 20 acquisitions.
    """
    row, column, scenes = top // _SCENE_SIZE, left // _SCENE_SIZE, _load_scenes()
    if content == "joined":
        scene = scenes[(row + column) % len(scenes)]
    else:
        scene = scenes[0][:, :: (-1) ** row, :: (-1) ** column]
    if content == "clear":
        return scene
    coarse = _make_transmission()[top // 32 % 1536 :, left // 32 % 1536 :][
        : _SCENE_SIZE // 32 + 1, : _SCENE_SIZE // 32 + 1
    ]
    transmission = cv2.warpAffine(coarse, np.diag([32.0, 32, 0])[:2], (_SCENE_SIZE, _SCENE_SIZE))
    if content == "dates":
        rows, columns = np.ogrid[top : top + _SCENE_SIZE, left : left + _SCENE_SIZE]
        date_rows = ((rows + 60 * np.sin(columns / 170)).clip(0, 12287) // 3072).astype(int)
        date_columns = ((columns + 60 * np.sin(rows / 210)).clip(0, 12287) // 2458).astype(int)
        transmission *= np.float32([1, 0.65, 0.8, 0.52])[date_rows % 2 * 2 + date_columns % 2]
    return add_haze(scene, transmission)
