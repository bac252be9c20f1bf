"""From the statistics of a partition's sheets to the balanced fields of each sheet."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.field import Field, create_identity_field
from tsdehaze.dehaze.statistics.cells import COUNT
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.jobs.batch.acquisitions import survey_sheets
from tsdehaze.jobs.batch.adjacency import find_neighbours
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.jobs.batch.statistics_cache import SheetStatistics
from tsdehaze.mosaic.acquisitions import Acquisition
from tsdehaze.mosaic.composite import CompositeRaster
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.mosaic.layers import Labels, Layer
from tsdehaze.mosaic.regions import Region, merge_region_cells
from tsdehaze.pipeline.correction import describe_acquisitions
from tsdehaze.raster.profile import Raster


class IdentityField:
    def read(self, rect: Rect) -> np.ndarray:
        return create_identity_field(rect.shape)


class SheetEstimate(NamedTuple):
    """`regions` has each region of the sheet, with the index and the field of its acquisition."""

    sheet: InputFile
    regions: Sequence[tuple[Region, int, Field]] = ()
    haze: float | None = None
    is_clear: bool = False  # below --min-haze
    acquisitions: Sequence[Mapping[str, Any]] = ()  # for the report
    neighbour_paths: Sequence[str] = ()  # context for a pixel model
    detected_labels: Labels | None = None


def estimate_sheets(
    estimator: MosaicEstimator,
    entries: Sequence[SheetStatistics],
    requested_rects: Sequence[Rect],
    runner: Runner,
) -> dict[str, SheetEstimate]:
    """Return, by path, the estimates of the sheets that intersect `requested_rects`. They are valid only there."""
    layers, groups, _ = survey_sheets(estimator, entries, runner)
    requested_indices = _find_intersecting(entries, requested_rects)
    if not estimator.dehazer.has_field:
        neighbours = _find_neighbour_paths(entries, groups)
        return {
            entries[index].sheet.path: SheetEstimate(entries[index].sheet, neighbour_paths=neighbours[index])
            for index in requested_indices
        }
    min_haze = estimator.dehazer.settings.min_haze or 0
    may_adjust = estimator.needs_adjustment(sum(map(len, groups)) if min_haze else len(groups))
    rects = [rect.pad(estimator.halo if may_adjust else 0) for rect in requested_rects]
    # Whether a sheet is clear depends on all of it, and affects its neighbours.
    measured_indices = _find_intersecting(entries, rects) if min_haze else requested_indices
    rects += [entries[index].sheet.global_rect for index in measured_indices if min_haze]
    acquisitions = estimator.estimate_fields(layers, groups, runner, rects)
    haze_levels = _compute_haze_levels(acquisitions, entries, measured_indices)
    clear_indices = {index for index, haze in haze_levels.items() if (haze or 0) < min_haze}
    estimate = estimator.adjust_fields(
        _fix_clear_sheets(acquisitions, clear_indices, estimator), runner, requested_rects
    )
    descriptions = describe_acquisitions(estimate, layers, estimator.profile.value_range.width)
    sheet_regions, sheet_acquisitions = defaultdict(list), defaultdict[int, list[dict[str, Any]]](list)
    for index, (acquisition, description) in enumerate(zip(estimate.acquisitions, descriptions, strict=True)):
        del description["inputs"], description["haze"]  # they would describe the partition, not the sheet
        field = IdentityField() if acquisition.is_fixed else acquisition.field
        if acquisition.is_fixed:
            description |= {"label": None, "gain": [1.0] * 3, "offset": [0.0] * 3}
        for region in acquisition.regions:
            sheet_regions[region.layer_index].append((region, index, field))
            if description not in sheet_acquisitions[region.layer_index]:
                sheet_acquisitions[region.layer_index].append(description)
    return {
        entries[index].sheet.path: SheetEstimate(
            entries[index].sheet,
            sheet_regions[index],
            haze_levels[index],
            index in clear_indices,
            sorted(sheet_acquisitions[index], key=lambda description: description["label"] or 0),
            detected_labels=layers[index].labels,
        )
        for index in requested_indices
    }


def composite_sheets(
    estimator: MosaicEstimator,
    source: Raster,
    layers: Sequence[Layer],
    estimates: Sequence[SheetEstimate],
    runner: Runner,
) -> tuple[CompositeRaster, float | None]:
    """Return the result of `MosaicEstimator.create_composite` for one layer per item of `estimates`."""
    groups, fields = defaultdict(list), {}
    for layer_index, estimate in enumerate(estimates):
        for region, acquisition_index, field in estimate.regions:
            groups[acquisition_index].append(replace(region, layer_index=layer_index))
            fields[acquisition_index] = field
    layers = [
        replace(layer, labels=layer.labels or estimate.detected_labels)
        for layer, estimate in zip(layers, estimates, strict=True)
    ]
    return estimator.create_composite(source, layers, list(groups.values()), list(fields.values()), runner)


def _find_intersecting(entries: Sequence[SheetStatistics], rects: Sequence[Rect]) -> list[int]:
    rect_index = RectIndex(rects)
    return [
        index for index, entry in enumerate(entries) if rect_index.find_intersecting(entry.sheet.global_rect)
    ]


def _find_neighbour_paths(
    entries: Sequence[SheetStatistics], groups: Sequence[Sequence[Region]]
) -> dict[int, list[str]]:
    """Return, by index, the paths of each sheet's direct neighbours in its acquisition."""
    paths = defaultdict(list)
    for indices in ([region.layer_index for region in group] for group in groups if len(group) > 1):
        for first, second in find_neighbours([entries[index].sheet for index in indices])[0].tolist():
            paths[indices[first]].append(entries[indices[second]].sheet.path)
            paths[indices[second]].append(entries[indices[first]].sheet.path)
    return paths


