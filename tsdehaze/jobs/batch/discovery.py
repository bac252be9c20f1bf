"""Finding a batch's inputs, and the name of each one's output."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.object_storage import is_object_url
from tsdehaze.core.redaction import is_virtual_path, redact_path
from tsdehaze.core.work_directory import WORK_DIRECTORY_SUFFIX as WORK_SUFFIX
from tsdehaze.raster.imagery import is_raster_name, iter_files, list_contents
from tsdehaze.raster.io.archives import is_archive_name, strip_archive_suffix
from tsdehaze.raster.products.registry import ProductFile, find_reader, separate_products
from tsdehaze.raster.tiles.layouts import match_tile_path
from tsdehaze.raster.tiles.tile_set import TileSet, separate_tile_sets

_MAX_LIST_BYTES = 2**28
_WEB_METADATA_FILES = ("tiles.json", "metadata.json", "tilemapresource.xml")
_CDB_DIRECTORIES = ("Metadata", "ExtMetadata", "Tiles", "GTModel", "MModel", "Navigation")


class Entry(NamedTuple):
    path: str
    stem: str  # the relative path in the mirrored tree, without a suffix


class Inputs(NamedTuple):
    entries: list[Entry]  # sorted by path
    tile_sets: dict[str, TileSet]  # by the path of the entry, which is a directory
    root: str  # the local directory that the output mirrors
    anchor: str = ""  # what moves with the archive: `root`, a list file's directory, or a prefix in a bucket
    relative_source: str = ""  # SOURCE, relative to `anchor`

    def get_relative_path(self, path: str) -> str:
        """Return the name of an input relative to `anchor`, which is the same in every copy of the archive."""
        if is_object_url(self.anchor):
            return path[len(self.anchor if is_object_url(path) else self.root) + 1 :].replace(os.sep, "/")
        if is_virtual_path(path):
            return redact_path(path)
        with suppress(ValueError):  # another drive
            return os.path.relpath(path, self.anchor).replace(os.sep, "/")
        return path


def list_inputs(source: str, out: Path) -> Inputs:
    """Return the rasters, products and tile directories of a directory, a glob or a list file, except under `out`."""
    real_out, listed_paths = os.path.realpath(out), []
    if os.path.isdir(source):
        root = os.path.abspath(source)
        if os.path.realpath(root) == real_out:
            raise OptionError(f"{out} is the input directory; choose another --out.")
        files = list(iter_files(root, real_out))
    elif os.path.isfile(source):
        paths = [os.path.abspath(source)] if _may_be_input(source) else _read_list(Path(source))
        local_directories = [os.path.dirname(path) for path in paths if "://" not in path]
        try:
            root = os.path.commonpath(local_directories) if local_directories else ""
        except ValueError:
            raise InputError(f"{source} names files on several drives; make one list for each.") from None
        files = list(_expand_directories(paths, real_out))
        # A list may name a raster with any suffix.
        listed_paths = [path for path in paths if not (_may_be_input(path) or os.path.isdir(path))]
    elif glob.has_magic(source):
        root = os.path.abspath(
            os.path.join(".", *takewhile(lambda part: not glob.has_magic(part), Path(source).parts))
        )
        output_prefix = os.path.join(real_out, "")
        matches = [
            path
            for path in map(os.path.abspath, glob.iglob(source, recursive=True))
            if WORK_SUFFIX + os.sep not in path
            and (_may_be_input(path) or os.path.isdir(path))
            and not os.path.join(os.path.realpath(path), "").startswith(output_prefix)
        ]
        files = list(_expand_directories(matches, real_out))
    else:
        raise InputError(f"{source} does not exist; specify a directory, a quoted glob, or a list file.")
    inputs = classify_files(sorted(set(files)), listed_paths, root)
    check_has_entries(inputs, source, out)
    for path, tile_set in inputs.tile_sets.items() if not os.path.isdir(source) else ():
        unselected = set(filter(match_tile_path, iter_files(path, real_out))) - {
            tile.path for tile in tile_set.tiles
        }
        if any(map(os.path.getsize, unselected)):
            raise InputError(
                f"{source} selects only some tiles of {path}, which are one mosaic; give that directory as the source."
            )
    anchor = os.path.dirname(os.path.abspath(source)) if os.path.isfile(source) else root
    return inputs._replace(
        anchor=anchor, relative_source=os.path.relpath(source, anchor).replace(os.sep, "/")
    )


def check_has_entries(inputs: Inputs, source: str, out: object) -> None:
    if not inputs.entries:
        raise InputError(
            f"{source} has no raster outside {out}; expected a suffix such as .tif, .jp2, .vrt or .png."
        )


def list_companion_files(directory: str, tile_set: TileSet) -> list[str]:
    """Return the files under `directory` that belong to `tile_set` but are not its tiles."""
    if tile_set.layout != "cdb":
        return list(filter(os.path.isfile, (os.path.join(directory, name) for name in _WEB_METADATA_FILES)))
    prefixes = tuple(os.path.join(tile_set.root, name, "") for name in _CDB_DIRECTORIES)
    tile_paths = {tile.path for tile in tile_set.tiles}
    state_prefix = os.path.join(tile_set.root, "ExtMetadata", "tsdehaze")  # describes the input's tiles
    return [
        path
        for path in iter_files(directory)
        if path.startswith(prefixes) and not path.startswith(state_prefix) and path not in tile_paths
    ]


def _may_be_input(path: str) -> bool:
    return is_raster_name(path) or is_archive_name(path) or bool(find_reader(path))


def _expand_directories(paths: Iterable[str], real_out: str) -> Iterator[str]:
    """A directory stands for the products and tiles in it, not for its other rasters."""
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        products, others = separate_products(iter_files(path, real_out))
        yield from (product.path for product in products)
        yield from (tile.path for tile_set in separate_tile_sets(others)[0] for tile in tile_set.tiles)


def classify_files(
    files: list[str], listed_paths: list[str], root: str, remote_entries: Iterable[Entry] = ()
) -> Inputs:
    products, others = separate_products(files)
    tile_sets, others = separate_tile_sets(others)
    entries = [Entry(product.path, _get_product_stem(product, root)) for product in products]
    by_directory = {max(tile_set.root, root, key=len): tile_set for tile_set in tile_sets}
    entries += [
        Entry(path, path[len(root) :].lstrip(os.sep) or os.path.basename(path)) for path in by_directory
    ]
    cdb_prefixes = tuple(
        os.path.join(tile_set.root, name, "")
        for tile_set in tile_sets
        if tile_set.layout == "cdb"
        for name in _CDB_DIRECTORIES
    )
    rasters = {
        *listed_paths,
        *(path for path in others if is_raster_name(path) and not path.startswith(cdb_prefixes)),
    }
    entries += [Entry(path, _get_relative_stem(path, root)) for path in rasters]
    entries += remote_entries
    # An archive often stays beside what was extracted from it.
    stems = {entry.stem for entry in entries} | {os.path.dirname(entry.stem) for entry in entries}
    for archive in filter(is_archive_name, others):
        if (
            stem := _get_relative_stem(strip_archive_suffix(archive) + ".zip", root).removesuffix(".SAFE")
        ) not in stems:
            entries += _list_archive_entries(archive, stem)
    return Inputs(sorted(entries), by_directory, root)


def _list_archive_entries(archive: str, stem: str) -> list[Entry]:
    try:
        contents = list_contents(archive)
    except InputError:  # reported when the input is processed
        contents = None
    if contents is None or len(contents) == 1:
        return [Entry(archive, stem)]
    products = separate_products(map(str, contents))[0]
    return [
        Entry(product.path, os.path.join(stem, os.path.basename(_get_product_stem(product, ""))))
        for product in products
    ]


def _get_product_stem(product: ProductFile, root: str) -> str:
    """Name the output after the product, and omit a directory that only repeats that name."""
    directory = os.path.dirname(product.path)
    identifier = product.identifier or os.path.basename(directory).removesuffix(".SAFE")
    if os.path.basename(directory).removesuffix(".SAFE") == identifier:
        directory = os.path.dirname(directory)
    if "://" in directory:
        return identifier
    return os.path.join(directory[len(root) :].lstrip(os.sep), identifier)


def check_unique_stems(entries: list[Entry]) -> None:
    """The comparison ignores case, as Windows and macOS do."""
    entries_by_stem: dict[str, Entry] = {}
    for entry in entries:
        if (other := entries_by_stem.setdefault(entry.stem.casefold(), entry)) is not entry:
            raise OptionError(
                f"{other.path} and {entry.path} would get the same output name; rename one, or use separate batches."
            )


def _read_list(path: Path) -> list[str]:
    """Resolve a relative name against the list's directory or, if it is not there, the working directory."""
    try:
        if path.stat().st_size > _MAX_LIST_BYTES:
            raise ValueError("it is too large")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        if "\0" in text:
            raise ValueError("it is not text")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a list of files ({error}); save one name per line, as UTF-8."
        ) from error
    names = [line.strip().strip('"') for line in text.splitlines()]
    directory, paths = os.path.dirname(os.path.abspath(path)), []
    for name in names:
        if "://" in name:
            paths.append(name)
        elif name and not name.startswith("#"):
            candidates = [
                os.path.join(base, variant)
                for variant in (name, name.replace("\\", "/"))
                for base in (directory, "")
            ]
            paths.append(os.path.abspath(next(filter(os.path.lexists, candidates), candidates[0])))
    return paths


def _get_relative_stem(path: str, root: str) -> str:
    if "://" in path:
        return os.path.splitext(Path(unquote(urlsplit(path).path)).name)[0]
    return os.path.splitext(path[len(root) :].lstrip(os.sep))[0]
