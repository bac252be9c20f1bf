"""Opening any input by its name: a raster file, a product, an archive or a tile directory."""

# Paths are strings, because pathlib would alter GDAL's virtual paths.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113, PTH114, PTH118, PTH119, PTH122, PTH207

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tsdehaze.core.errors import InputError
from tsdehaze.core.redaction import is_virtual_path
from tsdehaze.core.work_directory import WORK_DIRECTORY_SUFFIX
from tsdehaze.raster.io.archives import is_archive_name, is_existing_file, list_archive_members
from tsdehaze.raster.io.source import RASTER_SUFFIXES, FileSource, open_source
from tsdehaze.raster.products.band_files import BandFiles, group_band_files, open_band_files
from tsdehaze.raster.products.registry import find_reader, read_product, separate_products
from tsdehaze.raster.products.source import open_product
from tsdehaze.raster.tiles.source import open_tile_set
from tsdehaze.raster.tiles.tile_set import TileSet, separate_tile_sets

# Directories that GDAL opens as one dataset.
_DATASET_MARKERS = ("hdr.adf", ".zgroup", ".zarray", "zarr.json", "METADATA.DIM")


def is_raster_name(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in RASTER_SUFFIXES and not os.path.basename(path).startswith(".")


def iter_files(root: str, excluded_directory: str = "") -> Iterator[str]:
    """Yield the files under `root`, except in hidden directories, work directories and `excluded_directory`."""

    def raise_listing_error(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror}); check its permissions.")

    visited = {excluded_directory, os.path.realpath(root)}  # symlinks may form cycles
    for directory, directories, files in os.walk(root, onerror=raise_listing_error, followlinks=True):
        unvisited = {
            real_path: name
            for name in sorted(
                directories, key=lambda name: not os.path.islink(os.path.join(directory, name))
            )
            if not (name.startswith(".") or name.endswith(WORK_DIRECTORY_SUFFIX))
            and (real_path := os.path.realpath(os.path.join(directory, name))) not in visited
        }
        visited.update(unvisited)
        directories[:] = sorted(unvisited.values())
        yield from (os.path.join(directory, name) for name in files)


def list_contents(path: str) -> list[str | TileSet] | None:
    """Return the products or tile sets in a directory or an archive, or an archive's only raster.

    Return None if `path` is something else.
    """
    if os.path.isdir(path) and not any(os.path.exists(os.path.join(path, name)) for name in _DATASET_MARKERS):
        products, others = separate_products(iter_files(os.path.abspath(path)))
        return [*(product.path for product in products), *separate_tile_sets(others)[0]]
    if is_archive_name(path) and os.path.isfile(path):
        products, others = separate_products(list_archive_members(os.path.abspath(path)))
        rasters = list(filter(is_raster_name, others))
        if len(rasters) > 1:  # a quicklook may accompany the image
            rasters = [raster for raster in rasters if not raster.lower().endswith((".jpg", ".jpeg", ".png"))]
        return [product.path for product in products] or (list(rasters) if len(rasters) == 1 else [])
    return None


def expand_inputs(names: Sequence[str]) -> list[str | BandFiles]:
    """Replace each directory or archive of several products by them, and the band files of an image by a tuple."""
    expanded: list[str] = []
    for name in names:
        contents = list_contents(name) or []
        paths = [item for item in contents if isinstance(item, str)]
        expanded += paths if len(paths) == len(contents) > 1 else [name]
    return group_band_files(expanded)


def open_imagery(
    name: str | os.PathLike[str] | BandFiles,
    *,
    bands: Sequence[int] | None = None,
    nodata: float | None = None,
    reference_resolution: float | None = None,
) -> FileSource:
    """`bands` and `nodata` are as for `open_source`.

    A base layer is read only where a job needs it. Give the metres per pixel that suffice as `reference_resolution`.
    """
    if isinstance(name, tuple):
        return open_band_files(name, bands, nodata)
    name = path = os.fspath(name)
    if not is_virtual_path(name) and os.path.lexists(name):
        name = path = str(Path(name).absolute())
    elif not is_virtual_path(name) and glob.has_magic(name) and any(glob.iglob(name, recursive=True)):
        raise InputError(
            f'{name} is a pattern, not a file; use tsdehaze batch "{name}" for one output per raster, or omit the '
            "quotes to pass the files themselves."
        )
    if (contents := list_contents(name)) is not None:
        if isinstance(item := _get_only_item(name, contents), TileSet):
            return open_tile_set(name, item, bands, nodata, reference_resolution)
        path = item
    if find_reader(path) and is_existing_file(path) and (product := read_product(path)):
        return open_product(name, path, product, bands, nodata)
    source = open_source(path, bands=bands, nodata=nodata)
    return source if path == name else replace(source, files=(name, *source.files))


def list_input_files(name: str) -> Sequence[str]:
    """Return the files that the imagery or mask `name` is read from."""
    if (contents := list_contents(name)) is None and not find_reader(name):
        return open_source(name, is_imagery=False).files
    if contents and isinstance(item := _get_only_item(name, contents), TileSet):
        return [tile.path for tile in item.tiles]
    return open_imagery(name).files


def _get_only_item(name: str, contents: Sequence[str | TileSet]) -> str | TileSet:
    if len(contents) == 1:
        return contents[0]
    if own_tile_set := next(
        (item for item in contents if isinstance(item, TileSet) and item.root == os.path.abspath(name)), None
    ):
        return own_tile_set
    if contents:
        first = contents[0].root if isinstance(contents[0], TileSet) else contents[0]
        raise InputError(
            f"{name} has {len(contents)} products or tile directories; "
            f"give one, such as {first}, or use tsdehaze batch."
        )
    if os.path.isdir(name):
        raise InputError(
            f"{name} is a directory without a product or tiles; use tsdehaze batch {name} --out DIRECTORY for one "
            f"output per raster, or tsdehaze run {os.path.join(name, '*.tif')} --out FILE for one mosaic."
        )
    rasters = list(filter(is_raster_name, list_archive_members(os.path.abspath(name))))
    remedy = f"give one as {rasters[0]}" if rasters else "check its content"
    raise InputError(f"{name} has no product and {len(rasters)} rasters; {remedy}.")
