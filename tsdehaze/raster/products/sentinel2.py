"""Sentinel-2 L1C and L2A in the compact SAFE format: the 10 m colour bands."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH119, PTH120

import os
import re

import numpy as np

from tsdehaze.raster.io.archives import is_existing_file
from tsdehaze.raster.products.definition import CloudMaskFile, Product, ProductBand, get_xml_text, parse_xml

NAME_PATTERN = re.compile(r"(?P<id>)MTD_MSIL(1C|2A)\.xml")
ANCILLARY_PATTERN = None
_BAND_IDS = {"B04": 3, "B03": 2, "B02": 1}  # the `band_id` of each band's offset
_SCL_CLOUD_CLASSES = (8, 9)  # medium and high probability; 10 is thin cirrus


def get_component_prefix(path: str) -> str:
    return path.removesuffix(os.path.basename(path)) + "GRANULE"


def read_product(path: str) -> Product:
    root, directory = parse_xml(path), os.path.dirname(path)
    # Early L2A products have IMAGE_FILE_2A and L2A_BOA_QUANTIFICATION_VALUE.
    names = [(element.text or "").strip() for element in root.iter() if element.tag.startswith("IMAGE_FILE")]
    quantification = next(
        (
            tag
            for element in root.iter()
            if re.fullmatch(r"((L2A_)?BOA_)?QUANTIFICATION_VALUE", tag := element.tag)
        ),
        "QUANTIFICATION_VALUE",
    )
    scale = 1 / float(get_xml_text(root, quantification))
    offsets = {
        int(element.attrib["band_id"]): float(element.text or "")
        for element in root.iter()
        if element.tag in ("RADIO_ADD_OFFSET", "BOA_ADD_OFFSET")
    }

    def find_image(*endings: str) -> str | None:
        return next((f"{directory}/{name}.jp2" for name in names if name.endswith(endings)), None)

    bands = []
    for band, band_id in _BAND_IDS.items():
        if not (image := find_image(f"_{band}", f"_{band}_10m")):
            raise KeyError(f"IMAGE_FILE of {band}")
        bands.append(ProductBand(image, 0, scale, offsets.get(band_id, 0) * scale))
    granule = bands[0].path.rpartition("/IMG_DATA/")[0]
    masks = (
        CloudMaskFile(find_image("_SCL_20m") or "", _is_scl_cloud),
        CloudMaskFile(f"{granule}/QI_DATA/MSK_CLASSI_B00.jp2", _is_opaque_cloud),  # from baseline 04.00
    )
    return Product(
        f"Sentinel-2 L{path[-6:-4]}",
        tuple(bands),
        has_band_fill=True,
        cloud_mask=next((mask for mask in masks if is_existing_file(mask.path)), None),
    )


def _is_scl_cloud(pixels: np.ndarray) -> np.ndarray:
    return np.isin(pixels[..., 0], _SCL_CLOUD_CLASSES)


def _is_opaque_cloud(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] > 0  # the other bands are cirrus and snow
