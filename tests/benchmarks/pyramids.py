"""One mosaic to tiles. Needs `gdal` (3.11 or later) on the PATH."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import imagecodecs

from tsdehaze.core.runner import get_cpu_count


def compare_with_gdal(bench, job, source, tile_format, coarsest=0, finest=18):
    """GDAL cuts the same levels, with the same codec and quality, and does not dehaze."""
    levels = "--min-zoom", coarsest, "--max-zoom", finest, "--webviewer", "none"
    codec = "--format", tile_format, *(("--co", "QUALITY=85") if tile_format == "jpeg" else ())
    options = "--format", "xyz", "--tile-format", tile_format, "--zoom", f"{coarsest}-{finest}"
    gdal, measurement = bench.measure_commands(
        ("gdal", "raster", "tile", "-q", *levels, *codec, source, bench.output_directory / "xyz"),
        bench.build_run_command(source, *options, out="xyz"),
    )
    bench.print_row(
        job,
        measurement,
        f"{gdal.seconds / measurement.seconds:.2f}x the speed of `gdal raster tile` ({gdal.seconds:.2f} s)",
    )


def bench_xyz(bench):
    compare_with_gdal(bench, "12,288 px to XYZ, JPEG, levels 0 to 18", bench.create_mosaic(), "jpeg")
    compare_with_gdal(bench, "the same, level 18 alone", bench.create_mosaic(), "jpeg", coarsest=18)


def bench_xyz_png(bench):
    compare_with_gdal(bench, "6,144 px to XYZ, PNG, levels 0 to 18", bench.create_mosaic(6144, 6144), "png")


def bench_dds(bench):
    """An airfield, which leaves most of its buckets transparent, and a mosaic that covers most of them."""
    for job, metres in (("0.5 m", 0.5), ("5 m", 5)):
        source = bench.create_mosaic(6144, 6144, metres=metres)
        png, dds = bench.measure_commands(
            *(
                bench.build_run_command(source, "--format", "flightgear", "--tile-format", codec, out=codec)
                for codec in ("png", "dds")
            )
        )
        bench.print_row(
            f"6,144 px at {job} to FlightGear DDS",
            dds,
            f"{dds.seconds / png.seconds:.2f} of the time of PNG ({png.seconds:.2f} s)",
        )


def bench_cdb(bench):
    """The whole job, against encoding the same tiles from memory on all cores."""
    (measurement,) = bench.measure_commands(
        bench.build_run_command(bench.create_mosaic(), "--format", "cdb", "--background", "grey", out="cdb"),
        repeats=1,
    )
    paths, seconds = list(bench.output_directory.rglob("*.jp2")), 0
    encode = partial(imagecodecs.jpeg2k_encode, codecformat="jp2", reversible=True, numthreads=1)
    with ThreadPoolExecutor(get_cpu_count()) as threads:
        for first in range(0, len(paths), 128):
            tiles = list(threads.map(imagecodecs.imread, paths[first : first + 128]))
            started = time.perf_counter()
            list(threads.map(encode, tiles))
            seconds += time.perf_counter() - started
    bench.print_row(
        "12,288 px to a lossless CDB",
        measurement,
        f"{measurement.seconds / seconds:.2f} of the time of JPEG 2000 encoding alone ({seconds:.2f} s)",
    )
