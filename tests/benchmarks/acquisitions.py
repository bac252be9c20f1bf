"""Many dates, in one file and as separate inputs."""

import shutil
import sys

import numpy as np
import rasterio
from rasterio.windows import Window

from tests.benchmarks.harness import DEFLATE
from tests.benchmarks.mosaics import LOSSLESS
from tests.rasters import make_offset_profile, write_raster

_GRID_SIZE, _SHEET_SIZE = 4, 3072


def create_dates(bench, overlap):
    """Cut the main mosaic into 16 sheets that extend `overlap` pixels under their neighbours, each with an exposure."""
    rng, paths = np.random.default_rng(0), []
    with rasterio.open(bench.create_mosaic()) as dataset:
        for index in range(_GRID_SIZE**2):
            top, left = (_SHEET_SIZE * position for position in divmod(index, _GRID_SIZE))
            paths.append(bench.directory / f"dates-{overlap}/{index:02}.tif")
            exposure = rng.uniform(0.75, 1) * rng.uniform(0.95, 1, (3, 1, 1)).astype(np.float32)
            if not paths[-1].exists():
                pixels = dataset.read(window=Window(left, top, _SHEET_SIZE + overlap, _SHEET_SIZE + overlap))
                profile = DEFLATE | make_offset_profile(top, left) | {"photometric": "rgb"}
                write_raster(paths[-1], (pixels * exposure).astype(np.uint8), **profile)
    return paths


def bench_seamlines(bench):
    source = bench.create_mosaic(content="dates")
    default, undetected = bench.measure_commands(
        bench.build_run_command(source), bench.build_run_command(source, "--seamlines", "none")
    )
    comparison = f"{default.seconds / undetected.seconds:.2f} of the time of `--seamlines none`"
    bench.print_row("12,288 px with 20 acquisitions", default, comparison)


def bench_dates(bench):
    for overlap in (0, 300):
        first, *others = create_dates(bench, overlap)
        one_file, dates = bench.measure_commands(
            bench.build_run_command(bench.create_mosaic()), bench.build_run_command(first, *others)
        )
        comparison = (
            f"{dates.seconds / one_file.seconds:.2f} of the time of one file ({one_file.seconds:.2f} s)"
        )
        bench.print_row(f"the same as 16 dates that overlap by {overlap} px", dates, comparison)


def bench_otb(bench):
    """Orfeo ToolBox harmonises and feathers the same inputs to a DEFLATE GeoTIFF, without dehazing or overviews."""
    if not shutil.which("otbcli_Mosaic"):
        print(
            "otbcli_Mosaic (Debian's otb-bin) is not on the PATH, so its benchmark is skipped.",
            file=sys.stderr,
        )
        return
    paths = create_dates(bench, 300)
    creation = ("TILED=YES", *LOSSLESS, "NUM_THREADS=ALL_CPUS")
    output = f"{bench.output_directory}/out.tif?" + "".join(f"&gdal:co:{option}" for option in creation)
    options = "-comp.feather", "large", "-harmo.method", "band", "-tmpdir", bench.output_directory
    otb, dates = bench.measure_commands(
        ("otbcli_Mosaic", "-il", *paths, *options, "-out", output, "uint8"), bench.build_run_command(*paths)
    )
    comparison = (
        f"{otb.seconds / dates.seconds:.2f}x the speed of Orfeo ToolBox's Mosaic ({otb.seconds:.2f} s)"
    )
    bench.print_row("16 dates that overlap by 300 px", dates, comparison)
