"""Reading 8-bit images and writing rasters derived from them."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.core.runner import ProgressCallback, create_thread_runner
from tsdehaze.core.work_directory import get_work_path, open_work_directory
from tsdehaze.outputs.registry import plan_output
from tsdehaze.pipeline.preflight import check_output_paths, resolve_output_path
from tsdehaze.raster.io.signature import check_inputs_unchanged, compute_input_signatures
from tsdehaze.raster.io.source import FileSource, open_source
from tsdehaze.raster.profile import Block, Raster, RasterProfile
from tsdehaze.settings.output import OutputOptions


def open_8bit_source(path: Path) -> FileSource:
    source = open_source(path)
    if source.profile.dtype != "uint8":
        raise InputError(
            f"{path} is {source.profile.dtype}, not 8-bit; convert it with gdal_translate -ot Byte -scale."
        )
    return source


def extract_rgb(block: Block, profile: RasterProfile) -> np.ndarray:
    """Return (3, H, W) pixels. A grey band is replicated."""
    return block.pixels.transpose(2, 0, 1)[list(profile.colour_bands * 3)[:3]]


def write_derived_raster(
    raster: Raster,
    input_files: Sequence[str],
    output_path: Path,
    overwrite: bool,
    progress_callback: ProgressCallback,
) -> None:
    """Writes a COG of `raster`, which is computed from `input_files`."""
    output_path = resolve_output_path(output_path)
    check_output_paths([output_path], input_files, output_directory=output_path.parent)
    writer = plan_output(output_path, raster.profile, OutputOptions(format="cog", overwrite=overwrite))
    check_inputs = partial(check_inputs_unchanged, compute_input_signatures(input_files))
    with (
        open_work_directory(get_work_path(output_path), secrets.token_hex(8)) as work_directory,
        create_thread_runner(progress_callback=progress_callback) as runner,
    ):
        writer.write(raster, work_directory, replace(runner, before_commit=check_inputs))
