"""Pleiades, Pleiades Neo and SPOT 6 and 7 in DIMAP 2. GDAL's driver joins the tiles and reads the georeference."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH119, PTH120

import os
import re
from xml.etree.ElementTree import Element

from tsdehaze.raster.products.definition import (
    Product,
    ProductBand,
    compute_reflectance_factor,
    get_xml_text,
    parse_xml,
)

NAME_PATTERN = re.compile(
    r"DIM_(?P<id>(?P<panchromatic>[A-Z0-9]+_(?:.*_)?(?:P|PAN)_)?.+)\.XML", re.IGNORECASE
)
ANCILLARY_PATTERN = re.compile(r"[/\\](LIBRARY[/\\][^/\\]+|(PREVIEW|ICON)_[^/\\]+\.JPG)$")
_RGB_BAND_IDS = (["B2", "B1", "B0"], ["R", "G", "B"])


def get_component_prefix(path: str) -> str:
    return path.removesuffix(os.path.basename(path)) + "IMG_"


def read_product(path: str) -> Product:
    root = parse_xml(path)
    # The files store their bands in display order, which is not the order of the band IDs.
    band_ids = [
        root.findtext(f".//Band_Display_Order/{colour}_CHANNEL") for colour in ("RED", "GREEN", "BLUE")
    ]
    if get_xml_text(root, "NBANDS") == "1":
        band_ids = [root.findtext(".//BAND_ID")]
    elif band_ids not in _RGB_BAND_IDS:
        raise ValueError(f"its display bands are {', '.join(map(str, band_ids))}, not red, green and blue")
    processing = root.findtext(".//RADIOMETRIC_PROCESSING", "BASIC").strip()
    mission = " ".join(filter(None, (root.findtext(".//MISSION"), root.findtext(".//MISSION_INDEX"))))
    return Product(
        f"{mission or 'DIMAP'} {processing.lower()}",
        tuple(
            ProductBand(path, index, *_read_rescaling(root, processing, str(band_id)))
            for index, band_id in enumerate(band_ids)
        ),
        tuple(range(len(band_ids))),
        extra_files=tuple(
            f"{os.path.dirname(path)}/{element.attrib['href']}"
            for element in root.iterfind(".//Data_File/DATA_FILE_PATH")
        ),
    )


def _read_rescaling(root: Element, processing: str, band_id: str) -> tuple[float | None, float]:
    """DIMAP defines each quantity as value / GAIN + BIAS. Display products have no physical scale."""

    def get_number(measurement: str, key: str) -> float:
        return float(get_xml_text(root, f"{measurement}[BAND_ID='{band_id}']/{key}"))

    if processing == "REFLECTANCE":
        return 1 / get_number("Band_Reflectance", "GAIN"), get_number("Band_Reflectance", "BIAS")
    if processing not in ("BASIC", "LINEAR_STRETCH"):
        return None, 0
    elevations = [float(element.text or "") for element in root.iter("SUN_ELEVATION")]
    if not elevations:
        raise KeyError("SUN_ELEVATION")
    factor = compute_reflectance_factor(
        get_number("Band_Solar_Irradiance", "VALUE"),
        sum(elevations) / len(elevations),
        get_xml_text(root, "IMAGING_DATE"),
    )
    return factor / get_number("Band_Radiance", "GAIN"), factor * get_number("Band_Radiance", "BIAS")
