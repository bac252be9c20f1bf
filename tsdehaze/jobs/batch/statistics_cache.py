"""Collecting the statistics of a partition's sheets."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.runner import Runner
from tsdehaze.core.scheduling import schedule_by_size
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.dehazer import check_value_range
from tsdehaze.dehaze.statistics.cells import COUNT, SUM
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.jobs.batch.catalog import FailedInput, InputFile
from tsdehaze.jobs.batch.failures import Failure
from tsdehaze.jobs.batch.partitions import Partition, list_later_sheets
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.regions import Region, collect_regions, merge_region_cells
from tsdehaze.mosaic.seamlines import open_seamlines
from tsdehaze.pipeline.correction import add_product_cloud_masks
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.raster.collar import find_collar
from tsdehaze.raster.io.signature import get_file_signature
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.profile import Raster
from tsdehaze.raster.value_range import ValueRange
from tsdehaze.settings.job import Settings

_MAX_CACHED_PIXEL_BYTES = 2**25


class SheetStatistics(NamedTuple):
    """In `regions`, layer 0 is the sheet and the following layers are `covering_paths`."""

    sheet: InputFile
    layer: Layer  # without its collar and given labels, which can be large
    regions: Sequence[Region]
    covering_paths: Sequence[str]
    seconds: float
    pixels: Raster | None  # the decoded pixels, if cached
    warnings: tuple[str, ...]
    has_overlap: bool


@dataclass(frozen=True)
class StatisticsCache:
    """Keeps each sheet's statistics until `evict_input`, because adjacent partitions share sheets."""

    settings: Settings
    array_store: ArrayStore
    keeps_pixels: bool = False
    _sheets: dict[str, SheetStatistics | FailedInput] = field(default_factory=dict)

    def collect_statistics(
        self, partition: Partition, runner: Runner
    ) -> tuple[list[SheetStatistics], list[FailedInput]]:
        uncached = [sheet for sheet in partition.sheets if sheet.path not in self._sheets]
        collected = schedule_by_size(
            "survey",
            partial(
                _collect_sheet_statistics,
                self.settings,
                self.array_store,
                self.keeps_pixels,
                partition.value_range,
            ),
            [
                (sheet, sheet.path in partition.overlaps, list_later_sheets(sheet, partition.overlaps))
                for sheet in uncached
            ],
            [sheet.global_rect.area for sheet in uncached],
            runner,
        )
        self._sheets.update(zip((sheet.path for sheet in uncached), collected, strict=True))
        entries = [self._sheets[sheet.path] for sheet in partition.sheets]
        return (
            [entry for entry in entries if isinstance(entry, SheetStatistics)],
            [entry for entry in entries if isinstance(entry, FailedInput)],
        )

    def evict_input(self, sheet: InputFile) -> None:
        self._sheets.pop(sheet.path, None)
        self.array_store.create_substore(sheet.fingerprint).delete_all()


def _collect_sheet_statistics(
    settings: Settings,
    array_store: ArrayStore,
    keeps_pixels: bool,
    value_range: ValueRange,
    task: tuple[InputFile, bool, Sequence[InputFile]],
    runner: Runner,
) -> SheetStatistics | FailedInput:
    (sheet, has_overlap, later_sheets), start_time, cached_pixels = task, time.monotonic(), None
    try:
        source = open_input(sheet.path, settings)
        check_value_range(source.name, source.profile, settings)
        if keeps_pixels and source.profile.raw_bytes <= _MAX_CACHED_PIXEL_BYTES:
            block = source.read(source.profile.bounds)
            cached_pixels = ArrayRaster(source.profile, block.pixels, block.valid)
        layer = create_survey_layer(sheet, source, cached_pixels, has_overlap, settings)
        # Layers without chunks are not read. Their rectangles let an acquisition count a shared margin once.
        layers = [layer, *(Layer(later.path, source, later.global_rect, ()) for later in later_sheets)]
        array_store = array_store.create_substore(sheet.fingerprint)
        if has_overlap or settings.seamlines:  # a resumed batch must not reuse statistics of another layout
            labels_signature = settings.seamlines and get_file_signature(os.fspath(settings.seamlines))
            array_store = array_store.create_substore(
                compute_fingerprint(has_overlap, [item.rect for item in layers], labels_signature)
            )
        profile = replace(source.profile, value_range=value_range, tags={})
        regions, _ = collect_regions(layers, profile, value_range, array_store, runner)
        warnings = _warn_if_out_of_range(
            sheet, CellStatistics(profile, merge_region_cells(regions), array_store)
        )
    except Exception as error:
        return FailedInput(sheet.path, sheet.stem, Failure.from_exception(sheet.path, error))
    return SheetStatistics(
        sheet,
        Layer(sheet.path, replace(source, profile=replace(source.profile, tags={})), sheet.global_rect, ()),
        regions,
        [later.path for later in later_sheets],
        time.monotonic() - start_time,
        cached_pixels,
        warnings,
        has_overlap,
    )


def create_sheet_layer(sheet: InputFile, pixels: Raster, settings: Settings) -> Layer:
    labels = open_seamlines(settings.seamlines, pixels.profile, pixels) if settings.seamlines else None
    return add_product_cloud_masks([Layer(sheet.path, pixels, sheet.global_rect, (), labels=labels)])[0]


def create_survey_layer(
    sheet: InputFile, source: FileSource, pixels: Raster | None, has_overlap: bool, settings: Settings
) -> Layer:
    return replace(
        create_sheet_layer(sheet, pixels or source, settings),
        local_chunks=source.list_chunks(),
        collar=find_collar(source) if has_overlap else None,
    )


def _warn_if_out_of_range(sheet: InputFile, statistics: CellStatistics) -> tuple[str, ...]:
    """Return a warning if the shared value range does not fit `sheet`: it is all cloud, or has another bit depth."""
    if statistics.profile.dtype == "uint8" or not statistics.chunks.keys:
        return ()
    cells = statistics.read_cells(statistics.chunks.index.rects[len(statistics.chunks.keys) // 2])
    if not cells[COUNT].any() or 0.03 < cells[SUM].sum() / cells[COUNT].sum() / 3 < 2:
        return ()
    return (
        f"{sheet.path} is far darker or brighter than the value range of similar inputs; "
        "if it has another bit depth, use a separate batch.",
    )
