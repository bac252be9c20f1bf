"""Validation of an output: file names, tile sizes, ancestors, decoding, and the rules of its consumers."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from operator import add
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
from affine import Affine

from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.core.runner import Runner
from tsdehaze.outputs.codecs import tiles as codecs
from tsdehaze.outputs.image_file import find_image_errors, list_world_files
from tsdehaze.outputs.storage.database import (
    DatabaseScheme,
    iter_tile_paths,
    open_database,
    read_manifest,
    read_tile,
    upgrade_database,
)
from tsdehaze.outputs.storage.directory import OutputDirectory, has_tile_signature
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.tiling.grids import Tile, TileReader
from tsdehaze.outputs.tiling.scheme import Finding, TilingScheme, iter_scheme_types
from tsdehaze.raster.io.source import open_source
from tsdehaze.settings.formats import find_format_by_suffix

_MAX_LISTED_ERRORS = 1000
_BATCH_SIZE = 20_000  # tile paths held in memory at a time
_SQLITE_SIGNATURE = b"SQLite format 3\0"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass
class Validation:
    """`checked` counts tiles or files. `faults` lists the first 1,000 of `fault_count` error messages.

    `damage_count` of them are damaged data; the others break a consumer's rule. `warnings` do not affect `ok`.
    """

    path: str
    format: str
    checked: int = 0
    fault_count: int = 0
    faults: list[str] = field(default_factory=list)
    damage_count: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.fault_count

    def add(self, *errors: str) -> None:
        self.add_findings(Finding("damage", error) for error in errors)

    def add_findings(self, findings: Iterable[Finding]) -> None:
        for severity, message in findings:
            self.fault_count += severity != "warning"
            self.damage_count += severity == "damage"
            messages = self.warnings if severity == "warning" else self.faults
            if len(messages) < _MAX_LISTED_ERRORS:
                messages.append(message)


def validate_output(path: Path, runner: Runner) -> Validation:
    try:
        if path.is_dir():
            return _validate_directory(path, runner)
        if (signature := _read_signature(path)) == _SQLITE_SIGNATURE:
            return _validate_database(path, runner)
    except OSError as error:
        raise _create_unreadable_error(path, error) from error
    if list_world_files(path) and (spec := find_format_by_suffix(path.suffix)):
        result = Validation(str(path), spec.name, checked=1)
        result.add(*find_image_errors(path))
        return result
    if not signature.startswith(_TIFF_SIGNATURES):
        raise _create_unknown_format_error(path)
    result = Validation(str(path), "gtiff", checked=1)
    result.add(*_find_tiff_errors(path, runner.worker_count))
    return result


def is_store_directory(path: Path) -> bool:
    return bool(OutputDirectory(path).find_state_file("store.json") or _infer_manifest(path))


def upgrade_output(path: Path) -> None:
    """Migrate a tile store of an earlier release, and rewrite its metadata. Anything else is left as it is."""
    if path.is_dir():
        if (manifest := OutputDirectory(path).read_manifest()) and manifest.scheme:
            with (directory := OutputDirectory(path, manifest.scheme.state_directory)).acquire_lock():
                directory.upgrade_store(rewrites_metadata=True)
    elif path.is_file() and _read_signature(path) == _SQLITE_SIGNATURE:
        upgrade_database(path)


def _read_signature(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(len(_SQLITE_SIGNATURE))
    except OSError as error:
        raise _create_unreadable_error(path, error) from error


def _infer_manifest(path: Path) -> StoreManifest | None:
    """Return a manifest for a store of another program, if its format can be recognised."""
    scheme = next(filter(None, (type_.detect_scheme(path) for type_ in iter_scheme_types())), None)
    return StoreManifest(scheme.format, (-180, -90, 180, 90), scheme) if scheme else None


def _validate_directory(path: Path, runner: Runner) -> Validation:
    manifest = OutputDirectory(path).read_manifest() or _infer_manifest(path)
    if manifest is None:
        raise _create_unknown_format_error(path)
    result, scheme = Validation(str(path), manifest.format), manifest.scheme
    if manifest.unfinished:
        result.add("A job that was writing here has not finished; run it again.")
    files = [name for name in manifest.files if not scheme or name in scheme.metadata_files]
    _check_items(result, runner, partial(_check_file, path), iter(files))
    if scheme:
        result.checked = 0
        try:
            has_predecessor = scheme.has_predecessor(path)
        except OutputError as error:  # a broken chain of stores
            result.add_findings([Finding("violation", str(error))])
            return result
        _check_store_rules(result, path, manifest)
        levels = scheme.level_range if scheme.requires_all_levels else manifest.levels
        for variant in scheme.list_variants(path):
            _check_tile_files(
                result, runner, path, replace(manifest, scheme=variant, levels=levels), has_predecessor
            )
        if result.checked or not has_predecessor:
            _check_tile_count(result, manifest)
    return result


def _check_tile_files(
    result: Validation, runner: Runner, root: Path, manifest: StoreManifest, has_predecessor: bool
) -> None:
    scheme = manifest.scheme
    assert scheme is not None
    tiles = scheme.iter_files(root)
    if not scheme.is_exclusive:
        tiles = (
            (name, tile) for name, tile in tiles if tile and has_tile_signature((root / name).read_bytes())
        )
    read_inherited = scheme.open_reader(root) if has_predecessor else None
    check = partial(_check_tile, manifest, partial(_read_file, root, scheme), read_inherited)
    _check_items(result, runner, check, tiles)


def _validate_database(path: Path, runner: Runner) -> Validation:
    result = Validation(str(path), path.suffix.lstrip("."))
    try:
        with open_database(path) as connection:
            manifest = read_manifest(connection, path)
            if manifest is None or not isinstance(manifest.scheme, DatabaseScheme):
                raise _create_unknown_format_error(path)
            result.format, scheme = manifest.format, manifest.scheme
            result.add(*(text for (text,) in connection.execute("PRAGMA quick_check") if text != "ok"))
            check = partial(_check_tile, manifest, partial(_read_row, path, scheme), None)
            _check_items(
                result,
                runner,
                check,
                ((name, scheme.parse_path(name)) for name in iter_tile_paths(connection, scheme)),
            )
            _check_tile_count(result, manifest)
        _check_store_rules(result, path, manifest)
    except OutputError as error:
        result.add(str(error))
    return result


def _check_items[Item](
    result: Validation, runner: Runner, check: Callable[[Item], list[Finding]], items: Iterator[Item]
) -> None:
    for batch in batched(items, _BATCH_SIZE):
        result.checked += len(batch)
        for findings in runner.map("check", check, batch):
            result.add_findings(findings)


def _check_store_rules(result: Validation, path: Path, manifest: StoreManifest) -> None:
    assert manifest.scheme is not None
    try:
        result.add_findings(manifest.scheme.check_store(path, manifest))
    except (ElementTree.ParseError, ValueError, OSError) as error:
        if not result.damage_count:  # otherwise the file has been reported
            result.add(f"The metadata cannot be read ({error}).")


def _check_tile_count(result: Validation, manifest: StoreManifest) -> None:
    if not result.checked:
        result.add("There is no tile.")
    elif manifest.tiles not in (None, result.checked):
        result.add(f"{manifest.tiles:,} tiles were written, and {result.checked:,} are there.")


def _read_file(root: Path, scheme: TilingScheme, tile: Tile, *, needs_data: bool) -> bytes | None:
    """Return the tile's data, or None if it is missing. Without `needs_data`, an existing tile gives b""."""
    paths = [root / name for name in scheme.get_paths(tile)]
    if not all(path.is_file() for path in paths):
        return None
    copies = {path.read_bytes() if needs_data else b"" for path in paths}
    if len(copies) > 1:
        raise ValueError("differs from its copy in the directory of another 1-degree cell")
    return copies.pop()


