"""An X-Plane scenery package that drapes orthophotos over the terrain: textures, `.pol` files and overlay DSFs."""

import logging
import math
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import ClassVar, Self

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.storage.stores import DirectoryStore, read_merged_scheme
from tsdehaze.outputs.tiling.grids import Tile
from tsdehaze.outputs.tiling.scheme import (
    UPGRADE_REMEDY,
    Finding,
    TilingScheme,
    format_cell_name,
    match_groups,
    read_if_exists,
)
from tsdehaze.raster.geo.footprint import Footprint
from tsdehaze.settings.output import OutputOptions

_METRES_PER_DEGREE = 111_195
_MIN_TILE_SIZE = 256
_DSFTOOL_TIMEOUT_SECONDS = 600
_COMPILE_REMEDY = f"put DSFTool on the PATH and {UPGRADE_REMEDY}"

log = logging.getLogger(__name__)


class Scheme(TilingScheme):
    """Level L divides each 1-degree cell into 2^L rows and columns, since a polygon must lie within its DSF."""

    defaults: ClassVar = {"grid": "degrees", "tile_format": "dds", "tile_size": 2048}
    max_tile_size = 4096
    level_range = (0, 12)
    has_ancestors = False
    glob_pattern = "orthophotos/*/*.dds"

    @classmethod
    def from_options(cls, name: str, options: OutputOptions, path: Path, footprint: Footprint) -> Self:
        if (options.tile_size or _MIN_TILE_SIZE) < _MIN_TILE_SIZE:
            raise OptionError(
                f"--tile-size is {options.tile_size}, but the minimum for {name} is {_MIN_TILE_SIZE}."
            )
        if not options.tile_size and (existing := read_merged_scheme(path, name, options)):
            options = replace(options, tile_size=existing.tile_size)
        return super().from_options(name, options, path, footprint)

    def get_stems(self, tile: Tile) -> list[str]:
        cell_name, count = format_cell_name(*_get_cell(tile)), 1 << tile.level
        return [f"orthophotos/{cell_name}/L{tile.level:02}_R{tile.row % count}_C{tile.column % count}"]

    def parse_stem(self, stem: str) -> Tile:
        pattern = r".*/([+-]\d\d)([+-]\d{3})/L(\d\d)_R(\d+)_C(\d+)"
        south, west, level, row, column = map(int, match_groups(pattern, stem))
        return Tile(level, (89 - south << level) + row, (west + 180 << level) + column)

    def build_metadata(self, root: Path, manifest: StoreManifest, title: str) -> dict[str, bytes | None]:
        files: dict[str, bytes | None] = dict(self._build_text_files(root))
        dsftool = shutil.which("DSFTool")
        for name in [name for name in files if name.endswith(".txt")]:
            files[_get_dsf_name(name)] = _compile_dsf(dsftool, name, files[name] or b"") if dsftool else None
        return files

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        for name, content in self._build_text_files(path).items():
            if (stored := read_if_exists(path / name)) is None:
                yield Finding("violation", f"{name} is missing; {UPGRADE_REMEDY}.")
            elif not all(line in stored.splitlines() for line in _select_references(content)):
                yield Finding("violation", f"{name} does not refer to its textures; {UPGRADE_REMEDY}.")
            elif name.endswith(".txt"):
                for line in sorted(set(_select_references(stored)) - set(_select_references(content))):
                    yield Finding(
                        "violation", f"{name} has {line.decode(errors='replace')}, with no texture."
                    )
        yield from self.check_compiled_files(path)

    def check_compiled_files(self, root: Path) -> Iterator[Finding]:
        for cell, tiles in self._group_tiles(root).items():
            name = _get_dsf_name(_get_text_name(cell))
            if (dsf := read_if_exists(root / name)) is None:
                yield Finding(
                    "warning", f"X-Plane shows nothing until {name} is compiled; {_COMPILE_REMEDY}."
                )
            elif not dsf.startswith(b"7z") and not all(
                self._get_pol_name(tile).encode() in dsf for tile in tiles
            ):
                yield Finding("violation", f"{name} lacks some of the textures; {_COMPILE_REMEDY}.")

    def _group_tiles(self, root: Path) -> dict[tuple[int, int], list[Tile]]:
        tiles_by_cell = defaultdict(list)
        for tile in sorted(tile for _, tile in self.iter_files(root) if tile):
            tiles_by_cell[_get_cell(tile)].append(tile)
        return tiles_by_cell

    def _get_pol_name(self, tile: Tile) -> str:
        return f"{self.get_stems(tile)[0]}.pol"

    def _build_text_files(self, root: Path) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for cell, tiles in self._group_tiles(root).items():
            files |= {self._get_pol_name(tile): self._build_pol(tile) for tile in tiles}
            files[_get_text_name(cell)] = self._build_dsf_text(cell, tiles)
        return files

    def _build_pol(self, tile: Tile) -> bytes:
        west, south, east, north = self.tile_grid.get_bounds(tile)
        latitude, longitude = (south + north) / 2, (west + east) / 2
        height = (north - south) * _METRES_PER_DEGREE
        width = height * math.cos(math.radians(latitude))
        # Finer levels draw on top, and all beneath an airport's pavement. Offsets range from -5 to 5.
        layer_group = f"terrain {tile.level + 1}" if tile.level < 5 else f"beaches {tile.level - 10}"
        return _join_lines(
            "A",
            "850",
            "DRAPED_POLYGON",
            "",
            f"TEXTURE_NOWRAP {PurePosixPath(self.get_paths(tile)[0]).name}",
            f"SCALE {width:.1f} {height:.1f}",
            f"LOAD_CENTER {latitude:.6f} {longitude:.6f} {math.hypot(width, height):.0f} {self.tile_size}",
            f"LAYER_GROUP {layer_group}",
        )

    def _build_dsf_text(self, cell: tuple[int, int], tiles: Sequence[Tile]) -> bytes:
        south, west = cell
        properties = {"planet": "earth", "overlay": 1, "creation_agent": "tsdehaze"}
        properties |= {"west": west, "east": west + 1, "north": south + 1, "south": south}
        # DSFTool stores coordinates in 16 bits of a division: 5 cm with 32 divisions.
        lines = ["A", "800", "DSF2TEXT", "", "DIVISIONS 32"]
        lines += (f"PROPERTY sim/{key} {value}" for key, value in properties.items())
        lines += (f"POLYGON_DEF {self._get_pol_name(tile)}" for tile in tiles)
        for index, tile in enumerate(tiles):
            bounds = self.tile_grid.get_bounds(tile)
            # The parameter 65535 marks texture coordinates. The winding is anticlockwise, and t is 1 in the north.
            lines += f"BEGIN_POLYGON {index} 65535 4", "BEGIN_WINDING"
            lines += (
                f"POLYGON_POINT {bounds[2 * s]:.9f} {bounds[2 * t + 1]:.9f} {s} {t}"
                for s, t in ((0, 0), (1, 0), (1, 1), (0, 1))
            )
            lines += "END_WINDING", "END_POLYGON"
        return _join_lines(*lines)


