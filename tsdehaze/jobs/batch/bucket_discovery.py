"""Finding a batch's inputs under a prefix in object storage."""

import glob
import os
from itertools import takewhile
from pathlib import Path, PurePosixPath

from tsdehaze.core.errors import OptionError
from tsdehaze.core.object_storage import fetch_object_info, list_objects
from tsdehaze.core.work_directory import WORK_DIRECTORY_SUFFIX
from tsdehaze.jobs.batch.discovery import Entry, Inputs, check_has_entries, classify_files
from tsdehaze.pipeline.replica import Replica
from tsdehaze.pipeline.staging import Staging
from tsdehaze.raster.imagery import is_raster_name
from tsdehaze.raster.io.archives import is_archive_name
from tsdehaze.raster.products.registry import separate_products
from tsdehaze.raster.tiles.layouts import match_tile_path


def list_bucket_inputs(source: str, out: str, staging: Staging) -> Inputs:
    """Return the inputs of a prefix, a glob or one object, except under `out`.

    Rasters stay in the bucket. Products, archives and tile directories are downloaded to `staging`.
    """
    prefix, pattern = _split_source(source)
    if prefix == out and not pattern:
        raise OptionError(f"{out} is the input directory; choose another --out.")
    root = staging.get_local_path(prefix)
    names = {
        str(root / name): name
        for name in list_objects(prefix)
        if not (f"{prefix}/{name}".startswith(f"{out}/") or _is_hidden(name))
    }
    selected = {
        path for path, name in names.items() if not pattern or PurePosixPath(name).full_match(pattern)
    }
    products, others = separate_products(names)
    local_paths = {path for path in others if path in selected and is_archive_name(path)}
    if any(product.path in selected for product in products):
        local_paths |= names.keys() - set(others)
    tile_roots = {match.root for path in selected if (match := match_tile_path(path))}
    tile_prefixes = tuple(os.path.join(tile_root, "") for tile_root in tile_roots)
    local_paths |= {path for path in others if path.startswith(tile_prefixes)}
    if local_paths:
        replica = Replica.for_output(prefix, root.parent, is_directory=True)
        replica.includes_name = lambda name: str(root.parent / name) in local_paths
        replica.pull_files()
    remote_entries = [
        Entry(f"{prefix}/{names[path]}", os.path.splitext(str(Path(names[path])))[0])
        for path in others
        if path in selected and path not in local_paths and is_raster_name(path)
    ]
    inputs = classify_files(sorted(local_paths), [], str(root), remote_entries)
    # A tile directory is one mosaic, so a pattern selects it entirely.
    entries = [entry for entry in inputs.entries if entry.path in selected or entry.path not in names]
    inputs = inputs._replace(entries=entries, anchor=prefix, relative_source=pattern or ".")
    check_has_entries(inputs, source, out)
    return inputs


def _split_source(source: str) -> tuple[str, str]:
    """Return the prefix before the first wildcard, and the pattern after it or ""."""
    if glob.has_magic(source):
        prefix = "/".join(takewhile(lambda part: not glob.has_magic(part), source.split("/")))
        return prefix, source[len(prefix) + 1 :]
    if (info := fetch_object_info(source)) and info.size:
        prefix, _, name = source.rpartition("/")
        return prefix, name
    return source, ""


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part.endswith(WORK_DIRECTORY_SUFFIX) for part in name.split("/")[:-1])
