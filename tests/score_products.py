"""python -m tests.score_products DATA [MODEL]: the look of each product, as the table in docs/products.md."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.products import write_dimap, write_maxar, write_planet, write_sentinel2
from tests.rasters import read_pixels, read_valid_mask
from tsdehaze import dehaze_file, validate
from tsdehaze.raster.grade import LUMA_WEIGHTS

_CLOUD_BITS = 0b1110  # of QA_PIXEL: dilated cloud, cirrus and cloud


def create_products(data, directory):
    l1c, l2a = (
        read_pixels(data / "hazy" / name)[[3, 2, 1]] / 1e4
        for name in ("s2_l1c_13band.tif", "s2_l2a_12band.tif")
    )
    forest = read_pixels(data / "stacks/rondonia/20LLQ_2021-07-20.tif").clip(1) / 1e4
    return {
        "Landsat 8 Level 2, as delivered; clear between clouds": data / "products/landsat8_c2_l2",
        "Landsat 5 Level 1, as delivered; rainforest": data / "products/landsat5_l1",
        "Sentinel-2 L2A; clear farmland": write_sentinel2(directory, l2a),
        "Sentinel-2 L2A; clear rainforest and pasture": write_sentinel2(directory, forest, day=6),
        "Sentinel-2 L1C; the same farmland": write_sentinel2(directory, l1c, level="1C"),
        "PlanetScope radiance, from the L1C pixels": write_planet(directory, l1c, is_radiance=True),
        "Pleiades, from the L1C pixels": write_dimap(directory, l1c),
        "WorldView-2, from the L1C pixels": write_maxar(directory, l1c),
    }


def score_product(product, directory, model):
    """Return the haze level, the median luma, the percentage of clipped pixels, and whether the CDB is valid."""
    directory.mkdir()
    haze = dehaze_file(product, directory / "rgb8.tif", rgb8=True, model=model).haze
    dehaze_file(product, directory / "cdb", format="cdb", background="grey", model=model)
    is_cloud_free = read_valid_mask(directory / "rgb8.tif")
    for path in product.glob("*QA_PIXEL.TIF"):
        is_cloud_free &= read_pixels(path)[0] & _CLOUD_BITS == 0
    colours = read_pixels(directory / "rgb8.tif")[:3, is_cloud_free]
    clipped = np.isin(colours, (0, 255)).any(axis=0).mean() * 100
    return haze, np.median(LUMA_WEIGHTS @ colours), clipped, validate(directory / "cdb").ok


if __name__ == "__main__":
    print("| Product | Haze | Median luma | Clipped | Valid CDB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for index, (name, product) in enumerate(create_products(Path(sys.argv[1]), Path(scratch)).items()):
            haze, luma, clipped, is_valid = score_product(
                product, Path(scratch, str(index)), [*sys.argv, "field"][2]
            )
            print(f"| {name} | {haze:.3f} | {luma:.0f} | {clipped:.2f}% | {'yes' if is_valid else 'no'} |")