class XplaneStore(DirectoryStore):
    scheme: Scheme

    def check_conflicts(self, existing: StoreManifest | None) -> None:
        """The DSF of another program, such as an airport from WorldEditor, is never replaced."""
        names = [_get_text_name(_get_cell(tile)) for tile in self.scheme.tile_grid.list_tiles(self.boxes, 0)]
        self.directory.check_no_conflicts([*names, *map(_get_dsf_name, names)], existing)
        super().check_conflicts(existing)

    def create_report_fields(self, manifest: StoreManifest) -> dict[str, object]:
        findings = list(self.scheme.check_compiled_files(self.path))
        if findings:
            log.warning("%s", findings[0].message)
        return {"dsf_compiled": not findings}


plan = partial(plan_pyramid, store_type=XplaneStore)


def _get_cell(tile: Tile) -> tuple[int, int]:
    """Return the south and west edge of the tile's 1-degree cell."""
    return 89 - (tile.row >> tile.level), (tile.column >> tile.level) - 180


def _get_text_name(cell: tuple[int, int]) -> str:
    return f"Earth nav data/{format_cell_name(*cell, grouped=True)}.txt"


def _get_dsf_name(text_name: str) -> str:
    return text_name.removesuffix(".txt") + ".dsf"


def _join_lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _select_references(content: bytes) -> list[bytes]:
    return [line for line in content.splitlines() if line.startswith((b"TEXTURE_NOWRAP ", b"POLYGON_DEF "))]


def _compile_dsf(dsftool: str, name: str, text: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        text_path, dsf_path = Path(directory, "overlay.txt"), Path(directory, "overlay.dsf")
        text_path.write_bytes(text)
        try:
            process = subprocess.run(
                [dsftool, "--text2dsf", text_path, dsf_path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_DSFTOOL_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = str(error)
        else:
            if not process.returncode and (dsf := read_if_exists(dsf_path)):
                return dsf
            cause = (
                f"exit status {process.returncode}: {process.stdout[-500:].decode(errors='replace').strip()}"
            )
    raise OutputError(f"{dsftool} cannot compile {name} ({cause}); update it, or remove it from the PATH.")
