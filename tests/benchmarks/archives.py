"""Batches."""

import shutil
import struct

from tests.benchmarks.harness import DEFLATE, TSDEHAZE, make_scene_tile
from tests.rasters import make_hazy_image, make_offset_profile, write_raster


def prepare_batch_command(bench, name, gap):
    """1,000 sheets of 1,024 px, `gap` pixels apart."""
    directory = bench.directory / name
    if not directory.exists():
        for index in range(1000):
            top, left = index // 9 // 11 * 3072, index // 9 % 11 * 3072
            if index % 9 == 0:
                scene = make_scene_tile(top, left)
            row, column = (1024 * position for position in divmod(index % 9, 3))
            georeference = make_offset_profile(
                *((edge * (1024 + gap)) // 1024 for edge in (top + row, left + column))
            )
            write_raster(
                directory / f"{index}.tif",
                scene[:, row : row + 1024, column : column + 1024],
                **DEFLATE,
                **georeference,
            )
    options = "--device", "cpu", "--seamlines", "none", "--quiet"
    return TSDEHAZE, "batch", directory, "--out", bench.output_directory, *options


def bench_batch(bench):
    (mosaic,) = bench.measure_commands(bench.build_run_command(bench.create_mosaic()))
    for job, gap in (("adjoin", 0), ("lie apart", 500)):
        (run,) = bench.measure_commands(prepare_batch_command(bench, f"sheets{gap}", gap), repeats=1)
        rate = 1000 / 144 * mosaic.seconds / run.seconds
        bench.print_row(f"1,000 sheets of 1,024 px that {job}", run, f"{rate:.2f} of the rate of one mosaic")


def bench_rerun(bench):
    """The copies have another path and new timestamps, as after a checkout."""
    first, second = bench.directory / "first-checkout", bench.directory / "second-checkout"
    program, _, sheets, _, _, *options = prepare_batch_command(bench, "sheets0", 0)
    try:
        shutil.copytree(sheets, first / "in")
        (run,) = bench.measure_commands(
            (program, "batch", first / "in", "--out", first / "out", *options), repeats=1
        )
        shutil.copytree(first, second, copy_function=shutil.copyfile)
        for job in ("a rerun on a fresh copy of 1,000 sheets and their outputs", "a second rerun"):
            command = program, "batch", second / "in", "--out", second / "out", *options
            (rerun,) = bench.measure_commands(command, repeats=1)
            bench.print_row(
                job, rerun, f"{rerun.seconds / run.seconds:.3f} of the first run ({run.seconds:.0f} s)"
            )
    finally:
        for directory in (first, second):
            shutil.rmtree(directory, ignore_errors=True)


def bench_planning(bench):
    directory = bench.directory / "many"
    if not directory.exists():
        shape = {"tiled": True, "sparse_ok": True}
        template = write_raster(
            bench.directory / "template.tif", 0 * make_hazy_image(1024), **shape
        ).read_bytes()
        corner = struct.pack("<2d", 500_000, 5_500_000)
        for row in range(250):
            (directory / str(row)).mkdir(parents=True)
            for column in range(400):
                shifted_corner = struct.pack("<2d", 500_000 + 512 * column, 5_500_000 - 512 * row)
                (directory / f"{row}/{column}.tif").write_bytes(template.replace(corner, shifted_corner))
    (run,) = bench.measure_commands(
        (TSDEHAZE, "batch", directory, "--out", bench.output_directory, "--dry-run"), repeats=1
    )
    bench.print_row("planning 100,000 adjoining sheets (`--dry-run`)", run)
