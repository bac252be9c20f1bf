"""The imagery dataset of an OGC CDB: JPEG 2000 tiles in geocells, shared with other programs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.files import sync_path, translate_os_errors
from tsdehaze.outputs.codecs import jp2
from tsdehaze.outputs.codecs.tiles import encode_jp2
from tsdehaze.outputs.codecs.xml_text import create_element, serialise_document
from tsdehaze.outputs.images import Image
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.cdb_versions import VERSION_FILE, list_version_roots, read_visible_file
from tsdehaze.outputs.storage.directory import CDB_STATE_DIRECTORY, OutputDirectory
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.storage.stores import ConflictHandler, DirectoryStore
from tsdehaze.outputs.tiling.grids import Tile, TileReader
from tsdehaze.outputs.tiling.scheme import UPGRADE_REMEDY, Finding, TilingScheme, format_degrees, match_groups
from tsdehaze.raster.geo.footprint import Footprint
from tsdehaze.settings.output import SELECTORS_PATTERN, OutputOptions

_YEARLY_SELECTORS = "S001_T001"
_ROOT_ENTRIES = {"Metadata", "GTModel", "MModel", "Tiles", "Navigation", "ExtMetadata"}
_REQUIRED_DIRECTORIES = ("Metadata/Schema", "Metadata/Stylesheet")
_SIGNS = str.maketrans("NESWC", "++---")


class Scheme(TilingScheme):
    defaults: ClassVar = {"grid": "geocells", "tile_format": "jp2", "tile_size": 1024}
    default_quality = 100
    variant_fields = ("selectors",)
    state_directory = CDB_STATE_DIRECTORY
    level_range = (-10, 23)
    requires_all_levels = True
    supports_alpha = False

    @classmethod
    def from_options(cls, name: str, options: OutputOptions, path: Path, footprint: Footprint) -> Self:
        scheme = super().from_options(name, options, path, footprint)
        return scheme.select_component(options.selectors or _YEARLY_SELECTORS)

    @classmethod
    def detect_scheme(cls, root: Path) -> Self | None:
        is_cdb = (root / VERSION_FILE).exists() or any(root.glob("Tiles/*/*/004_Imagery"))
        return cls("cdb", **cls.defaults) if is_cdb else None

    def select_component(self, selectors: str) -> Self:
        return replace(self, selectors="" if selectors == _YEARLY_SELECTORS else selectors)

    @property
    def component(self) -> str:
        return self.selectors or _YEARLY_SELECTORS

    @property
    def glob_pattern(self) -> str:
        return f"Tiles/*/*/004_Imagery/*/*/*_{self.component}_*"

    def build_templates(self, root: Path) -> dict[str, bytes | None]:
        """Version.xml may name a predecessor, so it is never replaced or deleted."""
        return {VERSION_FILE: _build_version_xml(), **dict.fromkeys(_REQUIRED_DIRECTORIES)}

    def open_reader(self, root: Path) -> TileReader:
        return partial(self._read_visible_tile, list_version_roots(root))

    def _read_visible_tile(self, roots: Sequence[Path], tile: Tile) -> bytes | None:
        return read_visible_file(roots, self.get_paths(tile)[0])

    def list_fallbacks(self) -> list[Self]:
        """A client that finds no monthly tile uses the quarterly one, and then the yearly one."""
        fallbacks = [_YEARLY_SELECTORS] if self.selectors else []
        if self.selectors.startswith("S003"):
            fallbacks.insert(0, f"S004_T{(int(self.selectors[-3:]) + 2) // 3:03}")
        return [self.select_component(selectors) for selectors in fallbacks]

    def list_variants(self, root: Path) -> list[Self]:
        components = {_parse_selectors(path.name) for path in root.glob("Tiles/*/*/004_Imagery/*/*/*")}
        return [self.select_component(selectors) for selectors in sorted(filter(None, components))]

    def has_predecessor(self, root: Path) -> bool:
        return len(list_version_roots(root)) > 1

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        if not (path / VERSION_FILE).is_file():
            yield Finding("damage", f"{VERSION_FILE} is missing.")
        for name in sorted({entry.name for entry in path.iterdir()} - _ROOT_ENTRIES):
            remedy = UPGRADE_REMEDY if name == TilingScheme.state_directory else "move it"
            yield Finding("violation", f"The standard does not permit {name} in the root of a CDB; {remedy}.")
        for name in _REQUIRED_DIRECTORIES:
            if not (path / name).is_dir():
                yield Finding("violation", f"The directory {name} is missing; create it.")
        if not self.selectors and OutputDirectory(path).read_manifest():
            for name in self._iter_hidden_geocells(path):
                yield Finding(
                    "warning", f"Clients prefer the monthly or quarterly imagery in {name} to the yearly."
                )

    def _iter_hidden_geocells(self, root: Path) -> Iterator[str]:
        roots = list_version_roots(root)
        for directory in sorted(root.glob("Tiles/*/*/004_Imagery")):
            name = directory.relative_to(root).as_posix()
            paths = (path for root in roots for path in (root / name).glob("LC/U0/*_S00[34]_*"))
            if any(path.stat().st_size for path in paths):
                yield name

    def find_tile_violation(self, data: bytes, manifest: StoreManifest) -> str | None:
        if jp2.find_empty_comment(data) is None:
            return None
        remedy = f"; {UPGRADE_REMEDY}" if manifest.is_outdated else ""
        return f"has an empty comment marker, which is invalid JPEG 2000{remedy}"

    def iter_upgraded_tiles(self, root: Path) -> Iterator[tuple[str, bytes]]:
        for name, _, data in self._iter_signed_tiles(root):
            if (upgraded := jp2.remove_empty_comment(data)) != data:
                yield name, upgraded

    def get_stems(self, tile: Tile) -> list[str]:
        count = 1 << max(tile.level, 0)
        (cell_row, down), (cell_column, right) = divmod(tile.row, count), divmod(tile.column, count)
        south, west = 89 - cell_row, cell_column * 360 // self.tile_grid.get_zone(tile).columns - 180
        latitude, longitude = format_degrees(south, "NS", 2), format_degrees(west, "EW", 3)
        lod = f"L{tile.level:02}" if tile.level >= 0 else f"LC{-tile.level:02}"
        up = count - 1 - down
        directory = f"Tiles/{latitude}/{longitude}/004_Imagery/{lod if tile.level >= 0 else 'LC'}/U{up}"
        return [f"{directory}/{latitude}{longitude}_D004_{self.component}_{lod}_U{up}_R{right}"]

    def parse_stem(self, stem: str) -> Tile:
        fields = match_groups(r".*/([NS]\d\d)([EW]\d{3})_D004_S..._T..._L(C?\d\d)_U(\d+)_R(\d+)", stem)
        south, west, level, up, right = (int(field.translate(_SIGNS)) for field in fields)
        count = 1 << max(level, 0)
        row = (90 - south) * count - 1 - up
        zone = self.tile_grid.get_zone(Tile(level, row, 0))
        return Tile(level, row, (west + 180) * zone.columns // 360 * count + right)

    def _encode_image(self, image: Image, tile: Tile, quality: int) -> bytes:
        return encode_jp2(image, quality, self.tile_grid.get_transform(tile))


class CdbStore(DirectoryStore):
    """Always merges, but replaces foreign imagery (which tsdehaze did not write) only with --merge."""

    scheme: Scheme

    @property
    def conflict_handler(self) -> ConflictHandler:
        return _mark_foreign_geocell if self.options.merge else _reject_foreign_imagery

    def check_conflicts(self, existing: StoreManifest | None) -> None:
        root = self.path.resolve()
        if outer := next((parent for parent in root.parents if (parent / VERSION_FILE).exists()), None):
            raise OutputError(
                f"{root} lies within the CDB {outer}, which the standard forbids; give --out that root."
            )
        if not root.parents:
            raise OutputError(
                f"{root} is the root of a drive, which a CDB may not be; give --out a directory."
            )
        roots = list_version_roots(self.path)
        with translate_os_errors(self.path):
            if not self.options.selectors:
                self._check_not_hidden(roots)
        if not self.options.merge:
            self.check_foreign_tiles(0)

    def check_foreign_tiles(self, level: int) -> None:
        """Check every level, since a merge rewrites ancestors and descendants."""
        with translate_os_errors(self.path):
            for geocell in self.scheme.tile_grid.list_tiles(self.boxes, 0):
                self._check_geocell(geocell)

    def _check_geocell(self, geocell: Tile) -> None:
        name = self.scheme.get_paths(geocell)[0]
        if not (self.path / (dataset_name := name.rsplit("/", 3)[0])).is_dir():
            return
        if self.directory.find_state_file(_format_marker_name(name)):
            _reject_foreign_imagery(self.directory, dataset_name)
        has_manifest = False
        for name in self._iter_existing_tiles(self.path, geocell):
            if _parse_selectors(name) != self.scheme.component or not (self.path / name).stat().st_size:
                continue
            # Without a manifest the markers are lost too, so a signature proves nothing.
            has_manifest = has_manifest or self.directory.read_manifest() is not None
            if not (has_manifest and self.directory.is_generated_tile(name)):
                _reject_foreign_imagery(self.directory, name)

    def _check_not_hidden(self, roots: Sequence[Path]) -> None:
        for geocell in self.scheme.tile_grid.list_tiles(self.boxes, 0):
            for root in roots:
                for name in self._iter_existing_tiles(root, geocell):
                    selectors = _parse_selectors(name)
                    if selectors != _YEARLY_SELECTORS and read_visible_file(roots, name):
                        raise OptionError(
                            f"Clients prefer {root / name} to yearly imagery, so the new tiles would be hidden; "
                            f"give --selectors {selectors} to update it, or --selectors {_YEARLY_SELECTORS}."
                        )

    def _iter_existing_tiles(self, root: Path, geocell: Tile) -> Iterator[str]:
        """List only the row directories that intersect `boxes`; a geocell can hold millions of tiles."""
        scheme = self.scheme
        for level in range(scheme.level_range[0], scheme.level_range[1] + 1):
            extent = geocell.index_rect.scale_up(1 << max(level, 0))
            if not (root / scheme.get_paths(Tile(level, extent.top, extent.left))[0]).parents[1].is_dir():
                continue
            for rect in (
                rect.intersect(extent) for rect in scheme.tile_grid.find_tile_ranges(self.boxes, level)
            ):
                for row in range(rect.top, rect.bottom) if rect.area > 0 else ():
                    row_name = scheme.get_paths(Tile(level, row, rect.left))[0].rpartition("/")[0]
                    for path in (root / row_name).glob("*"):
                        if not (selectors := _parse_selectors(name := f"{row_name}/{path.name}")):
                            continue
                        tile = scheme.parse_path(name.replace(selectors, scheme.component))
                        if tile and tile.level == level and rect.left <= tile.column < rect.right:
                            yield name


plan = partial(plan_pyramid, store_type=CdbStore)


def _reject_foreign_imagery(directory: OutputDirectory, name: str) -> None:
    raise OutputError(
        f"{directory.path / name} holds imagery that tsdehaze did not write; "
        "add --merge to composite over it, or change --out."
    )


def _mark_foreign_geocell(directory: OutputDirectory, tile_name: str) -> None:
    """Call before replacing a foreign tile: its replacement is signed, but keeps foreign pixels."""
    marker_path = directory.metadata_directory / _format_marker_name(tile_name)
    if not marker_path.exists():
        marker_path.touch()
        sync_path(marker_path.parent)


def _format_marker_name(tile_name: str) -> str:
    _, latitude, longitude, *_ = tile_name.split("/")
    return f"foreign-{latitude}{longitude}"


def _parse_selectors(name: str) -> str | None:
    """Return the selectors in the file name of a yearly, monthly or quarterly tile."""
    match = re.search(f"_({SELECTORS_PATTERN})_[^/]*$", name)
    return match[1] if match else None


def _build_version_xml() -> bytes:
    comment = create_element("Comment", "Created by tsdehaze")
    specification = create_element("Specification", version="1.0", authority="OGC")
    return serialise_document(
        create_element("Version", comment, specification, xmlns="http://www.opengis.net/cdb/1.0/Version")
    )
