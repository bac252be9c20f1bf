"""One mosaic to a COG. Needs `gdal_translate` on the PATH."""

import subprocess
import sys
import time

from tests.benchmarks.harness import TSDEHAZE
from tests.rasters import write_vrt

LOSSLESS = "COMPRESS=DEFLATE", "PREDICTOR=2"


def build_gdal_copy_command(bench, source, *creation):
    options = [argument for option in (*creation, "NUM_THREADS=ALL_CPUS") for argument in ("-co", option)]
    return "gdal_translate", "-q", "-of", "COG", *options, source, bench.output_directory / "out.tif"


def compare_with_gdal(bench, job, source, *creation, device="cpu"):
    options = ("--co", *creation) if creation else ()
    gdal, measurement = bench.measure_commands(
        build_gdal_copy_command(bench, source, *creation or LOSSLESS),
        bench.build_run_command(source, *options, device=device),
    )
    bench.print_row(
        job,
        measurement,
        f"{gdal.seconds / measurement.seconds:.2f}x the speed of GDAL's copy ({gdal.seconds:.2f} s)",
    )


def bench_deflate(bench):
    for content, job in (("joined", "16 scenes joined"), ("hazy", "one scene"), ("clear", "one clear scene")):
        source = bench.create_mosaic(content=content)
        default, undetected, copy, fast_copy = bench.measure_commands(
            bench.build_run_command(source),
            bench.build_run_command(source, "--seamlines", "none"),
            build_gdal_copy_command(bench, source, *LOSSLESS),
            build_gdal_copy_command(bench, source, *LOSSLESS, "LEVEL=1"),
        )
        for name, run in ((f"12,288 px of {job}", default), ("the same with `--seamlines none`", undetected)):
            bench.print_row(
                name,
                run,
                f"{copy.seconds / run.seconds:.2f}x the speed of GDAL's copy ({copy.seconds:.2f} s); "
                f"{fast_copy.seconds / run.seconds:.2f}x at `LEVEL=1`",
            )


def bench_grey(bench):
    compare_with_gdal(bench, "grey", bench.create_mosaic(count=1, photometric="minisblack"))


def bench_size(bench):
    """Dehazed pixels compress less well than hazy ones, so both writers are given the same ones."""
    (measurement,) = bench.measure_commands(bench.build_run_command(bench.create_mosaic()), repeats=1)
    dehazed = (bench.output_directory / "out.tif").replace(bench.directory / "dehazed.tif")
    bench.measure_commands(build_gdal_copy_command(bench, dehazed, *LOSSLESS), repeats=1)
    excess = dehazed.stat().st_size / (bench.output_directory / "out.tif").stat().st_size - 1
    bench.print_row("the size of that COG", measurement, f"{excess:+.1%} on GDAL's COG of the same pixels")


def bench_satellite(bench):
    compare_with_gdal(bench, "the same at 10 m", bench.create_mosaic(metres=10))


def bench_jpeg(bench):
    compare_with_gdal(bench, "to a JPEG COG", bench.create_mosaic(), "COMPRESS=JPEG")
    source = bench.create_mosaic(compress="jpeg", photometric="ycbcr", predictor=1)
    compare_with_gdal(bench, "a JPEG mosaic to a JPEG COG", source, "COMPRESS=JPEG")


def bench_start(bench):
    torch, small, usage = bench.measure_commands(
        (sys.executable, "-c", "import torch"),
        bench.build_run_command(bench.create_mosaic(1024, 1024)),
        (TSDEHAZE, "--help"),
        repeats=5,
    )
    for job, run in (("one 1,024 px file", small), ("`--help`", usage)):
        bench.print_row(
            job,
            run,
            f"{run.seconds / torch.seconds:.2f} of the time of `import torch` ({torch.seconds:.2f} s)",
        )


_TIMED_JOB = """
import sys, time, tsdehaze
seconds = [0]
def record_stage(progress):
    if progress.stage != "assemble" and progress.total > 1 and progress.done in (0, progress.total):
        seconds[0] += time.perf_counter() * (1 if progress.done else -1)
tsdehaze.dehaze_file(sys.argv[1], sys.argv[2], device="cpu", progress=record_stage)
print(seconds[0])
"""


def bench_serial(bench):
    """The time of the whole process outside the stages that run on all threads."""
    for size in (12288, 38912):
        source, output = bench.create_mosaic(size, size), bench.directory / "serial.tif"
        started = time.perf_counter()
        parallel_seconds = float(subprocess.check_output([sys.executable, "-c", _TIMED_JOB, source, output]))
        seconds = time.perf_counter() - started
        output.unlink()
        comparison = f"{1 - parallel_seconds / seconds:.0%} on one thread"
        print(f"| {size:,} px through `dehaze_file` | {seconds:.2f} s | | {comparison} |", flush=True)


def bench_large(bench):
    small, large = bench.measure_commands(
        bench.build_run_command(bench.create_mosaic()),
        bench.build_run_command(bench.create_mosaic(38912, 38912)),
    )
    size = (bench.output_directory / "out.tif").stat().st_size
    rate = (38912 / 12288) ** 2 * small.seconds / large.seconds
    bench.print_row(
        f"ten times the area ({size / 2**30:.1f} GiB)",
        large,
        f"{rate:.2f} of the rate at 12,288 px",
    )


def bench_inputs(bench):
    sheet = bench.create_mosaic(2048, 12288)
    sources = {
        "one-row strips": (bench.create_mosaic(tiled=False, blockysize=1), 1),
        "16 bits": (bench.create_mosaic(dtype="uint16"), 2),
        "float32, 6,144 px": (bench.create_mosaic(6144, 6144, dtype="float32", predictor=3), 1),
        "with nodata": (bench.create_mosaic(nodata=0), 1),
        "a VRT of 245,760 x 2,048 px": (
            write_vrt(
                bench.directory / "wide.vrt", 2048, 245_760, [(sheet, 0, 12288 * n) for n in range(20)]
            ),
            10 / 3,
        ),
        "one-row strips of 73,728 x 2,048 px": (
            bench.create_mosaic(2048, 73728, tiled=False, blockysize=1),
            1,
        ),
    }
    tiled, *runs = bench.measure_commands(
        bench.build_run_command(bench.create_mosaic()),
        *(bench.build_run_command(source) for source, _ in sources.values()),
    )
    for (job, (_, size)), run in zip(sources.items(), runs, strict=True):
        bench.print_row(
            job, run, f"{run.seconds / size / tiled.seconds:.2f} of the tiled 8-bit time per byte"
        )
