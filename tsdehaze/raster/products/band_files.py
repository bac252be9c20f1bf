"""Single-band files that are named as the bands of one image, such as B04.jp2, B03.jp2 and B02.jp2."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tsdehaze.core.errors import InputError
from tsdehaze.raster.bands import RGB
from tsdehaze.raster.encoding import infer_encoding, read_sample
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.io.archives import list_sibling_files
from tsdehaze.raster.io.source import FileSource, open_source
from tsdehaze.raster.products.definition import ProductBand
from tsdehaze.raster.products.registry import find_reader, read_product, separate_products
from tsdehaze.raster.products.source import has_same_grid, open_product, stack_bands
from tsdehaze.raster.profile import Band

_BAND_NAME = re.compile(
    r"(?P<prefix>.*?)(?<![a-z0-9])(?:b(?:and_?)?0?(?P<number>\d\d?a?)|(?P<colour>red|green|blue|nir))"
    r"(?P<suffix>(?:[_-]\d+m)?\.\w+)",
    re.IGNORECASE,
)
_THEMATIC_MAPPER_NAME = re.compile(r"L(?:T0?[45]|E0?7)")  # Landsat 4 to 7, whose band 1 is blue
_SAFE_DEPTH = 4  # directories between a Sentinel-2 band and the product's metadata

type BandFiles = tuple[str, ...]  # red, green and blue, then the image's other bands


def group_band_files(paths: Sequence[str]) -> list[str | BandFiles]:
    """Return `paths`, with the band files of each image replaced by one tuple at the position of the first."""
    groups = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for path in paths:
        directory, name = os.path.split(path.partition("?")[0] if "://" in path else path)
        if match := _BAND_NAME.fullmatch(name):
            groups[directory, match["prefix"], match["suffix"]][
                (match["number"] or match["colour"]).lower()
            ] = path
    replacements: dict[str, BandFiles] = {}
    for (_, prefix, _), files in groups.items():
        orders = [RGB, "321"] if _THEMATIC_MAPPER_NAME.match(prefix) else [RGB, "432", "321"]
        if (order := next((order for order in orders if files.keys() >= set(order)), None)) is None:
            continue
        colour_paths = [files[key] for key in order]
        first, *others = (open_source(path, is_imagery=False).profile for path in colour_paths)
        # Sheets of a map series have such names too, but lie side by side.
        if len(first.bands) == 1 and all(
            len(other.bands) == 1 and has_same_grid(first, other) for other in others
        ):
            replacements |= dict.fromkeys(
                files.values(), tuple(dict.fromkeys((*colour_paths, *files.values())))
            )
    grouped = [replacements.get(path, path) for path in paths]
    return [
        item for index, item in enumerate(grouped) if isinstance(item, str) or item not in grouped[:index]
    ]


def open_band_files(paths: BandFiles, band_numbers: Sequence[int] | None, nodata: float | None) -> FileSource:
    """Open the product that the first three `paths` are the colour bands of or, without one, those bands alone."""
    if band_numbers:
        raise InputError(f"The names of {', '.join(paths[:3])} identify red, green and blue; omit --bands.")
    parts = [open_source(path, nodata=nodata) for path in paths[:3]]
    name = f"{parts[0].name} with {Path(parts[1].name).name} and {Path(parts[2].name).name}"
    warnings = (f"Only red, green and blue are written, not {', '.join(paths[3:])}.",) if paths[3:] else ()
    for metadata_path in _list_metadata_candidates(parts[0].name):
        product = read_product(metadata_path)
        if product and [Path(band.path) for band in product.bands] == [Path(part.name) for part in parts]:
            return replace(open_product(name, metadata_path, product, None, nodata), warnings=warnings)
    profiles = [part.profile for part in parts]
    bands = tuple(
        Band(colour, colour, profile.bands[0].scale, profile.bands[0].offset)
        for colour, profile in zip(RGB, profiles, strict=True)
    )
    # The darkest band shows whether an offset has been subtracted, and whether one is undeclared.
    profile = replace(
        profiles[0],
        bands=bands,
        colour_bands=(0, 1, 2),
        jpeg_origin=None,
        calibration=profiles[0].calibration if all(profile.calibration for profile in profiles) else None,
        candidate_ranges=(),
    )
    source = stack_bands(name, parts, [ProductBand(part.name) for part in parts], profile)
    if profile.dtype != "uint8":
        profile, _ = infer_encoding(
            profile, read_sample(source, 3), detect_fill=False, resolution=compute_ground_resolution(profile)
        )
    return replace(source, profile=profile, warnings=warnings)


def _list_metadata_candidates(path: str) -> list[str]:
    siblings = list_sibling_files(path)
    ancestors = Path(path).parents[1 : _SAFE_DEPTH + 1]
    files = [*siblings, *(str(file) for parent in ancestors for file in parent.glob("MTD_MSIL*.xml"))]
    return [
        product.path
        for product in separate_products(files)[0]
        if (found := find_reader(product.path))
        and path.startswith(found[0].get_component_prefix(product.path))
    ]
