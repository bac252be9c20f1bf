"""Every other feature, once."""

import shutil
import sys
from pathlib import Path

from tests.benchmarks.harness import TSDEHAZE
from tests.rasters import make_clear_image, write_raster

RECIPES = Path(__file__).parents[2] / "models"


def measure_rates(bench, pixels, commands):
    for job, command in commands.items():
        (run,) = bench.measure_commands(command, repeats=1)
        bench.print_row(job, run, f"{pixels / run.seconds / 1e6:.3g} Mpx/s")


def bench_formats(bench):
    source = bench.create_mosaic(6144, 6144)
    jobs = {
        "`cog`, 6,144 px": (),
        "`--co COMPRESS=ZSTD`": ("--co", "COMPRESS=ZSTD"),
        "`--dst-crs EPSG:4326`": ("--dst-crs", "EPSG:4326"),
        "`--preview`": ("--preview", bench.output_directory / "page.html"),
        "`--match`": ("--match", source),
        "`--save-field`": ("--save-field", bench.output_directory / "field.tif"),
        "`--workers 2`": ("--workers", 2),
    }
    commands = {job: bench.build_run_command(source, *options) for job, options in jobs.items()}
    for name in ("tiles", "tms", "mbtiles", "gpkg", "ortho4xp", "p3d", "flightgear", "xplane"):
        options = ("--background", "grey") if name == "ortho4xp" else ()
        commands[f"`{name}`"] = bench.build_run_command(source, "--format", name, *options, out=f"out.{name}")
    measure_rates(bench, 6144**2, commands)
    measure_rates(
        bench,
        2048**2,
        {
            "`msfs`, 2,048 px": bench.build_run_command(
                bench.create_mosaic(2048, 2048), "--format", "msfs", out="msfs"
            )
        },
    )


def bench_models(bench):
    for mosaic_size, names in ((4096, ("field", "field-dmrsi", "dcp", "aod", "kcnn")), (1024, ("msga",))):
        source = bench.create_mosaic(mosaic_size, mosaic_size)
        measure_rates(
            bench,
            mosaic_size**2,
            {
                f"`--model {name}`, {mosaic_size:,} px": bench.build_run_command(source, "--model", name)
                for name in names
            },
        )


def bench_commands(bench):
    source, dehazed_path = bench.create_mosaic(), bench.directory / "kept.tif"
    bench.measure_commands(bench.build_run_command(source), repeats=1)
    (bench.output_directory / "out.tif").replace(dehazed_path)
    call = "import rasterio, sys, tsdehaze; tsdehaze.dehaze_array(rasterio.open(sys.argv[1]).read(), resolution=0.5)"
    commands = {
        "`dehaze_array`, 12,288 px, reading included": (sys.executable, "-c", call, source),
        "`inspect`, the same": (TSDEHAZE, "inspect", source),
        "`validate`, its COG": (TSDEHAZE, "validate", dehazed_path, "--quiet"),
        "`synth --mosaic`, the same": (
            TSDEHAZE,
            "synth",
            dehazed_path,
            "--mosaic",
            "smooth",
            "--out",
            bench.output_directory / "hazy.tif",
            "--quiet",
        ),
    }
    measure_rates(bench, 12288**2, commands)


def bench_learning(bench):
    clear, pairs = bench.directory / "clear", bench.directory / "pairs"
    for seed in range(32):
        write_raster(clear / f"{seed}.tif", make_clear_image(512, seed=seed))
    measure_rates(
        bench,
        32 * 512**2,
        {
            "`synth`, 32 tiles of 512 px": (
                TSDEHAZE,
                "synth",
                clear,
                "--out",
                bench.output_directory / "set",
                "--levels",
                1,
                "--test-share",
                0,
                "--quiet",
            )
        },
    )
    shutil.rmtree(pairs, ignore_errors=True)
    (bench.output_directory / "set/train").replace(pairs)
    measure_rates(
        bench, 32 * 512**2, {"`eval`, those pairs": (TSDEHAZE, "eval", pairs, "--model", "field", "--quiet")}
    )
    recipe = (
        RECIPES / "field.toml",
        "--data",
        clear,
        "--out",
        bench.output_directory / "run",
        "--set",
        "steps=50",
        "--device",
        "cpu",
    )
    (run,) = bench.measure_commands((TSDEHAZE, "train", *recipe, "--quiet"), repeats=1)
    bench.print_row("`train models/field.toml`, 50 steps", run)
