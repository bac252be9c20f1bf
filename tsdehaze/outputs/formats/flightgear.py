"""FlightGear photoscenery: one PNG or DDS texture with alpha per bucket."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

from tsdehaze.outputs.codecs import tiles as codecs
from tsdehaze.outputs.codecs.fill_mask import mask_grey_fill
from tsdehaze.outputs.images import Image, add_alpha
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.storage.stores import read_merged_scheme
from tsdehaze.outputs.tiling.grids import Tile, count_halvings
from tsdehaze.outputs.tiling.scheme import Finding, TilingScheme, format_degrees, match_groups
from tsdehaze.raster.geo.footprint import Footprint
from tsdehaze.settings.output import OutputOptions

plan = plan_pyramid


class Scheme(TilingScheme):
    """Even an opaque texture has alpha: SimGear omits a neighbour of another pixel format from a joint texture."""

    defaults: ClassVar = {"grid": "buckets"}
    tile_formats = ("png", "dds")
    max_tile_size = 16384
    level_range = (0, 0)
    has_ancestors = is_exclusive = False
    glob_pattern = "Orthophotos/*/*/*"

    @classmethod
    def from_options(cls, name: str, options: OutputOptions, path: Path, footprint: Footprint) -> Self:
        """The defaults are those of the existing store, or else PNG at the input's resolution."""
        existing = read_merged_scheme(path, name, options)
        size = existing.tile_size if existing else 1 << min(max(count_halvings(footprint.step, 1 / 8), 8), 12)
        options = replace(
            options,
            tile_size=options.tile_size or size,
            tile_format=options.tile_format or (existing.tile_format if existing else None),
        )
        return super().from_options(name, options, path, footprint)

    def _encode_image(self, image: Image, tile: Tile, quality: int) -> bytes:
        return super()._encode_image(add_alpha(image), tile, quality)

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        for name, tile in self.iter_files(path):
            if (
                tile
                and name.endswith(".dds")
                and (path / (png_name := name.removesuffix("dds") + "png")).exists()
            ):
                yield Finding("violation", f"FlightGear shows {name} instead of {png_name}; remove one.")

    def find_tile_violation(self, data: bytes, manifest: StoreManifest) -> str | None:
        if manifest.is_outdated or codecs.may_have_alpha(data):
            return None
        return "has no alpha, so FlightGear does not join it with its neighbours"

    def iter_upgraded_tiles(self, root: Path) -> Iterator[tuple[str, bytes]]:
        """Convert RGB to RGBA, in which the grey fill is transparent."""
        for name, tile, data in self._iter_signed_tiles(root):
            if not codecs.may_have_alpha(data):
                with suppress(ValueError):  # a damaged tile is left for `validate` to report
                    yield name, self.encode_tile(mask_grey_fill(self.decode_tile(data, tile)), tile, 100)

    def get_stems(self, tile: Tile) -> list[str]:
        width = 360 / self.tile_grid.get_zone(tile).columns
        south, y_index = divmod(719 - tile.row, 8)
        west, x_offset = divmod(tile.column * width - 180, 1)
        longitude = int(west)
        index = (longitude + 180) * 16384 + (south + 90) * 64 + y_index * 8 + round(x_offset / width)
        block, degree = (
            format_degrees(longitude // step * step, "ew", 3) + format_degrees(south // step * step, "ns", 2)
            for step in (10, 1)
        )
        return [f"Orthophotos/{block}/{degree}/{index}"]

    def parse_stem(self, stem: str) -> Tile:
        degrees, remainder = divmod(int(*match_groups(r".*/(\d+)", stem)), 16384)
        row = 1439 - remainder // 8
        return Tile(0, row, degrees * self.tile_grid.get_zone(Tile(0, row, 0)).columns // 360 + remainder % 8)