def _read_row(path: Path, scheme: DatabaseScheme, tile: Tile, *, needs_data: bool) -> bytes | None:
    return read_tile(path, scheme, tile)


def _check_tile(
    manifest: StoreManifest,
    read_data: Callable[..., bytes | None],
    read_inherited: TileReader | None,
    entry: tuple[str, Tile | None],
) -> list[Finding]:
    """`read_inherited` also sees the store's predecessors, and is None if there are none."""
    (name, tile), scheme, (coarsest, finest) = entry, manifest.scheme, manifest.levels
    assert scheme is not None
    if tile is None or name not in scheme.get_paths(tile):
        return [Finding("damage", f"{name} is not the name of a tile.")]
    if not coarsest <= tile.level <= finest:
        return [Finding("damage", f"{name} is of a level that the store does not have.")]
    if read_inherited and read_inherited(tile) is None:  # an empty file, which deletes the predecessor's tile
        return []
    findings = []
    if scheme.has_ancestors and tile.level > coarsest:
        parent = read_inherited(tile.parent) if read_inherited else read_data(tile.parent, needs_data=False)
        if parent is None:
            findings.append(
                Finding("damage", f"{name} lacks its parent, {scheme.get_paths(tile.parent)[0]}.")
            )
    try:
        data = read_data(tile, needs_data=True)
        if not isinstance(data, bytes):
            raise ValueError("is missing, or one of its copies is")
        scheme.decode_tile(data, tile)
        if codecs.detect_extension(data) not in (
            scheme.extension,
            "png" if scheme.allows_png_fallback else None,
        ):
            raise ValueError(f"is not a {scheme.extension} file")
        if violation := scheme.find_tile_violation(data, manifest):
            findings.append(Finding("violation", f"{name} {violation}."))
    except (ValueError, OSError) as error:
        findings.append(Finding("damage", f"{name} {error}."))
    return findings


