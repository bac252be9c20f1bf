"""python -m tests.learn.score_dates STACK FIRST_COLUMN [MODEL]...: print the PSNR of 16-bit dates of one grid.

The first file is the clear reference. Only the columns from FIRST_COLUMN on are dehazed and scored, on
reflectance from 0 to 0.3.
"""

import sys
from pathlib import Path

import numpy as np

from tsdehaze import dehaze_array
from tsdehaze.experiments.image_io import extract_rgb
from tsdehaze.metrics.psnr import compute_psnr
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.io.source import open_source

WHITE = 3000


def convert_to_8bit(pixels):
    return (pixels.clip(0, WHITE) / WHITE * 255).round().astype(np.uint8)


def main(stack, first_column, *models):
    print(f"| date | {' | '.join(['input', *models])} |\n{'|---' * (len(models) + 2)}|")
    reference = None
    for path in sorted(Path(stack).glob("*.tif")):
        source = open_source(path)
        profile, resolution = source.profile, compute_ground_resolution(source.profile)
        block = source.read(profile.bounds._replace(left=int(first_column)))
        pixels = np.ascontiguousarray(extract_rgb(block, profile))
        reference = convert_to_8bit(pixels) if reference is None else reference
        results = [pixels, *(dehaze_array(pixels, model=model, resolution=resolution) for model in models)]
        scores = (f"{compute_psnr(convert_to_8bit(result), reference):.1f}" for result in results)
        print(f"| {path.stem} | {' | '.join(scores)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
