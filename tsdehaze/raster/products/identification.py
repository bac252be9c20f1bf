"""Provider metadata that GDAL does not apply: radiometric offsets and band order, from tags, sidecars and names."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from tsdehaze.raster.profile import Calibration

SENTINEL_2 = Calibration(1e-4, 1000)  # from processing baseline 04.00
LANDSAT_LEVEL_1 = Calibration(2e-5, 5000)  # OLI
LANDSAT_LEVEL_2 = Calibration(2.75e-5, 7273)  # Collection 2 surface reflectance

_NUMBER = r"(-?\d+\.?\d*(?:E[-+]?\d+)?)"
# Between a key and its value in ODL, JSON, XML and "key=value" text.
_SEPARATOR = r""""?(?:\s+\w+="\d+")?["\s]*[=:>]["\s]*"""
_SENTINEL_BASELINE = (
    rf"S2[A-D]_MSIL(?:1C|2A)_\d{{8}}T\d{{6}}_N(\d\d)\d\d|PROCESSING_BASELINE{_SEPARATOR}(\d+)\."
)
_SENTINEL_GRANULE = r"T\d\d[A-Z]{3}_\d{8}T\d{6}_B"
_LANDSAT_NAMES = (
    (r"L[COTE]0[4-9]_(?:L2S[PR]_\d{6}|(?:CU|AK|HI)_\d{6})_\d{8}", LANDSAT_LEVEL_2),
    (r"L[CO]0[89]_L1(?:TP|GT|GS)_\d{6}_\d{8}|L[CO]8\d{13}[A-Z]{3}\d\d", LANDSAT_LEVEL_1),
)
_NOT_SCALED_REFLECTANCE = r"_(?:QA|ST|SCL|AOT|WVP|TCI)[_.]|_(?:sr|toa)_band\d"
_PLANET = (
    r"_[13][AB]_Analytic|AnalyticMS|_BGRN_|ssc\w+_analytic"  # file names
    r"|reflectance_coefficients|radiometric_scale_factor|\"atmospheric_correction\""  # JSON in TIFFTAG_IMAGEDESCRIPTION
)
PLANET_RGB_INDICES = {4: (2, 1, 0), 5: (2, 1, 0), 8: (5, 3, 1)}  # by band count


class Product(NamedTuple):
    calibration: Calibration | None = None
    is_planet_analytic: bool = False
    sidecars: tuple[str, ...] = ()

    def get_rgb_indices(self, band_count: int) -> tuple[int, ...] | None:
        return PLANET_RGB_INDICES.get(band_count) if self.is_planet_analytic else None


def identify_product(path: str, tags: Mapping[str, str]) -> Product:
    """For data wider than 8 bits. Precedence: `tags`, a sidecar, the file name, a parent .SAFE directory."""
    file = Path(path.partition("?")[0] if "://" in path else path)
    tag_text = "\n".join(f"{key}={value}" for key, value in tags.items())
    is_planet = bool(re.search(_PLANET, f"{file.name}\n{tag_text}", re.IGNORECASE))
    if re.search(_NOT_SCALED_REFLECTANCE, file.name):
        return Product(None, is_planet)
    if calibration := _parse_calibration(tag_text):
        return Product(calibration, is_planet)
    for sidecar in _list_sidecar_candidates(file):
        with suppress(OSError), open(sidecar, errors="replace") as stream:  # noqa: PTH123
            if calibration := _parse_calibration(stream.read(2**20)):
                return Product(calibration, is_planet, (sidecar,))
    names = [file.name, *(part for part in file.parent.parts if part.endswith(".SAFE"))]
    return Product(_parse_calibration("\n".join(names)), is_planet)


def _list_sidecar_candidates(file: Path) -> list[str]:
    if re.match(_SENTINEL_GRANULE, file.name):
        directories = file.parents[:5]  # GRANULE/<id>/IMG_DATA/R10m is four levels below the metadata
        return [str(parent / f"MTD_MSIL{level}.xml") for parent in directories for level in ("1C", "2A")]
    prefixes = reversed(list(accumulate(file.stem.split("_"), "{}_{}".format)))
    directory = f"{file.parent}{os.sep}"
    return [f"{directory}{prefix}_MTL.{suffix}" for prefix in prefixes for suffix in ("txt", "json", "xml")]


def _parse_calibration(text: str) -> Calibration | None:
    def find_number(key: str) -> float | None:
        match = re.search(key + _SEPARATOR + _NUMBER, text, re.IGNORECASE)
        return float(match[1]) if match else None

    if (offset := find_number(r"(?:BOA|RADIO)_ADD_OFFSET(?:_B\w+)?")) is not None:
        return SENTINEL_2._replace(black_level=abs(offset))
    # A Level 2 MTL file lists its own coefficients before those of Level 1. All visible bands share them.
    scale, offset = (find_number(rf"REFLECTANCE_{term}(?:_BAND)?(?:_\d)?") for term in ("MULT", "ADD"))
    if scale and offset is not None:
        return Calibration(scale, round(-offset / scale))
    if match := re.search(_SENTINEL_BASELINE, text, re.IGNORECASE):
        return SENTINEL_2 if int(match[1] or match[2]) >= 4 else SENTINEL_2._replace(black_level=0)
    return next((value for pattern, value in _LANDSAT_NAMES if re.search(pattern, text, re.IGNORECASE)), None)
