"""Planning a pyramid, and running its tasks level by level."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.rect import RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory, compute_fingerprint
from tsdehaze.outputs.datum import report_datum_accuracy
from tsdehaze.outputs.formats import import_format
from tsdehaze.outputs.pyramid.background import plan_fill
from tsdehaze.outputs.pyramid.flat_fill import FlatFillCheck
from tsdehaze.outputs.pyramid.renderer import (
    METATILE_SIZE,
    Fill,
    LevelPlan,
    RenderResult,
    TileAccessor,
    TileCounts,
    TileRenderer,
)
from tsdehaze.outputs.storage.database import DatabaseStore
from tsdehaze.outputs.storage.manifest import StoreManifest, format_bounds_key, select_provenance_tags
from tsdehaze.outputs.storage.stores import DirectoryStore, Store
from tsdehaze.outputs.tiling.grids import MERCATOR_LATITUDE, Tile, count_halvings
from tsdehaze.outputs.tiling.scheme import TilingScheme
from tsdehaze.outputs.writer import SizeEstimate
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.geo.footprint import WGS84, find_footprint, get_world_bounds
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.raster.rgb8 import Rgb8Raster
from tsdehaze.raster.tile_cache import TileCachedRaster
from tsdehaze.settings.output import OutputOptions

_MAX_METATILES = 2**19
_MAX_LISTED_TILES = 10_000
_STRIPE_WIDTH = 8  # in metatiles; short enough for `TileCachedRaster` to keep what consecutive rows share
# Typical of aerial photographs: bytes per pixel, and core seconds per gigapixel.
_CODEC_COSTS = {
    "png": (1.7, 30),
    "png16": (2.6, 60),
    "jpeg": (0.25, 6),
    "webp": (0.2, 40),
    "jp2": (1.1, 175),
    "dds": (1.34, 20),
}
_LOSSY_JP2_COSTS = (0.3, 120)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PyramidWriter:
    """`area` is the valid area in grid units. `native_level` is the level that matches the input's resolution."""

    path: Path
    scheme: TilingScheme
    store: Store
    manifest: StoreManifest
    area: float
    native_level: int
    quality: int
    fill: Fill
    fingerprint: str
    is_shared: bool
    flat_fill_check: FlatFillCheck | None  # None if the format has alpha or the user chose a background

    @property
    def format(self) -> str:
        return self.scheme.format

    @property
    def metatile_level(self) -> int:
        finest = self.manifest.levels[1]
        depth = max(METATILE_SIZE // self.scheme.tile_size, 1).bit_length() - 1
        return max(finest - depth, min(finest, 0))

    def count_tiles(self, level: int) -> int:
        return sum(rect.area for rect in self.scheme.tile_grid.find_tile_ranges(self.store.boxes, level))

    def estimate_size(self) -> SizeEstimate:
        grid, (coarsest, finest) = self.scheme.tile_grid, self.manifest.levels
        files = sum(map(self.count_tiles, range(coarsest, finest + 1)))
        first_range = grid.find_tile_ranges(self.store.boxes, finest)[0]
        pixel_area = abs(grid.get_transform(Tile(finest, first_range.top, first_range.left)).determinant)
        pixels = self.area / pixel_area * sum(0.25**above for above in range(finest - coarsest + 1))
        if self.scheme.tile_format == "dds":  # every block is stored, even a transparent one
            pixels = files * grid.get_pixel_rect(Tile(finest, first_range.top, first_range.left)).area
        elif self.fill.raster:
            pixels = max(pixels, files * self.scheme.tile_size**2)
        is_lossy_jp2 = self.scheme.tile_format == "jp2" and self.quality < 100
        bytes_per_pixel, seconds = _LOSSY_JP2_COSTS if is_lossy_jp2 else _CODEC_COSTS[self.scheme.tile_format]
        size = int(pixels * bytes_per_pixel) + 2048 * files
        downsampled_size = (
            self.count_tiles(self.metatile_level) * self.scheme.tile_size**2
            if coarsest < self.metatile_level
            else 0
        )
        staged_size = size if isinstance(self.store, DatabaseStore) else 0
        return SizeEstimate(files, size, downsampled_size + staged_size, pixels * seconds / 1e9)

    def write(self, raster: Raster, work: WorkDirectory, runner: Runner) -> dict[str, object]:
        source = TileCachedRaster(Rgb8Raster(raster, prefer_mask=True))
        if self.flat_fill_check:
            self.flat_fill_check.check_pixels(source, runner)
        report_fields = report_datum_accuracy(raster.profile, self.scheme.tile_grid.crs)

        def render_tiles(tiles: TileAccessor, work: WorkDirectory, existing: StoreManifest | None) -> int:
            coarsest, finest = self.manifest.levels
            deepest = max(
                finest,
                self.native_level,
                existing.enlarged.get(self.store.bounds_key, finest) if existing else finest,
            )
            finer_levels = range(finest + 1, deepest + 1) if tiles.is_merging else ()
            finer_indexes = {
                level: RectIndex(self.scheme.tile_grid.find_tile_ranges(self.store.boxes, level))
                for level in finer_levels
            }
            levels = LevelPlan(coarsest, finest, self.metatile_level, finer_indexes)
            renderer = TileRenderer(
                self.scheme, self.quality, levels, source, self.fill, tiles, work.create_array_store("tasks")
            )
            counts, partial_paths = self._render_levels(renderer, runner)
            if not counts.files and not self.is_shared:
                raise InputError(
                    f"The input gives {self.path} no tile; check that it has valid pixels, or raise --zoom."
                )
            report_fields.update(self._build_report_fields(counts, partial_paths))
            runner.before_commit()
            return counts.files

        manifest = replace(self.manifest, tags=select_provenance_tags(raster.profile.tags))
        self.store.write(manifest, work.create_subdirectory(self.fingerprint), render_tiles)
        return report_fields | self.store.create_report_fields(manifest)

    def _render_levels(self, renderer: TileRenderer, runner: Runner) -> tuple[TileCounts, list[str]]:
        level, grid = renderer.levels.metatile, self.scheme.tile_grid
        tiles = _order_in_stripes(grid.list_tiles(self.store.boxes, level))
        results = runner.map("tiles", renderer.render_metatile, tiles, renderer.source.profile.bounds.area)
        task_counts = [TileCounts.sum_counts(result.counts for result in results)]
        edge_tiles = (tile for tile, result in zip(tiles, results, strict=True) if result.counts.partial)
        partial_paths = list(
            islice(chain.from_iterable(map(renderer.list_partial_tiles, edge_tiles)), _MAX_LISTED_TILES)
        )
        while groups := _group_by_parent(tiles, results):
            tiles = [parent for parent, _ in groups]
            results = runner.map(f"level {tiles[0].level}", renderer.render_ancestor, groups)
            task_counts += [result.counts for result in results]
        return TileCounts.sum_counts(task_counts), partial_paths

    def _build_report_fields(self, counts: TileCounts, partial_paths: list[str]) -> dict[str, object]:
        zoom = [level + self.scheme.zoom_offset for level in self.manifest.levels]
        report_fields = {
            "tiles": counts.files,
            "bytes": counts.bytes,
            "zoom": zoom,
            "partial_tiles": counts.partial,
        }
        if not counts.files:
            log.warning("The input has no valid pixel at this level, so nothing was added to %s.", self.path)
        elif self.fill.colour or self.fill.raster or not self.scheme.has_alpha:
            fraction = 1 - counts.covered / counts.area
            report_fields |= {"filled_share": round(fraction, 6), "filled_tiles": sorted(partial_paths)}
            if not self.scheme.has_alpha:
                report_fields["flat_fill_share"] = round(counts.flat / counts.area, 6)
            if counts.partial:
                log.info(
                    "Filled %.1f%% of the finest level, in %d partly covered tiles",
                    100 * fraction,
                    counts.partial,
                )
        if counts.finer:
            report_fields["finer_kept"] = counts.finer
            log.info("Kept the finer imagery that %s has under %d of the new tiles", self.path, counts.finer)
        return report_fields


def plan_pyramid(
    path: Path,
    name: str,
    profile: RasterProfile,
    options: OutputOptions,
    coverage: Coverage,
    *,
    store_type: type[Store] = DirectoryStore,
) -> PyramidWriter:
    is_merging = options.merge or options.always_merges
    footprint = find_footprint(profile, WGS84, coverage)
    scheme: TilingScheme = import_format(name).Scheme.from_options(name, options, path, footprint)
    grid = scheme.tile_grid
    bounds = get_world_bounds(footprint)
    boxes = grid.project_boxes(footprint.data_boxes)
    grid_footprint = footprint
    if scheme.grid == "mercator":
        if not grid.find_tile_ranges(boxes, 0):
            raise InputError(
                "The input lies past the 85 degrees at which Mercator ends; use a geodetic --grid, or cdb."
            )
        bounds = bounds[0], max(bounds[1], -MERCATOR_LATITUDE), bounds[2], min(bounds[3], MERCATOR_LATITUDE)
        grid_footprint = find_footprint(profile, grid.crs)
    if not grid.find_tile_ranges(boxes, 0):
        raise InputError("The input is smaller than any tile's pixel; check its CRS and transform.")
    lowest, highest = scheme.level_range
    native_level = min(max(count_halvings(grid_footprint.step, grid.get_pixel_height(0)), lowest), highest)
    bounds_key = format_bounds_key(bounds)
    store = store_type(path, scheme, options, is_merging, boxes, bounds_key)
    existing = store.check_writable()
    coarsest, finest = _choose_levels(
        scheme, native_level, options.parse_zoom_range(), existing if is_merging else None
    )
    fill, fill_signature = plan_fill(options.background, path, compute_ground_resolution(profile))
    stored_options = {
        key: value for key in ("base_url", "attribution") if (value := getattr(options, key)) is not None
    }
    if not scheme.has_alpha:
        if fill.colour:
            stored_options["background"] = ",".join(map(str, fill.colour))
        elif is_merging and existing and "background" in existing.options:
            fill = replace(fill, colour=plan_fill(existing.options["background"], path)[0].colour)
    fill = replace(fill, fallbacks=tuple(map(store.open_reader, scheme.list_fallbacks())))
    manifest = StoreManifest(
        name,
        bounds,
        scheme,
        (coarsest, finest),
        enlarged={bounds_key: finest} if finest > native_level else {},
        options=stored_options,
    )
    if options.quality and scheme.tile_format == "png":
        raise OptionError(
            "--quality does not apply to PNG, which is lossless; add --tile-format jpeg or webp."
        )
    quality = options.quality or scheme.default_quality
    flat_fill_check = None
    if not (scheme.has_alpha or fill.colour or fill.raster):
        has_tiles = is_merging and (path.is_dir() or existing)
        readers = (store.open_reader(scheme), *fill.fallbacks) if has_tiles else ()
        flat_fill_check = FlatFillCheck(path, scheme, boxes, (coarsest, finest), readers)
    fingerprint = compute_fingerprint(manifest.to_json(), quality, fill_signature, fill.colour, is_merging)
    area = min(grid_footprint.area * coverage.fraction, 4 * grid.east * grid.north)
    pyramid = PyramidWriter(
        path,
        scheme,
        store,
        manifest,
        area,
        native_level,
        quality,
        fill,
        fingerprint,
        is_merging,
        flat_fill_check,
    )
    if pyramid.count_tiles(pyramid.metatile_level) > _MAX_METATILES:
        raise OptionError(
            f"{path} would get {pyramid.count_tiles(finest):,} tiles at its finest level, past the limit of "
            f"{_MAX_METATILES * METATILE_SIZE**2:.0e} px a job; lower --zoom, or merge smaller inputs."
        )
    if flat_fill_check:
        flat_fill_check.check_footprint(profile)
    return pyramid


def _choose_levels(
    scheme: TilingScheme, native_level: int, zoom: tuple[int, int] | None, existing: StoreManifest | None
) -> tuple[int, int]:
    """Return the coarsest and the finest level to write."""
    lowest, highest = scheme.level_range
    coarsest, finest = (
        (zoom[0] - scheme.zoom_offset, zoom[1] - scheme.zoom_offset) if zoom else (lowest, native_level)
    )
    if coarsest < lowest or finest > highest:
        limits = f"{lowest + scheme.zoom_offset} to {highest + scheme.zoom_offset}"
        raise OptionError(f"The levels of {scheme.format} run from {limits}; keep --zoom within them.")
    if not scheme.has_ancestors:
        if zoom and coarsest != finest:
            raise OptionError(f"{scheme.format} has one level; give --zoom one number.")
        return finest, finest
    if scheme.requires_all_levels:
        if coarsest not in (lowest, finest):
            raise OptionError(
                f"{scheme.format.upper()} needs every level from {lowest}; give --zoom the finest alone."
            )
        return lowest, finest
    if existing is None:
        return coarsest, finest
    if zoom and coarsest < existing.levels[0]:
        raise OptionError(
            f"The store's levels start at {existing.levels[0]}; start --zoom there to merge into it."
        )
    return existing.levels[0], max(finest, existing.levels[0])


def _order_in_stripes(tiles: Sequence[Tile]) -> list[Tile]:
    west = min(tile.column for tile in tiles)
    return sorted(tiles, key=lambda tile: ((tile.column - west) // _STRIPE_WIDTH, tile))


def _group_by_parent(
    tiles: Sequence[Tile], results: Sequence[RenderResult]
) -> list[tuple[Tile, dict[Tile, int]]]:
    groups: defaultdict[Tile, dict[Tile, int]] = defaultdict(dict)
    for tile, result in zip(tiles, results, strict=True):
        if result.checksum is not None:
            groups[tile.parent][tile] = result.checksum
    return list(groups.items())
