"""Splitting layers into partitions, so that a batch of any size is processed in bounded memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

from tsdehaze.core.array_store import MemoryArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.jobs.batch.adjacency import Overlaps, find_overlapping
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.mosaic.clearest import HALO
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.value_range import ValueRange

_PARTITION_SIZE = 2**16  # pixels
_CONTEXT_TILE_COUNT = 2  # index tiles per context radius
_COMPOSITE_MARGIN = 6  # cells that compositing reads beyond a transition


class OutputTask(NamedTuple):
    """A sheet to write. `fingerprint` changes with anything that could change its output pixels."""

    sheet: InputFile
    fingerprint: str


@dataclass(frozen=True)
class Partition:
    """`sheets` are those of `tasks`, and all others of their layer that can affect them, in order of priority."""

    tasks: Sequence[OutputTask]
    sheets: Sequence[InputFile]
    extent: Rect  # of the entire layer
    resolution: float | None
    value_range: ValueRange
    overlaps: Overlaps  # of `sheets`, within the entire layer

    @property
    def area(self) -> int:
        return sum(sheet.global_rect.area for sheet in self.sheets)


class InputMosaic:
    """The sheets of one layer, in order of priority, indexed on a grid of tiles."""

    def __init__(
        self, sheets: Sequence[InputFile], value_range: ValueRange, dehazer: Dehazer, job_fingerprint: str
    ) -> None:
        self.sheets = sorted(sheets, key=lambda sheet: (_get_partition_index(sheet), sheet.global_rect))
        self._value_range, self._is_shard = value_range, bool(dehazer.settings.shard)
        self._overlaps = find_overlapping(sheets)
        self._extent = reduce(Rect.union, (sheet.global_rect for sheet in sheets))
        profile = sheets[0].grid_signature.create_profile(self._extent)
        self._resolution = compute_ground_resolution(profile)
        estimator = MosaicEstimator(dehazer, profile, self._extent, self._resolution, MemoryArrayStore())
        self._tile_size = -(-_compute_context_radius(estimator, sheets) // _CONTEXT_TILE_COUNT)
        self._fingerprint = compute_fingerprint(
            job_fingerprint, value_range, dehazer.choose_scales(self._extent, self._resolution)
        )
        self._sheets_by_tile = defaultdict(list)
        for sheet in self.sheets:
            for tile in _iter_tiles(sheet.global_rect.scale_down(self._tile_size)):
                self._sheets_by_tile[tile].append(sheet)
        self._get_tile_fingerprint = cache(self._compute_tile_fingerprint)
        self._get_context_fingerprint = cache(self._compute_context_fingerprint)

    def list_covering_sheets(self, sheet: InputFile) -> list[InputFile]:
        """Return the later sheets that overlap `sheet`, unless they do so only by a margin."""
        later_sheets = list_later_sheets(sheet, self._overlaps)
        area = sum(later.global_rect.intersect(sheet.global_rect).area for later in later_sheets)
        return later_sheets if 2 * area >= sheet.global_rect.area else []

    def create_task(self, sheet: InputFile) -> OutputTask:
        context = (
            self._get_context_fingerprint(self._get_context_tiles(sheet)) if len(self.sheets) > 1 else ""
        )
        return OutputTask(sheet, compute_fingerprint(self._fingerprint, sheet.fingerprint, context))

    def iter_partitions(self, tasks: Sequence[OutputTask]) -> Iterator[Partition]:
        by_partition = defaultdict(list)
        for task in tasks:
            by_partition[_get_partition_index(task.sheet)].append(task)
        # Sheets may be one acquisition through a distant third, so shards agree only if they see the same context.
        members = defaultdict(list)
        for sheet in self.sheets if self._is_shard else (task.sheet for task in tasks):
            members[_get_partition_index(sheet)].append(sheet)
        for partition_index, partition_tasks in by_partition.items():
            tiles = {
                tile
                for context_tiles in set(map(self._get_context_tiles, members[partition_index]))
                for tile in _iter_tiles(context_tiles)
            }
            context_sheets = {
                sheet.path: sheet for tile in tiles for sheet in self._sheets_by_tile.get(tile, ())
            }
            yield Partition(
                partition_tasks,
                [context_sheets[path] for path in sorted(context_sheets)],
                self._extent,
                self._resolution,
                self._value_range,
                {path: self._overlaps[path] for path in context_sheets if path in self._overlaps},
            )

    def _get_context_tiles(self, sheet: InputFile) -> Rect:
        return sheet.global_rect.scale_down(self._tile_size).pad(_CONTEXT_TILE_COUNT)

    def _compute_tile_fingerprint(self, tile: tuple[int, int]) -> str:
        return compute_fingerprint([sheet.fingerprint for sheet in self._sheets_by_tile.get(tile, ())])

    def _compute_context_fingerprint(self, tiles: Rect) -> str:
        # Window positions depend on the extent if the layer is narrower than one window.
        extent = self._extent.intersect(tiles.pad(1).scale_up(self._tile_size))
        return compute_fingerprint(extent, [self._get_tile_fingerprint(tile) for tile in _iter_tiles(tiles)])


def list_later_sheets(sheet: InputFile, overlaps: Overlaps) -> list[InputFile]:
    return [other for other in overlaps.get(sheet.path, ()) if other.path > sheet.path]


def compute_composite_radius(estimator: MosaicEstimator) -> int:
    """Return the distance, in pixels, at which a sheet affects the compositing weights of others."""
    selection_cells = HALO * estimator.unit if estimator.dehazer.settings.composite == "clearest" else 0
    return (int(estimator.transition_cells) + _COMPOSITE_MARGIN + selection_cells) * CELL_SIZE


def _compute_context_radius(estimator: MosaicEstimator, sheets: Sequence[InputFile]) -> int:
    """Return the distance, in pixels, at which an input pixel affects the output."""
    dehazer = estimator.dehazer
    radius = dehazer.compute_receptive_field(estimator.extent, estimator.resolution)
    if dehazer.has_field and (dehazer.settings.balance or dehazer.settings.match):
        radius += estimator.halo
        if dehazer.settings.min_haze:  # a sheet in the halo is clear or not as a whole
            radius += max(max(sheet.global_rect.shape) for sheet in sheets)
    if dehazer.settings.feather or dehazer.settings.composite != "last":
        # Rounded up, because --feather in pixels varies with the resolution at the centre of the extent.
        radius += 1 << compute_composite_radius(estimator).bit_length()
    return radius


def _get_partition_index(sheet: InputFile) -> tuple[int, int]:
    return sheet.global_rect.top // _PARTITION_SIZE, sheet.global_rect.left // _PARTITION_SIZE


def _iter_tiles(rect: Rect) -> Iterator[tuple[int, int]]:
    return product(range(rect.top, rect.bottom), range(rect.left, rect.right))
