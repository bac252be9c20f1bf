"""Detection within a job's inputs. Sheets of one image are searched together, so a seamline may cross between files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.core.scheduling import schedule_by_size
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.detection.detector import detect_acquisitions
from tsdehaze.mosaic.detection.labels import DetectedLabels
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.regions import Region, merge_region_cells
from tsdehaze.raster.geo.global_grid import to_global_rect
from tsdehaze.raster.profile import Block, RasterProfile


@dataclass(frozen=True)
class _SheetRaster:
    """Some of a job's layers on the job's grid, with the last on top. They may exceed the bounds of `profile`."""

    profile: RasterProfile
    layers: Sequence[Layer]
    index: RectIndex

    def read(self, rect: Rect) -> Block:
        result, rect = self.profile.create_empty_block(rect), to_global_rect(rect, self.profile)
        assert result.valid is not None
        for layer in (self.layers[index] for index in self.index.find_intersecting(rect)):
            common = layer.rect.intersect(rect)
            (pixels, valid), slices = layer.read(common)[0], common.to_slices(rect)
            selection = ... if valid is None else valid
            result.pixels[slices][selection], result.valid[slices][selection] = pixels[selection], True
        return result


def label_layers(
    layers: Sequence[Layer],
    groups: Sequence[Sequence[Region]],
    profile: RasterProfile,
    array_store: ArrayStore,
    runner: Runner,
) -> list[Layer] | None:
    """Return `layers` with the acquisitions found within each of `groups`, or None if no group has a seamline."""
    tasks, areas = [], []
    groups = [regions for regions in groups if _may_have_seamlines(layers[regions[0].layer_index])]
    for index, regions in enumerate(groups):
        sheets = [layers[region.layer_index] for region in regions]
        statistics = CellStatistics(
            profile, merge_region_cells(regions), array_store.create_substore(str(index))
        )
        tasks.append((_SheetRaster(profile, sheets, RectIndex([sheet.rect for sheet in sheets])), statistics))
        areas.append(sum(sheet.rect.area for sheet in sheets))
    results = schedule_by_size("find seamlines", _detect_in_group, tasks, areas, runner)
    labelled, first_label = list(layers), 1  # a layer without labels has label 0
    for regions, labels in zip(groups, results, strict=True):
        if labels:
            numbered = replace(labels, acquisitions=labels.acquisitions + first_label)
            first_label += labels.acquisition_count
            for index in (region.layer_index for region in regions):
                labelled[index] = replace(layers[index], labels=replace(numbered, extent=layers[index].rect))
    return labelled if any(results) else None


def _may_have_seamlines(layer: Layer) -> bool:
    return not (layer.labels or layer.raster.profile.product)  # a product is one acquisition


def _detect_in_group(task: tuple[_SheetRaster, CellStatistics], runner: Runner) -> DetectedLabels | None:
    return detect_acquisitions(*task, runner)
