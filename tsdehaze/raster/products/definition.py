"""The interface of a product reader, and the conversions that several readers share."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, Protocol
from xml.etree.ElementTree import Element, fromstring

import numpy as np

from tsdehaze.raster.io.archives import read_text


class ProductBand(NamedTuple):
    """Band `band_index` (0-based) of the dataset `path`. Without a `scale`, the stored values are used as they are."""

    path: str
    band_index: int = 0
    scale: float | None = None  # reflectance = value * scale + offset
    offset: float = 0.0


class CloudMaskFile(NamedTuple):
    """`is_cloud` maps the (row, column, band) pixels of `path` to a boolean mask. It must be picklable."""

    path: str
    is_cloud: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Product:
    """What a reader finds in a delivery. A pixel is fill if all colour bands are 0, or any with `has_band_fill`."""

    description: str
    bands: tuple[ProductBand, ...]
    colour_bands: tuple[int, ...] = (0, 1, 2)  # indices into `bands`
    has_band_fill: bool = False
    cloud_mask: CloudMaskFile | None = None
    extra_files: tuple[str, ...] = ()  # other files that the pixels depend on


class ProductReader(Protocol):
    """A module that reads one provider's products. Paths are local or GDAL virtual paths."""

    # Matches the name of the file that stands for a product. Files with the same group `id` stand for one product.
    NAME_PATTERN: re.Pattern[str]
    # Found in the paths of rasters that accompany products and are not imagery, such as logos.
    ANCILLARY_PATTERN: re.Pattern[str] | None

    def get_component_prefix(self, path: str) -> str:
        """Return the start of the paths of all the product's files."""

    def read_product(self, path: str) -> Product | None:
        """Return None if `path` is an ordinary raster. Raises LookupError or ValueError for invalid metadata."""


def parse_xml(path: str) -> Element:
    """Return the document with the namespaces removed from its tags."""
    root = fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", read_text(path)))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def get_xml_text(element: Element, path: str) -> str:
    """Return the text of the first descendant that matches `path`, or raise KeyError."""
    if not (text := (element.findtext(f".//{path}") or "").strip()):
        raise KeyError(path)
    return text


def find_field(text: str, key: str) -> str | None:
    """Return the first value of `key` in ODL, PVL, JSON or flat XML `text`."""
    match = re.search(rf'\b{key}"?\s*[=:>]\s*"?([^"<;,\r\n}}]*)', text)
    return match[1].strip() if match else None


def get_field(text: str, key: str) -> str:
    if not (value := find_field(text, key)):
        raise KeyError(key)
    return value


def compute_reflectance_factor(irradiance: float, sun_elevation: float, timestamp: str) -> float:
    """Return top-of-atmosphere reflectance per unit of radiance. `irradiance` is at 1 AU, in W / (m2 um)."""
    day = date.fromisoformat(timestamp[:10]).timetuple().tm_yday
    distance = 1 - 0.01672 * math.cos(math.radians(0.9856 * (day - 4)))
    return math.pi * distance**2 / (irradiance * compute_illumination(sun_elevation))


def compute_illumination(sun_elevation: float) -> float:
    if not 0 < sun_elevation <= 90:
        raise ValueError(f"the sun elevation is {sun_elevation:g} degrees")
    return math.sin(math.radians(sun_elevation))
