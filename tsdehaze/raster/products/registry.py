"""The product readers, and the recognition of products among files."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH119, PTH120

import os
import re
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

from tsdehaze.core.errors import InputError
from tsdehaze.raster.products import dimap, landsat, maxar, planet, sentinel2
from tsdehaze.raster.products.definition import Product, ProductReader

READERS: tuple[ProductReader, ...] = (sentinel2, landsat, planet, dimap, maxar)  # type: ignore[assignment]
# A cheap test that passes every name that a reader matches.
_CANDIDATE_NAME = re.compile(r"\.(xml|txt|json|til|imd)$|_analytic", re.IGNORECASE)


class ProductFile(NamedTuple):
    """The file that stands for a product. `identifier` is empty if its directory has the product's name."""

    path: str
    identifier: str


def find_reader(path: str) -> tuple[ProductReader, re.Match[str]] | None:
    name = os.path.basename(path)
    if _CANDIDATE_NAME.search(name) and not name.startswith("."):
        for reader in READERS:
            if match := reader.NAME_PATTERN.fullmatch(name):
                return reader, match
    return None


def read_product(path: str) -> Product | None:
    """Return None unless `path` stands for a product."""
    if not (found := find_reader(path)):
        return None
    try:
        return found[0].read_product(path)
    except (LookupError, ValueError, ArithmeticError, ParseError) as error:
        cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} cannot be read as a product ({cause}); check that it is the provider's unchanged colour product, "
            "or give its image files instead."
        ) from error


def separate_products(paths: Iterable[str]) -> tuple[list[ProductFile], list[str]]:
    """Return the products among `paths`, and the paths that belong to none.

    Panchromatic products are omitted if their provider's others include a colour product, as a bundle does.
    """
    paths = list(paths)
    matches = {path: found for path in paths if (found := find_reader(path))}
    if not matches:
        return [], paths
    readers = {reader for reader, _ in matches.values()}
    colour_readers = {
        reader for reader, match in matches.values() if not match.groupdict().get("panchromatic")
    }
    products = {
        (os.path.dirname(path), match["id"]): ProductFile(path, match["id"])
        for path, (reader, match) in sorted(matches.items())
        if not (match.groupdict().get("panchromatic") and reader in colour_readers)
    }
    prefixes = sorted({reader.get_component_prefix(path) for path, (reader, _) in matches.items()})
    patterns = [reader.ANCILLARY_PATTERN for reader in readers if reader.ANCILLARY_PATTERN]

    def is_component(path: str) -> bool:
        index = bisect_right(prefixes, path)
        return (
            path in matches
            or path.startswith(tuple(prefixes[max(index - 2, 0) : index]))
            or any(pattern.search(path) for pattern in patterns)
        )

    return sorted(products.values()), [path for path in paths if not is_component(path)]