def _compute_haze_levels(
    acquisitions: Sequence[Acquisition], entries: Sequence[SheetStatistics], indices: Sequence[int]
) -> dict[int, float | None]:
    """Return, by index, the mean haze level of each sheet's regions, weighted by their numbers of pixels."""
    levels: dict[int, list[tuple[float, float]]] = {index: [] for index in indices}
    for acquisition in acquisitions:
        for region in (region for region in acquisition.regions if region.layer_index in levels):
            haze = acquisition.estimate.compute_haze_level(entries[region.layer_index].sheet.global_rect)
            if haze is not None:
                levels[region.layer_index].append((haze, _count_pixels(region) if region.is_labelled else 1))
    return {
        index: round(sum(haze * count for haze, count in pairs) / sum(count for _, count in pairs), 4)
        if pairs
        else None
        for index, pairs in levels.items()
    }


def _count_pixels(region: Region) -> float:
    return sum(float(array_store.get(key)[COUNT].sum()) for array_store, key in region.cells.keys)


def _fix_clear_sheets(
    acquisitions: list[Acquisition], clear_indices: Collection[int], estimator: MosaicEstimator
) -> list[Acquisition]:
    """Move the sheets that --min-haze passes through into one fixed acquisition, to which the others are tied."""

    def select_regions(acquisition: Acquisition, regions: list[Region]) -> Acquisition:
        statistics = CellStatistics(estimator.profile, merge_region_cells(regions), estimator.array_store)
        return replace(acquisition, regions=regions, statistics=statistics)

    clear_regions, result = [], []
    for acquisition in acquisitions:
        hazy_regions = [region for region in acquisition.regions if region.layer_index not in clear_indices]
        clear_regions += [region for region in acquisition.regions if region.layer_index in clear_indices]
        if len(hazy_regions) == len(acquisition.regions):
            result.append(acquisition)
        elif hazy_regions:
            result.append(select_regions(acquisition, hazy_regions))
    if clear_regions:
        result.append(
            replace(select_regions(acquisitions[0], clear_regions), field=IdentityField(), is_fixed=True)
        )
    return result
