"""The base class of the tile formats: grid, file names, codec and metadata."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from tsdehaze.core.errors import OptionError
from tsdehaze.core.files import translate_os_errors
from tsdehaze.outputs.codecs import fill_mask
from tsdehaze.outputs.codecs import tiles as codecs
from tsdehaze.outputs.formats import import_format
from tsdehaze.outputs.images import Image, is_opaque
from tsdehaze.outputs.tiling.grids import GRID_FACTORIES, Grid, Tile, TileReader
from tsdehaze.raster.geo.footprint import Footprint
from tsdehaze.settings.formats import FORMATS
from tsdehaze.settings.output import OutputOptions

if TYPE_CHECKING:
    from tsdehaze.outputs.storage.manifest import StoreManifest

# Maps a relative path to a function that builds the file's content from the manifest and the store's title.
type MetadataFiles = dict[str, Callable[[StoreManifest, str], bytes]]
UPGRADE_REMEDY = "run `tsdehaze validate --upgrade` on the store"


class Finding(NamedTuple):
    """A result of validation. A `violation` is intact data that a consumer rejects; a `warning` does not fail."""

    severity: Literal["damage", "violation", "warning"]
    message: str


@dataclass(frozen=True)
class TilingScheme:
    """The properties shared by all tiles of a store. Each format overrides what differs from `Z/X/Y.png`.

    The fields are named after the options, and are stored in the manifest. Paths are relative to the store and
    use forward slashes; a stem is a path without its extension.
    """

    format: str
    grid: str
    tile_format: str
    tile_size: int
    provider: str = ""
    imagery_dir: str = ""  # the directory layout of ortho4xp; empty for `grouped`
    selectors: str = ""  # the imagery component of a cdb; empty for yearly imagery

    defaults: ClassVar[dict[str, Any]] = {"grid": "mercator", "tile_format": "png", "tile_size": 256}
    default_quality: ClassVar[int] = 85
    tile_formats: ClassVar[tuple[str, ...]] = ("png", "jpeg", "webp")  # the choices of --tile-format
    max_tile_size: ClassVar[int] = 1024
    variant_fields: ClassVar[tuple[str, ...]] = ()  # those that may differ between the jobs of one store
    state_directory: ClassVar[str] = ".tsdehaze"  # holds the manifest of a directory
    level_range: ClassVar[tuple[int, int]] = (0, 24)  # the coarsest and the finest valid level
    zoom_offset: ClassVar[int] = 0  # --zoom minus the level
    has_ancestors: ClassVar[bool] = True  # False if the simulator builds the coarser levels itself
    requires_all_levels: ClassVar[bool] = False  # True if a store must start at `level_range[0]`
    supports_alpha: ClassVar[bool] = True
    allows_png_fallback: ClassVar[bool] = False  # True if transparent tiles of a JPEG store may be PNG
    is_exclusive: ClassVar[bool] = True  # False if other programs normally write tiles to the same directory
    is_south_up: ClassVar[bool] = False  # True if stems count rows from the south

    @classmethod
    def from_options(cls, name: str, options: OutputOptions, path: Path, footprint: Footprint) -> Self:
        """Create the scheme for writing an input with `footprint` (in degrees) to `path`."""
        if (options.tile_size or 0) > cls.max_tile_size:
            raise OptionError(
                f"--tile-size is {options.tile_size}, but the maximum for {name} is {cls.max_tile_size}."
            )
        if options.tile_format not in (None, *cls.tile_formats):
            raise OptionError(
                f"--tile-format {options.tile_format} does not apply to {name}; "
                f"choose one of {', '.join(cls.tile_formats)}."
            )
        defaults = TilingScheme.defaults | cls.defaults
        return cls(name, **{key: getattr(options, key) or value for key, value in defaults.items()})

    @classmethod
    def detect_scheme(cls, root: Path) -> Self | None:
        """Return the scheme of the directory `root`, if the format can be recognised without a manifest."""
        return None

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), astuple(self)  # omits the cached `tile_grid`

    @cached_property
    def tile_grid(self) -> Grid:
        return GRID_FACTORIES[self.grid](self.tile_size)

    @property
    def extension(self) -> str:
        return codecs.EXTENSIONS[self.tile_format]

    @property
    def has_alpha(self) -> bool:
        return self.supports_alpha and (self.tile_format != "jpeg" or self.allows_png_fallback)

    @property
    def glob_pattern(self) -> str:
        """Matches every file in the directories that hold tiles."""
        return "[0-9]*/[0-9]*/*"

    @property
    def metadata_files(self) -> MetadataFiles:
        return {}

    def build_metadata(self, root: Path, manifest: StoreManifest, title: str) -> dict[str, bytes | None]:
        """Return the files that describe the tiles in `root`. None reserves the name for an external tool."""
        return {name: build(manifest, title) for name, build in self.metadata_files.items()}

    def build_templates(self, root: Path) -> dict[str, bytes | None]:
        """Return files that are created if missing, and then belong to the user. None is a directory."""
        return {}

    def open_reader(self, root: Path) -> TileReader:
        """Return a reader of the tiles that a consumer of the directory `root` sees."""
        return partial(self._read_first_copy, root)

    def _read_first_copy(self, root: Path, tile: Tile) -> bytes | None:
        return next(filter(None, (read_if_exists(root / name) for name in self.get_paths(tile))), None)

    def list_fallbacks(self) -> list[Self]:
        """Return the schemes whose tiles a consumer shows where this one has none, in order of preference."""
        return []

    def list_variants(self, root: Path) -> list[Self]:
        """Return the scheme of each set of tiles in `root`."""
        return [self]

    def has_predecessor(self, root: Path) -> bool:
        """Return whether `root` overrides another store, in which case an empty file deletes a tile."""
        return False

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterable[Finding]:
        """Check the consumers' rules for the store as a whole."""
        return ()

    def find_tile_violation(self, data: bytes, manifest: StoreManifest) -> str | None:
        """Return why a consumer rejects a tile that decodes. The text follows the tile's name."""
        return None

    def iter_upgraded_tiles(self, root: Path) -> Iterator[tuple[str, bytes]]:
        """Yield the path and the new content of each tile that release 0.1.0 wrote differently."""
        return iter(())

    def _iter_signed_tiles(self, root: Path) -> Iterator[tuple[str, Tile, bytes]]:
        for name, tile in list(self.iter_files(root)):
            if tile and codecs.is_signed(data := read_if_exists(root / name) or b""):
                yield name, tile, data

    def get_stems(self, tile: Tile) -> list[str]:
        """Return the stem of each copy of `tile`."""
        return [f"{tile.level}/{tile.column}/{self._convert_row(tile.level, tile.row)}"]

    def parse_stem(self, stem: str) -> Tile:
        """Invert `get_stems`, or raise ValueError. `parse_path` checks the result by a round trip."""
        level, column, row = map(int, match_groups(r"(\d\d?)/(\d+)/(\d+)", stem))
        return Tile(level, self._convert_row(level, row), column)

    def _convert_row(self, level: int, row: int) -> int:
        return (1 << level) - 1 - row if self.is_south_up else row

    def is_lossless(self, quality: int) -> bool:
        return self.extension == "png" or (self.extension == "jp2" and quality == 100)

    def get_paths(self, tile: Tile) -> list[str]:
        return [f"{stem}.{self.extension}" for stem in self.get_stems(tile)]

    def parse_path(self, path: str) -> Tile | None:
        """Return the tile that `path` names, ignoring the extension, or None if it is not a tile path."""
        stem = path.rpartition(".")[0]
        try:
            tile = self.parse_stem(stem)
        except ValueError:
            return None
        coarsest, finest = self.level_range
        is_valid = coarsest <= tile.level <= finest and self.tile_grid.contains_tile(tile)
        return tile if is_valid and stem in self.get_stems(tile) else None

    def iter_files(self, root: Path) -> Iterator[tuple[str, Tile | None]]:
        """Yield the relative path of each file that matches `glob_pattern`, and its tile or None."""
        for path in root.glob(self.glob_pattern):
            if not path.name.startswith("."):
                name = path.relative_to(root).as_posix()
                yield name, self.parse_path(name)

    def encode_tile(
        self, image: Image, tile: Tile, quality: int, fill_colour: tuple[int, ...] = fill_mask.GREY
    ) -> bytes:
        """Without alpha, transparency is flattened over `fill_colour`, and `decode_tile` restores it."""
        if self.has_alpha:
            return self._encode_image(image, tile, quality)
        image, payload = (image, b"") if is_opaque(image) else fill_mask.flatten_image(image, fill_colour)
        return fill_mask.embed_payload(self._encode_image(image, tile, quality), payload)

    def _encode_image(self, image: Image, tile: Tile, quality: int) -> bytes:
        return codecs.encode_image(image, self.tile_format, quality)

    def decode_tile(self, data: bytes, tile: Tile) -> Image:
        return codecs.decode_image(data, self.tile_grid.get_tile_shape(tile))


def iter_scheme_types() -> Iterator[type[TilingScheme]]:
    return (module.Scheme for module in map(import_format, FORMATS) if hasattr(module, "Scheme"))


def read_if_exists(path: Path) -> bytes | None:
    with translate_os_errors(path):
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None


def format_cell_name(south: int, west: int, *, grouped: bool = False) -> str:
    """Return X-Plane's name of a 1-degree cell, +47+011, or with its 10-degree group, +40+010/+47+011."""
    name = f"{south:+03}{west:+04}"
    return f"{format_cell_name(south // 10 * 10, west // 10 * 10)}/{name}" if grouped else name


def format_degrees(degrees: int, hemisphere_letters: str, digit_count: int) -> str:
    """Format -8 with "EW" and 3 digits as W008."""
    return f"{hemisphere_letters[degrees < 0]}{abs(degrees):0{digit_count}}"


def match_groups(pattern: str, stem: str) -> tuple[str, ...]:
    if match := re.fullmatch(pattern, stem):
        return match.groups()
    raise ValueError(stem)
