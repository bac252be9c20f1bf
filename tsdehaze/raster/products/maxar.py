"""Maxar (WorldView, GeoEye, QuickBird): an IMD file, with a TIL file or one image. GDAL's driver joins the tiles."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH119, PTH120, PTH122

import os
import re

from tsdehaze.raster.io.archives import list_sibling_files, read_text
from tsdehaze.raster.products.definition import (
    Product,
    ProductBand,
    compute_reflectance_factor,
    find_field,
    get_field,
)

NAME_PATTERN = re.compile(r"(?P<id>(?P<panchromatic>\w+-P[123]\w\w-)?.+)\.(TIL|IMD)", re.IGNORECASE)
ANCILLARY_PATTERN = re.compile(r"(-BROWSE|_LAYOUT)\.JPG$")
_IMAGE_SUFFIXES = (".til", ".tif", ".tiff", ".ntf", ".jp2")
# Band-averaged solar irradiance (Thuillier 2003) of WorldView-2. The other sensors are within 4% in colour.
_IRRADIANCES = {"R": 1538.85, "G": 1829.62, "B": 2007.27, "P": 1571.36}
_ACOMP_SCALE = 1e-4


def get_component_prefix(path: str) -> str:
    """A tile's name has _R1C1 after the acquisition time and the product code."""
    name = os.path.basename(path)
    match = re.match(r"\w+-[MPS][123]\w\w(?=-)", name)
    return path.removesuffix(name) + (match[0] if match else f"{os.path.splitext(name)[0]}.")


def read_product(path: str) -> Product:
    stem = os.path.splitext(path)[0]
    files = {
        suffix.lower(): base + suffix
        for base, suffix in map(os.path.splitext, list_sibling_files(path))
        if base == stem
    }
    image_path = next((files[suffix] for suffix in _IMAGE_SUFFIXES if suffix in files), None)
    if not (image_path and ".imd" in files):
        raise ValueError("it needs an IMD file, and a TIL file or an image, of the same name")
    text = read_text(files[".imd"])
    groups = dict(re.findall(r"BEGIN_GROUP\s*=\s*BAND_(\w+)(.*?)END_GROUP", text, re.DOTALL))
    order = list("RGB") if find_field(text, "bandId") == "RGB" else list(groups)
    colours = "P" if order == ["P"] else "RGB"
    if not set(colours) <= set(order):
        raise ValueError(f"its bands are {', '.join(order) or 'not listed'}, without red, green and blue")
    enhancement = find_field(text, "radiometricEnhancement") or "Off"

    def read_scale(colour: str) -> float | None:
        if enhancement.lower() != "off":  # dynamic range adjustment gives display imagery
            is_reflectance = enhancement.upper() == "ACOMP" and get_field(text, "bitsPerPixel") == "16"
            return _ACOMP_SCALE if is_reflectance else None
        gain, bandwidth = (
            float(get_field(groups[colour], key)) for key in ("absCalFactor", "effectiveBandwidth")
        )
        elevation = float(find_field(text, "meanSunEl") or get_field(text, "sunEl"))
        timestamp = find_field(text, "firstLineTime") or get_field(text, "earliestAcqTime")
        return gain / bandwidth * compute_reflectance_factor(_IRRADIANCES[colour], elevation, timestamp)

    tile_names = re.findall(r'filename\s*=\s*"([^"]+)"', read_text(files[".til"])) if ".til" in files else []
    return Product(
        f"Maxar {find_field(text, 'satId') or ''}".strip(),
        tuple(ProductBand(image_path, order.index(colour), read_scale(colour)) for colour in colours),
        tuple(range(len(colours))),
        extra_files=(files[".imd"], *(f"{os.path.dirname(path)}/{name}" for name in tile_names)),
    )
