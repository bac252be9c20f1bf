"""Helpers that write outputs without dehazing, and read them back with independent software."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image
from rasterio.enums import Resampling
from rasterio.transform import from_bounds
from rasterio.warp import reproject

from tests.rasters import make_clear_image, write_raster
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import compute_fingerprint, get_work_path, open_work_directory
from tsdehaze.outputs.registry import plan_output
from tsdehaze.outputs.validate import validate_output
from tsdehaze.raster.io.source import open_source
from tsdehaze.settings.output import OutputOptions

RED, BLUE = (200, 40, 30), (20, 60, 220)
GREY_CDB = {"format": "cdb", "background": "grey"}  # for inputs that cover little of a tile


def plan_export(source, out, **options):
    return plan_output(out, open_source(source).profile, OutputOptions(**options))


def export(source, out, runner=None, wrap=lambda raster: raster, **options):
    """`wrap` wraps the source raster, to record or interrupt its reads."""
    output, fingerprint = plan_export(source, out, **options), compute_fingerprint(source.name)
    with open_work_directory(
        get_work_path(out, fingerprint if output.is_shared else ""), fingerprint
    ) as work:
        return output.write(wrap(open_source(source)), work, runner or Runner())


def list_validation_errors(path):
    return validate_output(path, Runner()).faults


def make_utm_georeference(metres, east=500_000, north=5_500_000, crs="EPSG:32633"):
    return {"crs": crs, "transform": Affine(metres, 0, east, 0, -metres, north)}


def make_wgs84_georeference(west, south, east, north, shape):
    return {"crs": "EPSG:4326", "transform": from_bounds(west, south, east, north, shape[1], shape[0])}


def write_scene(path, side_length=700, metres=2, **profile):
    return write_raster(path, make_clear_image(side_length), **{**make_utm_georeference(metres), **profile})


def write_constant_raster(path, colour, shape=(300, 300), **profile):
    return write_raster(path, np.ones((1, *shape), np.uint8) * np.uint8(colour)[:, None, None], **profile)


def warp_with_gdal(source, crs, bounds, shape):
    """Return GDAL's bilinear warp as (row, column, band), and the mask of the source's footprint."""
    warped = np.zeros((4, *shape), np.uint8)
    with rasterio.open(source) as dataset:
        pixels = np.concatenate([dataset.read((1, 2, 3)), np.full((1, *dataset.shape), 255, np.uint8)])
        reproject(
            pixels,
            warped,
            src_crs=dataset.crs,
            src_transform=dataset.transform,
            dst_crs=crs,
            dst_transform=from_bounds(*bounds, shape[1], shape[0]),
            resampling=Resampling.bilinear,
        )
    return warped[:3].transpose(1, 2, 0), warped[3] > 0


def compute_error_against_gdal(image, source, crs, bounds):
    """Return the mean absolute difference in grey levels within the source's footprint, which must not be empty."""
    expected, inside = warp_with_gdal(source, crs, bounds, image.shape[:2])
    assert inside.any()
    return np.abs(image[..., :3].astype(int) - expected)[inside].mean()


def read_rgba(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGBA"))


def find_web_tiles(root, level="[0-9]*"):
    """Return the tile paths by (level, column, row)."""
    return {
        tuple(map(int, path.with_suffix("").relative_to(root).parts)): path
        for path in root.glob(f"{level}/*/*")
    }


def read_files(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def read_public_files(root):
    return {
        name: data
        for name, data in read_files(root).items()
        if not name.startswith((".tsdehaze", "ExtMetadata"))
    }


def run_external_tool(name, *arguments):
    """Return the stdout of an external program. Skip the test if it is not installed."""
    found = shutil.which(name) or pytest.skip(f"{name} is not installed")
    environment, proj = dict(os.environ), Path(found).resolve().parents[1] / "share" / "proj"
    if proj.is_dir():
        environment["PROJ_DATA"] = str(proj)
    command = [found, *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


class ReadRecorder:
    """A raster that counts the pixels read, and raises KeyboardInterrupt after `limit` of them."""

    def __init__(self, limit=float("inf")):
        self.limit, self.pixel_count = limit, 0

    def __call__(self, raster):
        self.raster, self.profile = raster, raster.profile
        return self

    def read(self, rect):
        if self.pixel_count >= self.limit:
            raise KeyboardInterrupt
        self.pixel_count += rect.area
        return self.raster.read(rect)
