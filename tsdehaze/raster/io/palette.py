"""Expansion of palette images to RGB or RGBA."""

from dataclasses import replace

import numpy as np
from rasterio.io import DatasetReader

from tsdehaze.raster.bands import RGB
from tsdehaze.raster.profile import Band, RasterProfile


def read_palette(dataset: DatasetReader, profile: RasterProfile) -> tuple[np.ndarray, RasterProfile]:
    """Return the colour table as an (entry, band) array, and the RGB or RGBA profile of the expanded pixels."""
    entries = dataset.colormap(1)
    palette = np.array([entries[index] for index in range(len(entries))], np.uint8)
    if profile.nodata is not None and 0 <= profile.nodata < len(palette):
        palette[int(profile.nodata), 3] = 0
    interpretations = RGB if (palette[:, 3] == 255).all() and dataset.count == 1 else (*RGB, "alpha")
    bands = tuple(Band(interpretation) for interpretation in interpretations)
    alpha = 3 if len(interpretations) == 4 else None
    return palette[:, : len(interpretations)], replace(
        profile, dtype="uint8", bands=bands, alpha_band=alpha, nodata=None, nbits=None
    )


def apply_palette(indexed: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Look up the first band of `indexed` in `palette`. A second band is alpha."""
    pixels = palette.take(indexed[..., 0], axis=0, mode="clip")
    if indexed.shape[2] == 2:
        pixels[..., 3] = np.minimum(pixels[..., 3], indexed[..., 1])
    return pixels
