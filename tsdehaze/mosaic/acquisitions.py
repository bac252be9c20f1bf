"""Acquisitions: the parts of a mosaic that were imaged at one time. Each is dehazed alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.core.scheduling import schedule_by_size
from tsdehaze.dehaze.dehazer import Dehazer, HazeEstimate
from tsdehaze.dehaze.field import Field
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.feathered_joins import BlendedField, FeatheredJoin, erase_blended_cells
from tsdehaze.mosaic.join_widths import measure_join_widths
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.regions import Region, merge_region_cells
from tsdehaze.nets.model import CELL_SIZE

_MAX_UPSAMPLING = 32


@dataclass(frozen=True)
class Acquisition:
    """`field` is the network's estimate, with the block adjustment once that is solved."""

    regions: Sequence[Region]
    statistics: CellStatistics
    field: Field
    estimate: HazeEstimate
    feather_widths: Mapping[int, float]  # in cells, by the label on the other side of each feathered seamline
    is_fixed: bool = False  # the adjustment moves only the others towards it

    @property
    def cell_rect(self) -> Rect:
        """The cells that its field must cover."""
        rect = reduce(Rect.union, (region.cell_rect for region in self.regions))
        return rect.pad(math.ceil(max(self.feather_widths.values(), default=0)))

    def get_feather_width(self, other: "Acquisition") -> float:
        """Return 0 if the two do not meet in a feathered seamline."""
        return 0 if self.is_fixed or other.is_fixed else self.feather_widths.get(other.regions[0].label, 0)


def estimate_acquisitions(
    groups: Sequence[tuple[Sequence[Region], CellStatistics]],
    layers: Sequence[Layer],
    dehazer: Dehazer,
    extent: Rect,
    resolution: float | None,
    requested_rects: Sequence[Rect],
    runner: Runner,
    skips_slivers: bool,
) -> list[Acquisition]:
    """Estimate each group's field where it intersects `requested_rects`."""
    requested, tasks = RectIndex(requested_rects), []
    labels = [regions[0].label if regions[0].is_labelled else None for regions, _ in groups]
    widths: list[dict[int, float]] = [{} for _ in groups]
    for pair, width in measure_join_widths([statistics for _, statistics in groups], labels, runner).items():
        widths[pair[0]][pair[1]] = widths[pair[1]][pair[0]] = width
    for (regions, statistics), own_widths in zip(groups, widths, strict=True):
        if joins := [FeatheredJoin(groups[index][1].chunks, width) for index, width in own_widths.items()]:
            statistics = replace(statistics, chunks=erase_blended_cells(statistics.chunks, joins, runner))
        chunks = [rect.scale_up(CELL_SIZE) for rect in statistics.chunks.index.rects]
        upsampling = min(layers[region.layer_index].upsampling for region in regions)
        factor = min(2 ** max(round(math.log2(upsampling)), 0), _MAX_UPSAMPLING)
        rects = [chunk.intersect(extent) for chunk in chunks if requested.find_intersecting(chunk)]
        tasks.append((statistics, rects, factor))
    areas = [sum(rect.area for rect in task[1]) for task in tasks]
    estimates = schedule_by_size(
        "estimate", partial(_estimate_group, dehazer, extent, resolution, skips_slivers), tasks, areas, runner
    )
    acquisitions = []
    for (regions, _), estimate, own_widths in zip(groups, estimates, widths, strict=True):
        assert estimate.statistics is not None
        assert estimate.field is not None
        by_label = {groups[index][0][0].label: width for index, width in own_widths.items()}
        acquisitions.append(Acquisition(regions, estimate.statistics, estimate.field, estimate, by_label))
    return acquisitions


def blend_feathered_fields(acquisitions: Sequence[Acquisition]) -> list[Acquisition]:
    """Return `acquisitions` with fields that agree with each other across each feathered seamline."""
    cells = {
        index: merge_region_cells(each.regions)
        for index, each in enumerate(acquisitions)
        if each.feather_widths
    }
    blended = list(acquisitions)
    for index, own_cells in cells.items():
        own = acquisitions[index]
        joins = [
            (FeatheredJoin(other_cells, width), acquisitions[other].field)
            for other, other_cells in cells.items()
            if (width := own.get_feather_width(acquisitions[other]))
        ]
        blended[index] = replace(own, field=BlendedField(own.field, own_cells, joins))
    return blended


def _estimate_group(
    dehazer: Dehazer,
    extent: Rect,
    resolution: float | None,
    skips_slivers: bool,
    task: tuple[CellStatistics, Sequence[Rect], int],
    runner: Runner,
) -> HazeEstimate:
    statistics, rects, upsampling = task
    estimate = dehazer.estimate_field(
        statistics,
        extent,
        resolution,
        rects,
        runner,
        upsampling=upsampling,
        skips_slivers=skips_slivers,
    )
    return estimate._replace(haze=estimate.compute_haze_level(reduce(Rect.union, rects)) if rects else None)
