"""Rendering tiles: the finest level from the raster, one metatile at a time, and the others from their children."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from isal.isal_zlib import crc32

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.errors import OutputError
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.outputs import images
from tsdehaze.outputs.codecs.fill_mask import GREY
from tsdehaze.outputs.codecs.tiles import may_have_alpha
from tsdehaze.outputs.images import Image, block_to_image, composite_over, is_opaque
from tsdehaze.outputs.pyramid.canvas import Canvas
from tsdehaze.outputs.tile_copy import copy_unchanged_jpeg
from tsdehaze.outputs.tiling.grids import Tile, TileReader
from tsdehaze.outputs.tiling.scheme import TilingScheme
from tsdehaze.raster.geo.warp import WarpedRaster
from tsdehaze.raster.profile import Block, Raster

METATILE_SIZE = 2048
_LARGE_TILE_AREA = 2**26  # pixels; a larger tile takes gigabytes while it is encoded
_LARGE_TILE_SEMAPHORE = threading.Semaphore(2)
type ReadSet = dict[Tile, bytes | None]
type ImagePart = tuple[Rect, Image | None]


class TileAccessor(Protocol):
    """The interface of a store for rendering tasks."""

    @property
    def is_merging(self) -> bool:
        """Whether the store may hold tiles of other jobs."""
        ...

    def describe_tile(self, tile: Tile) -> str: ...

    def get(self, tile: Tile) -> bytes | None: ...

    def put(self, tile: Tile, data: bytes, read_set: ReadSet) -> bool:
        """Store a tile atomically. Return False, and store nothing, if a tile of `read_set` has changed."""
        ...


class LevelPlan(NamedTuple):
    coarsest: int
    finest: int
    metatile: int  # each task warps the area of one tile of this level
    # The raster's tile indices at levels finer than `finest`. Those that the store holds are rendered too.
    finer_indexes: Mapping[int, RectIndex]


@dataclass(frozen=True)
class Fill:
    """The background of the store's own tiles: `fallbacks`, over `raster`, over `colour`.

    What remains stays transparent or, in a format without alpha, is flattened over grey.
    """

    colour: tuple[int, ...] | None = None
    raster: Raster | None = None
    fallbacks: tuple[TileReader, ...] = ()  # see `TilingScheme.list_fallbacks`


class TileCounts(NamedTuple):
    files: int = 0
    bytes: int = 0
    area: int = 0  # pixels in the tiles of the finest level
    covered: float = 0  # pixels of `area` that the raster covers
    partial: int = 0  # tiles of the finest level that the raster covers only partly
    finer: int = 0  # tiles whose existing finer descendants were kept
    flat: float = 0  # pixels of `area` without imagery, in a format without alpha

    @classmethod
    def sum_counts(cls, counts: Iterable["TileCounts"]) -> "TileCounts":
        return cls(*map(sum, zip(*counts, strict=True)))


class RenderResult(NamedTuple):
    counts: TileCounts
    checksum: int | None  # of the task's root tile, if it has a parent to render


class _RenderedTile(NamedTuple):
    """The input of a parent tile. `downsampled` is valid while the stored tile has this checksum."""

    downsampled: Image | None
    checksum: int
    coverage: float = 0  # visible pixels


@dataclass
class _WriteLog:
    counts: list[TileCounts] = field(default_factory=list)
    checksums: dict[Tile, int] = field(default_factory=dict)
    partial: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TileRenderer:
    """`source` and `fill.raster` are instances of `Rgb8Raster`."""

    scheme: TilingScheme
    quality: int
    levels: LevelPlan
    source: Raster
    fill: Fill
    tiles: TileAccessor
    array_store: ArrayStore

    def render_metatile(self, root: Tile) -> RenderResult:
        """Write `root` and its descendants, unless a previous run did and they are intact."""
        if saved_result := self._load_result(root):
            return saved_result
        finest, log = self.levels.finest, _WriteLog()
        if root.level == finest:
            is_large = self.scheme.tile_grid.get_pixel_rect(root).area > _LARGE_TILE_AREA
            with _LARGE_TILE_SEMAPHORE if is_large else nullcontext():
                rendered = self._render_leaf(root, self._create_warp_reader(self.source, root), log)
            return self._save_result(root, rendered, log, saves_checkpoint=True)
        rect = self.scheme.tile_grid.get_pixel_rect(root).scale_up(1 << finest - root.level)
        block = self._warp_raster(self.source, root, finest).read(rect)
        rendered = (
            None
            if block.is_empty and not self.levels.finer_indexes
            else self._render_subtree(root, block, rect, log)
        )
        return self._save_result(root, rendered, log, saves_checkpoint=True)

    def render_ancestor(self, task: tuple[Tile, Mapping[Tile, int]]) -> RenderResult:
        """Write a tile from its children. `task` holds the checksums of those that this job rendered."""
        tile, checksums = task
        rendered = {
            child: _RenderedTile(self.array_store.get(_format_key("half", child)), crc)
            for child, crc in checksums.items()
        }
        log = _WriteLog()
        return self._save_result(tile, self._render_parent(tile, rendered, log), log, saves_checkpoint=False)

    def list_partial_tiles(self, root: Tile) -> list[str]:
        return self.array_store.load_checkpoint(_format_key("checkpoint", root))["partial_tiles"]

    def _save_result(
        self, root: Tile, rendered: _RenderedTile | None, log: _WriteLog, *, saves_checkpoint: bool
    ) -> RenderResult:
        checksum = None
        if rendered and rendered.downsampled is not None:
            self.array_store.put(_format_key("half", root), rendered.downsampled)
            checksum = rendered.checksum
        result = RenderResult(TileCounts.sum_counts(log.counts), checksum)
        if saves_checkpoint and log.checksums:
            checkpoint = {
                "result": result,
                "checksums": [*log.checksums.items()],
                "partial_tiles": log.partial,
            }
            self.array_store.save_checkpoint(_format_key("checkpoint", root), checkpoint)
        return result

    def _load_result(self, root: Tile) -> RenderResult | None:
        """Return the result that a previous run saved for `root`, if its tiles are intact."""
        if (checkpoint := self.array_store.load_checkpoint(_format_key("checkpoint", root))) is None:
            return None
        counts, checksum = checkpoint["result"]
        is_intact = all(
            crc32(self.tiles.get(Tile(*tile)) or b"") == crc for tile, crc in checkpoint["checksums"]
        )
        is_intact = is_intact and (
            checksum is None or self.array_store.contains_key(_format_key("half", root))
        )
        return RenderResult(TileCounts(*counts), checksum) if is_intact else None

    def _render_subtree(self, tile: Tile, block: Block, rect: Rect, log: _WriteLog) -> _RenderedTile | None:
        if tile.level == self.levels.finest:
            tile_rect = self.scheme.tile_grid.get_pixel_rect(tile)
            return self._render_leaf(
                tile, lambda: [(tile_rect, block_to_image(block.get_view(tile_rect.to_slices(rect))))], log
            )
        rendered = {
            child: child_result
            for child in tile.children
            if (child_result := self._render_subtree(child, block, rect, log))
        }
        return (
            self._render_parent(tile, rendered, log)
            if rendered and tile.level >= self.levels.coarsest
            else None
        )

    def _render_leaf(
        self, tile: Tile, read_parts: Callable[[], Iterable[ImagePart]], log: _WriteLog
    ) -> _RenderedTile | None:
        """Composite the raster over a tile's background, and over the tile's existing descendants."""
        covered = 0.0

        def compose_image(read_set: ReadSet) -> Image | None:
            nonlocal covered
            covered = 0
            canvas = Canvas(
                self.scheme.tile_grid.get_pixel_rect(tile), lambda: self._load_background(tile, read_set)
            )
            for rect, part in read_parts():
                covered += images.compute_coverage(part)
                canvas.composite_part(rect, part)
            return canvas.build_image() if covered else None

        rendered = self._commit_tile(tile, compose_image, log)
        if rendered and tile.level == self.levels.finest:
            area = self.scheme.tile_grid.get_pixel_rect(tile).area
            flat = 0 if self.scheme.has_alpha else area - rendered.coverage
            log.counts.append(TileCounts(area=area, covered=covered, partial=covered < area, flat=flat))
            log.partial += self.scheme.get_paths(tile) if covered < area else []
        if not (self.tiles.is_merging and self.scheme.has_ancestors):
            return rendered
        if tile.level + 1 not in self.levels.finer_indexes:
            if rendered and any(map(self.tiles.get, tile.children)):
                canvas = Canvas(self.scheme.tile_grid.get_pixel_rect(tile), lambda: None)
                for rect, part in read_parts():
                    canvas.put(rect, part)
                log.counts.append(TileCounts(finer=self._fill_descendants(tile, canvas.build_image(), log)))
            return rendered
        tile_index = self.levels.finer_indexes[tile.level + 1]
        stale_children = [
            child
            for child in tile.children
            if tile_index.find_intersecting(child.index_rect) and self.tiles.get(child)
        ]
        rerendered = {
            child: child_result
            for child in stale_children
            if (child_result := self._render_leaf(child, self._create_warp_reader(self.source, child), log))
        }
        return self._render_parent(tile, rerendered, log) if rerendered else rendered

    def _fill_descendants(self, tile: Tile, base: Image | None, log: _WriteLog) -> bool:
        """Upsample `base`, the raster at `tile`, into the fill and transparency of the stored descendants.

        Return whether a child has imagery of its own where `base` is visible.
        """
        keeps_imagery = False
        for child in tile.children:
            quarter = self._crop_to_child(base, child)
            if quarter is None or (data := self.tiles.get(child)) is None:
                continue
            keeps_imagery |= not may_have_alpha(data) or self._fill_tile(child, quarter, log)
        return keeps_imagery

    def _fill_tile(self, tile: Tile, quarter: Image, log: _WriteLog) -> bool:
        """Return whether the stored tile hides some of `quarter`, its area of the parent's base."""
        base, keeps_imagery = images.upsample_image(quarter), True

        def compose_image(read_set: ReadSet) -> Image | None:
            nonlocal keeps_imagery
            data = self._read_tracked_tile(tile, read_set)
            stored = None if data is None else images.drop_opaque_alpha(self._decode_tile(tile, data))
            if stored is not None and is_opaque(stored):
                return None
            base_alpha = images.add_alpha(base)[..., 3]
            keeps_imagery = stored is not None and bool(base_alpha[stored[..., 3] > 0].any())
            is_hidden = stored is not None and not base_alpha[stored[..., 3] < 255].any()
            return None if is_hidden else composite_over(stored, base)

        if self._commit_tile(tile, compose_image, log):
            self._fill_descendants(tile, base, log)
        return keeps_imagery

    def _crop_to_child(self, image: Image | None, child: Tile) -> Image | None:
        """Return the area of `child` in the `image` of its parent, or None if that is transparent."""
        grid = self.scheme.tile_grid
        index = grid.get_pixel_rect(child).scale_down(2).to_slices(grid.get_pixel_rect(child.parent))
        return None if image is None else images.drop_opaque_alpha(image[index])

    def _render_parent(
        self, tile: Tile, rendered: Mapping[Tile, _RenderedTile], log: _WriteLog
    ) -> _RenderedTile | None:
        grid = self.scheme.tile_grid

        def compose_image(read_set: ReadSet) -> Image | None:
            exists = self._read_tracked_tile(tile, read_set) is not None
            canvas = Canvas(grid.get_pixel_rect(tile), lambda: self._load_background(tile, read_set))
            for child in tile.children:
                rect, rendered_child = grid.get_pixel_rect(child).scale_down(2), rendered.get(child)
                # A lossy tile would degrade with every merge if it were re-encoded from itself.
                needs_child = rendered_child or not (exists and self.scheme.is_lossless(self.quality))
                data = self._read_tracked_tile(child, read_set) if needs_child else None
                if rendered_child and (data is None or crc32(data) == rendered_child.checksum):
                    canvas.put(rect, rendered_child.downsampled)
                else:
                    canvas.put(
                        rect,
                        None if data is None else images.downsample_image(self._decode_tile(child, data)),
                    )
            return canvas.build_image()

        return self._commit_tile(tile, compose_image, log)

    def _commit_tile(
        self, tile: Tile, compose_image: Callable[[ReadSet], Image | None], log: _WriteLog
    ) -> _RenderedTile | None:
        """Optimistic concurrency: compose without a lock, and retry if another job changed the read set."""
        while True:
            read_set: ReadSet = {}
            image = compose_image(read_set)
            if image is None:
                return None
            is_jpeg = self.scheme.tile_format == "jpeg"
            data = copy_unchanged_jpeg(self.source.profile, tile, image) if is_jpeg else None
            data = data or self.scheme.encode_tile(image, tile, self.quality, self.fill.colour or GREY)
            if self.tiles.put(tile, data, read_set):
                break
        checksum, copy_count = (
            crc32(data),
            1 if self.scheme.has_ancestors else len(self.scheme.get_paths(tile)),
        )
        if tile not in log.checksums:
            log.counts.append(TileCounts(files=copy_count, bytes=copy_count * len(data)))
        log.checksums[tile] = checksum
        downsampled = images.downsample_image(image) if tile.level > self.levels.coarsest else None
        return _RenderedTile(downsampled, checksum, images.compute_coverage(image))

    def _read_tracked_tile(self, tile: Tile, read_set: ReadSet) -> bytes | None:
        if self.tiles.is_merging and tile not in read_set:
            read_set[tile] = self.tiles.get(tile)
        return read_set.get(tile)

    def _load_background(self, tile: Tile, read_set: ReadSet) -> Image | None:
        """Return the stored tile, or else its area of the nearest stored ancestor, composited over the fill."""
        stored = None
        if self.tiles.is_merging:
            stored = self._load_stored_image(tile, self._read_tracked_tile(tile, read_set), self.tiles.get)
        for read_tile in self.fill.fallbacks:
            if stored is None or not is_opaque(stored):
                stored = composite_over(stored, self._load_stored_image(tile, read_tile(tile), read_tile))
        if stored is not None and is_opaque(stored):
            return stored
        colour = None
        if self.fill.colour and self.scheme.has_alpha:  # otherwise `encode_tile` applies and records it
            colour = images.create_solid_image(self.fill.colour, self.scheme.tile_grid.get_tile_shape(tile))
        if self.fill.raster is None:
            return composite_over(stored, colour)
        canvas = Canvas(self.scheme.tile_grid.get_pixel_rect(tile), lambda: colour)
        for rect, part in self._create_warp_reader(self.fill.raster, tile)():
            canvas.composite_part(rect, part)
        return composite_over(stored, canvas.build_image())

    def _load_stored_image(self, tile: Tile, data: bytes | None, read_tile: TileReader) -> Image | None:
        if data is not None:
            return images.drop_opaque_alpha(self._decode_tile(tile, data))
        if tile.level <= self.levels.coarsest:
            return None
        parent = self._load_stored_image(tile.parent, read_tile(tile.parent), read_tile)
        quarter = self._crop_to_child(parent, tile)
        return None if quarter is None else images.upsample_image(quarter)

    def _decode_tile(self, tile: Tile, data: bytes) -> Image:
        try:
            return self.scheme.decode_tile(data, tile)
        except ValueError as error:
            raise OutputError(f"{self.tiles.describe_tile(tile)} {error}; restore or remove it.") from error

    def _warp_raster(self, raster: Raster, tile: Tile, level: int) -> WarpedRaster:
        return WarpedRaster(
            raster, *self.scheme.tile_grid.get_global_grid(level, self.scheme.tile_grid.get_zone(tile))
        )

    def _create_warp_reader(self, raster: Raster, tile: Tile) -> Callable[[], Iterator[ImagePart]]:
        """Return a function that warps a tile of any size in chunks."""
        warped, rect = self._warp_raster(raster, tile, tile.level), self.scheme.tile_grid.get_pixel_rect(tile)
        return lambda: (
            (chunk, block_to_image(warped.read(chunk))) for chunk in rect.split_on_grid(METATILE_SIZE)
        )


def _format_key(prefix: str, tile: Tile) -> str:
    return f"{prefix}_{tile.level}_{tile.row}_{tile.column}"
