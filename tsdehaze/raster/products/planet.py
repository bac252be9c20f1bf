"""PlanetScope analytic scenes: the GeoTIFF, with the metadata XML and the UDM2 mask beside it."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH119

import os
import re

import numpy as np

from tsdehaze.raster.io.archives import list_sibling_files
from tsdehaze.raster.io.source import open_source
from tsdehaze.raster.products.definition import CloudMaskFile, Product, ProductBand, get_xml_text, parse_xml
from tsdehaze.raster.products.identification import PLANET_RGB_INDICES

NAME_PATTERN = re.compile(
    r"(?P<id>(?P<scene>.+?)_(?:[13][AB]|BGRN)_Analytic(?!.*_udm).*)\.tiff?", re.IGNORECASE
)
ANCILLARY_PATTERN = re.compile(r"(_[13][AB]_(\w+_)?udm2?|_DN_udm|_udm2)(_\w+)?\.tiff?$", re.IGNORECASE)
_REFLECTANCE_SCALE = 1e-4
_CLOUD_BAND = 5  # of UDM2; 3 and 4 are haze


def get_component_prefix(path: str) -> str:
    return path


def read_product(path: str) -> Product | None:
    match = NAME_PATTERN.fullmatch(name := os.path.basename(path))
    assert match
    siblings = [
        file for file in list_sibling_files(path) if os.path.basename(file).startswith(f"{match['scene']}_")
    ]

    def find_sibling(pattern: str) -> str | None:
        # A scene may be delivered with 4 and with 8 bands, and clipped or not.
        matches = [file for file in siblings if re.search(pattern, os.path.basename(file), re.IGNORECASE)]
        return min(
            matches,
            key=lambda file: [
                (word in os.path.basename(file)) != (word in name) for word in ("_8b", "_clip")
            ],
            default=None,
        )

    metadata_path, mask_path = find_sibling(r"_metadata.*\.xml$"), find_sibling(r"_udm2(_\w+)?\.tiff?$")
    is_reflectance = bool(re.search(r"_(SR|toar)[_.]", name, re.IGNORECASE))
    if not (metadata_path or (is_reflectance and mask_path)):
        return None
    profile = open_source(path, is_imagery=False).profile
    if profile.dtype != "uint16" or len(profile.bands) not in PLANET_RGB_INDICES:
        return None
    scales = dict.fromkeys(range(len(profile.bands)), _REFLECTANCE_SCALE)
    if metadata_path and not is_reflectance:  # radiance
        root = parse_xml(metadata_path)
        if root.find(".//reflectanceCoefficient") is None:  # RapidEye has the same file names
            return None
        scales = {
            int(get_xml_text(element, "bandNumber")) - 1: float(
                get_xml_text(element, "reflectanceCoefficient")
            )
            for element in root.iter("bandSpecificMetadata")
        }
        if scales.keys() != set(range(len(profile.bands))):
            raise ValueError(f"{metadata_path} describes {len(scales)} bands, not {len(profile.bands)}")
    return Product(
        f"PlanetScope {'reflectance' if is_reflectance else 'radiance'}",
        tuple(ProductBand(path, index, scale) for index, scale in sorted(scales.items())),
        PLANET_RGB_INDICES[len(profile.bands)],
        cloud_mask=CloudMaskFile(mask_path, _is_udm2_cloud) if mask_path else None,
        extra_files=(metadata_path,) if metadata_path else (),
    )


def _is_udm2_cloud(pixels: np.ndarray) -> np.ndarray:
    return (pixels[..., _CLOUD_BAND : _CLOUD_BAND + 1] == 1).any(axis=2)