def _check_file(root: Path, name: str) -> list[Finding]:
    return [Finding("damage", error) for error in _find_file_errors(root, name)]


def _find_file_errors(root: Path, name: str) -> list[str]:
    path = root / name
    if not path.is_file():
        return [f"{name} is missing."]
    if path.suffix == ".tif":
        return _find_tiff_errors(path, 1)
    try:
        if path.suffix in (".xml", ".vrt"):
            ElementTree.parse(path)
        elif path.suffix in (".json", ".geojson"):
            json.loads(path.read_bytes())
        elif path.suffix == ".tfw":
            _check_world_file(path)
        elif path.suffix == ".inf" and b"[Destination]" not in path.read_bytes():
            raise ValueError("it has no destination")
    except (ElementTree.ParseError, ValueError, OSError) as error:
        return [f"{name} is damaged ({error})."]
    return []


def _check_world_file(path: Path) -> None:
    """Raise ValueError unless `path` puts the corners of its GeoTIFF within 0.01 px of where its tags do."""
    a, d, b, e, c, f = map(float, path.read_text().split())
    try:
        profile = open_source(path.with_suffix(".tif"), is_imagery=False).profile
    except InputError:  # reported for the GeoTIFF
        return
    if transform := profile.georeference.transform:
        to_pixels = ~transform @ Affine(a, b, c, d, e, f) @ Affine.translation(-0.5, -0.5)
        corners = [(0, 0), (profile.width, 0), (0, profile.height)]
        if not np.allclose([to_pixels @ corner for corner in corners], corners, rtol=0, atol=0.01):
            raise ValueError("it contradicts the GeoTIFF's transform")


def _find_tiff_errors(path: Path, worker_count: int) -> list[str]:
    """Decode every tile of every level and mask with tifffile, since GDAL ignores some checksum errors."""
    try:
        open_source(path, is_imagery=False)
        with tifffile.TiffFile(path) as tiff:
            is_generated = "TSDEHAZE_VERSION" in (tiff.gdal_metadata or "")
            for page in map(tiff.pages.get, range(len(tiff.pages))):
                if max(map(add, page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
                    raise ValueError("it is truncated")
                if is_generated and not all((*page.dataoffsets, *page.databytecounts)):  # never sparse
                    raise ValueError("its tile index contains zeros")
                deque(page.segments(maxworkers=worker_count, buffersize=1 << 22), maxlen=0)
    except InputError as error:
        return [str(error)]
    except Exception as error:  # tifffile and its codecs raise many types on corrupt data
        return [f"{path} cannot be read ({error})."]
    return []


def _create_unreadable_error(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be read ({error.strerror}); give the output of a tsdehaze run.")


def _create_unknown_format_error(path: Path) -> InputError:
    return InputError(
        f"{path} is no GeoTIFF, no CDB and no store that tsdehaze wrote; give the --out of a run or a batch."
    )
