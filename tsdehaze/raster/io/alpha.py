"""Detection of the alpha band, and conversion of premultiplied alpha."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader
from rasterio.windows import Window

from tsdehaze.core.rect import Rect
from tsdehaze.raster.bands import is_data_band
from tsdehaze.raster.io.storage_layout import SEQUENTIAL_DRIVERS
from tsdehaze.raster.pixel_ops import get_working_dtype, round_to_dtype
from tsdehaze.raster.profile import RasterProfile

_MAX_SCANNED_PIXELS = (
    2**24
)  # pixels of 8-bit alpha; in a larger file, a band that is mostly zero is surely alpha


def detect_alpha_band(
    name: str, dataset: DatasetReader, profile: RasterProfile, warnings: list[str]
) -> RasterProfile:
    """Return `profile` with its alpha band set. A mis-tagged data band loses the tag and adds to `warnings`."""
    bands = list(profile.bands)
    alpha, opaque_alpha = None, 255.0
    for band_index, interpretation in enumerate(dataset.colorinterp):
        if interpretation != ColorInterp.alpha or len(bands) == 1:
            continue
        if dataset.driver in SEQUENTIAL_DRIVERS and band_index not in profile.colour_bands:
            # These formats store only display imagery, so the tag is reliable.
            return replace(profile, alpha_band=band_index, opaque_alpha=profile.limits[1])
        patches = [
            dataset.read(band_index + 1, window=Window.from_slices(*rect.to_slices(profile.bounds)))
            for rect in _list_sample_windows(profile.bounds)
        ]
        if not any(map(np.any, patches)) and (
            profile.dtype != "uint8" or profile.bounds.area <= _MAX_SCANNED_PIXELS
        ):
            shape = profile.bounds.scale_down(2 ** profile.bounds.count_overview_levels(1024)).shape
            patches = [dataset.read(band_index + 1, out_shape=shape)]
        if band_index in profile.colour_bands:
            bands[band_index] = replace(bands[band_index], color_interpretation="undefined")
        elif len(bands) > 3 and is_data_band(patches):
            bands[band_index] = replace(bands[band_index], color_interpretation="undefined")
            warnings.append(
                f"{name} tags band {band_index + 1} as alpha, but it holds imagery (near infrared, most likely), "
                "so it is kept as data and tagged as such."
            )
        elif alpha is None:
            max_alpha = max(patch.max() for patch in patches)
            full_scales = (1.0, 255.0) if profile.dtype.startswith("float") else (255.0,)
            alpha = band_index
            opaque_alpha = next(
                (full_scale for full_scale in full_scales if 0 < max_alpha <= full_scale),
                min(profile.limits[1], 65535),
            )
    return replace(profile, bands=tuple(bands), alpha_band=alpha, opaque_alpha=opaque_alpha)


def _list_sample_windows(bounds: Rect) -> list[Rect]:
    """Return sample windows spread over `bounds`, or `bounds` itself if it is small."""
    if bounds.area <= 512 * 512:
        return [bounds]
    return [
        Rect.from_size(32, 128, bounds.height * row // 8, bounds.width * column // 8).intersect(bounds)
        for row in (1, 4, 7)
        for column in (1, 4, 7)
    ]


def has_associated_alpha(dataset: DatasetReader) -> bool:
    if dataset.driver != "GTiff" or not Path(dataset.name).is_file():
        return False
    from tifffile import EXTRASAMPLE, TiffFile  # GDAL does not expose the ExtraSamples tag

    with suppress(OSError, ValueError), TiffFile(dataset.name) as tiff:
        return EXTRASAMPLE.ASSOCALPHA in tiff.pages.first.extrasamples
    return False


def unpremultiply_colour(pixels: np.ndarray, profile: RasterProfile) -> None:
    alpha = pixels[..., profile.alpha_band]
    is_translucent = (alpha > 0) & (alpha < profile.opaque_alpha)
    values = pixels[is_translucent].astype(get_working_dtype(pixels.dtype))
    values[:, profile.colour_bands] *= profile.opaque_alpha / values[:, profile.alpha_band, None]
    pixels[is_translucent] = round_to_dtype(values, profile)
