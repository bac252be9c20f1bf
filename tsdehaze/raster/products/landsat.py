"""Landsat 4 to 9 (TM, ETM+ and OLI), Levels 1 and 2, from an MTL file as text, JSON or XML."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH119, PTH120

import os
import re
from functools import partial

import numpy as np

from tsdehaze.raster.io.archives import list_sibling_files, read_text
from tsdehaze.raster.products.definition import (
    CloudMaskFile,
    Product,
    ProductBand,
    compute_illumination,
    compute_reflectance_factor,
    find_field,
    get_field,
)

NAME_PATTERN = re.compile(r"(?P<id>.+)_MTL\.(txt|json|xml)", re.IGNORECASE)
ANCILLARY_PATTERN = None
_LEVEL_2_GROUP = "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS"
# Solar irradiance in red, green and blue, for products from before Collection 1, which give only radiance.
_IRRADIANCES = {
    "LANDSAT_4": (1539, 1795, 1983),
    "LANDSAT_5": (1536, 1796, 1983),
    "LANDSAT_7": (1533, 1812, 1997),
}
_CLOUD_BITS = {"01": ("FILE_NAME_BAND_QUALITY", 4), "02": ("FILE_NAME_QUALITY_L1_PIXEL", 3)}  # by collection


def get_component_prefix(path: str) -> str:
    return path[: path.upper().rindex("MTL.")]


def read_product(path: str) -> Product:
    text = read_text(path)
    spacecraft, sensor = get_field(text, "SPACECRAFT_ID"), get_field(text, "SENSOR_ID")
    if not sensor.startswith(("OLI", "TM", "ETM")):
        raise ValueError(f"the sensor {sensor} has no blue band")
    siblings = {os.path.basename(file).lower(): file for file in list_sibling_files(path)}

    def find_file(key: str) -> str:
        name = get_field(text, key)
        return siblings.get(name.lower(), f"{os.path.dirname(path)}/{name}")

    bands = tuple(
        ProductBand(find_file(f"FILE_NAME_BAND_{number}"), 0, *_read_rescaling(text, number, colour_index))
        for colour_index, number in enumerate((4, 3, 2) if sensor.startswith("OLI") else (3, 2, 1))
    )
    key, bit = _CLOUD_BITS.get(find_field(text, "COLLECTION_NUMBER") or "", ("", 0))
    mask_path = siblings.get((find_field(text, key) or "").lower()) if key else None
    return Product(
        f"Landsat {spacecraft[-1]} Level {2 if _LEVEL_2_GROUP in text else 1}",
        bands,
        has_band_fill=True,
        cloud_mask=CloudMaskFile(mask_path, partial(_has_bit, bit)) if mask_path else None,
    )


def _read_rescaling(text: str, number: int, colour_index: int) -> tuple[float, float]:
    """Return the scale and the offset from the values of band `number` to reflectance."""
    quantity, factor = "REFLECTANCE", 1.0
    if _LEVEL_2_GROUP in text:  # the file also has the Level 1 coefficients, under the same keys
        text = text[text.index(_LEVEL_2_GROUP) :]
    elif find_field(text, f"REFLECTANCE_MULT_BAND_{number}"):
        factor = 1 / compute_illumination(float(get_field(text, "SUN_ELEVATION")))
    else:
        irradiance = _IRRADIANCES[get_field(text, "SPACECRAFT_ID")][colour_index]
        elevation, day = float(get_field(text, "SUN_ELEVATION")), get_field(text, "DATE_ACQUIRED")
        quantity, factor = "RADIANCE", compute_reflectance_factor(irradiance, elevation, day)
    scale, offset = (float(get_field(text, f"{quantity}_{term}_BAND_{number}")) for term in ("MULT", "ADD"))
    return scale * factor, offset * factor


def _has_bit(bit: int, pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] & (1 << bit) != 0
