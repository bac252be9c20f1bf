"""The demo: the main job on a small bundled scene."""

from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.runner import ProgressCallback, ignore_progress
from tsdehaze.jobs.run import dehaze_file
from tsdehaze.pipeline.context import PathName
from tsdehaze.raster.io.dataset_pool import open_gdal_session
from tsdehaze.raster.io.source import open_source

CREDIT = "The sample shows the Great Salt Lake. Landsat 7 image courtesy of the U.S. Geological Survey."


class Demo(NamedTuple):
    hazy: Path
    clean: Path
    image: Path
    preview: Path


def run_demo(out: PathName, *, overwrite: bool = False, progress: ProgressCallback = ignore_progress) -> Demo:
    """Write the sample, its dehazed COG, a comparison image and a preview. Replaces a previous demo."""
    demo = Demo(*(Path(out, name) for name in ("hazy.tif", "clean.tif", "before-after.png", "preview.html")))
    sample = files("tsdehaze.jobs").joinpath("assets", "great-salt-lake.tif").read_bytes()
    with translate_os_errors(Path(out)):
        is_previous_demo = demo.hazy.is_file() and demo.hazy.read_bytes() == sample
        if not (is_previous_demo or overwrite) and (
            existing_path := next((path for path in demo if path.exists()), None)
        ):
            raise OutputError(f"{existing_path} exists already; add --overwrite, or choose another --out.")
        Path(out).mkdir(parents=True, exist_ok=True)
    write_atomically(demo.hazy, sample)
    dehaze_file(demo.hazy, demo.clean, preview=demo.preview, overwrite=True, progress=progress)
    with open_gdal_session():
        before, after = (open_source(path).read_decimated(1).pixels for path in (demo.hazy, demo.clean))
    image = np.hstack([before, np.full((len(before), 8, 3), 255, np.uint8), after])
    write_atomically(demo.image, cv2.imencode(".png", image[..., ::-1])[1].tobytes())
    return demo
