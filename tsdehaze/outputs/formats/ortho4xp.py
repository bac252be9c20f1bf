"""JPEG textures in the orthophoto cache of Ortho4XP, the scenery builder for X-Plane."""

import glob
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import ClassVar, Self

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.directory import OutputDirectory
from tsdehaze.outputs.storage.manifest import StoreManifest, is_inside_store
from tsdehaze.outputs.storage.stores import ConflictHandler, DirectoryStore
from tsdehaze.outputs.tiling.grids import Tile
from tsdehaze.outputs.tiling.scheme import (
    Finding,
    TilingScheme,
    format_cell_name,
    match_groups,
    read_if_exists,
)
from tsdehaze.raster.geo.footprint import Footprint
from tsdehaze.settings.output import OutputOptions

log = logging.getLogger(__name__)


class Scheme(TilingScheme):
    defaults: ClassVar = {"tile_format": "jpeg", "tile_size": 4096, "provider": "BI"}
    default_quality = 90
    variant_fields = ("imagery_dir",)
    level_range = (8, 15)
    zoom_offset = 4  # a texture at zoom level 17 covers one web tile of level 13
    has_ancestors = supports_alpha = is_exclusive = False

    @classmethod
    def from_options(cls, name: str, options: OutputOptions, path: Path, footprint: Footprint) -> Self:
        scheme = super().from_options(name, options, path, footprint)
        return replace(scheme, imagery_dir=read_imagery_dir(path, scheme.provider) or "")

    @property
    def glob_pattern(self) -> str:
        parent = {"": "*/*", "normal": "*", "code": self.provider}.get(self.imagery_dir)
        return f"Orthophotos/{parent or glob.escape(self.imagery_dir)}/{self.provider}_[0-9][0-9]/*"

    def get_stems(self, tile: Tile) -> list[str]:
        """Where each 1-degree cell has a directory, return a stem for each cell that the texture intersects."""
        if self.imagery_dir in ("", "normal"):
            parents = [format_cell_name(*cell, grouped=not self.imagery_dir) for cell in _list_cells(tile)]
        else:
            parents = [self.provider if self.imagery_dir == "code" else self.imagery_dir]
        directory = f"{self.provider}_{tile.level + self.zoom_offset}"
        return [f"Orthophotos/{parent}/{directory}/{self._format_texture_name(tile)}" for parent in parents]

    def parse_stem(self, stem: str) -> Tile:
        zoom, row, column = map(int, match_groups(r".*_([12]\d)/(\d+)_(\d+)_[^/]*", stem))
        return Tile(zoom - self.zoom_offset, row // 16, column // 16)

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        try:
            if (imagery_dir := read_imagery_dir(path, self.provider)) not in (None, self.imagery_dir):
                yield Finding(
                    "violation",
                    f"Ortho4XP looks for {self.provider} by imagery_dir={imagery_dir or 'grouped'}, and the "
                    f"textures are stored by {self.imagery_dir or 'grouped'}; write them again with --merge.",
                )
        except OptionError as error:
            yield Finding("violation", str(error))
        for name, tile in self.iter_files(path):
            if tile and name == self.get_paths(tile)[0]:
                for stale_name in self.list_stale_textures(path, tile):
                    yield Finding(
                        "warning", f"Ortho4XP does not rebuild {stale_name} from {name}; delete it."
                    )

    def list_stale_textures(self, root: Path, tile: Tile) -> list[str]:
        """Return the DDS files in Ortho4XP's default build directory that are older than the tile."""
        source = root / self.get_paths(tile)[0]
        names = (
            f"Tiles/zOrtho4XP_{format_cell_name(*cell)}/textures/{self._format_texture_name(tile)}.dds"
            for cell in _list_cells(tile)
        )
        return [
            name
            for name in names
            if (root / name).exists()
            and source.exists()
            and (root / name).stat().st_mtime < source.stat().st_mtime
        ]

    def _format_texture_name(self, tile: Tile) -> str:
        return f"{tile.row * 16}_{tile.column * 16}_{self.provider}{tile.level + self.zoom_offset}"


class Ortho4xpStore(DirectoryStore):
    """With --merge, a downloaded texture is the background, and is kept as a backup."""

    scheme: Scheme

    @property
    def conflict_handler(self) -> ConflictHandler:
        return _back_up_texture

    def check_conflicts(self, existing: StoreManifest | None) -> None:
        if not (self.is_merging and existing):  # a batch plans a merge for each input, and a cache is large
            super().check_conflicts(existing)

    def check_foreign_tiles(self, level: int) -> None:
        for tile in self.scheme.tile_grid.list_tiles(self.boxes, level):
            for name in self.scheme.get_paths(tile):
                if (self.path / name).exists() and not self.directory.is_generated_tile(name):
                    raise self._create_download_error(name)

    def _check_foreign_tile(self, name: str) -> None:
        if not self.is_merging and name.endswith(".jpg"):
            raise self._create_download_error(name)

    def _create_download_error(self, name: str) -> OutputError:
        return OutputError(
            f"{self.path / name} exists, and tsdehaze did not write it; add --merge to composite over it."
        )

    def create_report_fields(self, manifest: StoreManifest) -> dict[str, object]:
        tiles = self.scheme.tile_grid.list_tiles(self.boxes, manifest.levels[1])
        names = [name for tile in tiles for name in self.scheme.list_stale_textures(self.path, tile)]
        if not names:
            return {}
        log.warning(
            "Ortho4XP does not rebuild a DDS that exists; delete these in %s: %s", self.path, ", ".join(names)
        )
        return {"stale_textures": names}


plan = partial(plan_pyramid, store_type=Ortho4xpStore)


def read_imagery_dir(root: Path, provider: str) -> str | None:
    """Return `imagery_dir` of the provider's .lay file, "" for `grouped`, or None if `root` has no .lay file."""
    paths = {path.name.partition(".")[0]: path for path in sorted(root.glob("Providers/*/*.lay"))}
    if not paths:
        return None
    if provider not in paths:
        raise OptionError(
            f"{root / 'Providers'} has no {provider}.lay; give --provider one of {', '.join(sorted(paths))}."
        )
    text = (read_if_exists(paths[provider]) or b"").decode("utf-8-sig", errors="replace")
    entries = (line.partition("#")[0].partition("=") for line in text.splitlines())
    value = {key.strip(): value.strip() for key, _, value in entries}.get("imagery_dir", "grouped")
    if not (value and is_inside_store(value)):
        raise OptionError(
            f"{paths[provider]} has imagery_dir={value}, which is not a directory within Orthophotos; "
            "change it, or choose another --provider."
        )
    return "" if value == "grouped" else value.replace("\\", "/").strip("/")


def _list_cells(tile: Tile) -> list[tuple[int, int]]:
    """Return the south and west edge of each 1-degree cell that the tile intersects."""
    tile_count = 1 << tile.level
    west, east = (column / tile_count * 360 - 180 for column in (tile.column, tile.column + 1))
    north, south = (
        math.degrees(math.atan(math.sinh(math.pi * (1 - 2 * row / tile_count))))
        for row in (tile.row, tile.row + 1)
    )
    return [
        (latitude, longitude)
        for latitude in range(math.floor(south), math.ceil(north))
        for longitude in range(math.floor(west), math.ceil(east))
    ]


def _back_up_texture(directory: OutputDirectory, name: str) -> None:
    """Copy `name` to NAME.bak, or to NAME.1.bak and so on if another download is backed up there."""
    data = (directory.path / name).read_bytes()
    for index in count():
        backup_name = f"{name}.{index}.bak" if index else f"{name}.bak"
        if (backup := read_if_exists(directory.path / backup_name)) is None:
            directory.write(backup_name, data, durable=True)
        if backup in (None, data):
            return
