"""python -m tests.learn.score_scenes DIRECTORY [MODEL]: print a model's scores on clear mosaics."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from tsdehaze import dehaze_array
from tsdehaze.experiments.image_io import extract_rgb, open_8bit_source
from tsdehaze.experiments.synthetic_mosaic import write_hazy_mosaic
from tsdehaze.metrics.psnr import compute_psnr
from tsdehaze.raster.geo.global_grid import compute_ground_resolution

SEEDS = range(6)
COLUMNS = "clear in", "hazy input", "dehazed", "shift: mean", "shift: 99%"


def read_image(path):
    source = open_8bit_source(path)
    return np.ascontiguousarray(extract_rgb(source.read(source.profile.bounds), source.profile))


def score_scene(path, model, directory):
    """PSNR, except for the two shifts, which are in grey levels. Means over the seeds of the haze."""
    clear, resolution = read_image(path), compute_ground_resolution(open_8bit_source(path).profile)

    def dehaze_image(pixels):
        return dehaze_array(pixels, model=model, resolution=resolution)

    rows = []
    for seed in SEEDS:
        write_hazy_mosaic(path, directory / "hazy.tif", seed=seed, overwrite=True)
        hazy = read_image(directory / "hazy.tif")
        dehazed = dehaze_image(hazy)
        change = np.abs(dehaze_image(hazy[:, 301:, 173:]).astype(np.int16) - dehazed[:, 301:, 173:])
        rows.append(
            [
                compute_psnr(hazy, clear),
                compute_psnr(dehazed, clear),
                change.mean(),
                np.percentile(change, 99),
            ]
        )
    return [compute_psnr(dehaze_image(clear), clear), *np.mean(rows, axis=0)]


def main(scenes, model="field"):
    print(f"| scene | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    with tempfile.TemporaryDirectory() as directory:
        for path in sorted(Path(scenes).glob("*.tif")):
            scores = score_scene(path, model, Path(directory))
            print(f"| {path.stem} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
