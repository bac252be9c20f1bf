"""Grouping a partition's sheets into acquisitions, and dividing them at seamlines, which may cross between files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.runner import Runner
from tsdehaze.core.scheduling import schedule_by_size
from tsdehaze.jobs.batch.statistics_cache import SheetStatistics, create_survey_layer
from tsdehaze.mosaic.detection.layers import label_layers
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.mosaic.grouping import group_regions
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.regions import Region, split_regions
from tsdehaze.mosaic.survey import Survey
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.settings.job import Settings


def survey_sheets(estimator: MosaicEstimator, entries: Sequence[SheetStatistics], runner: Runner) -> Survey:
    """The survey has one layer for each of `entries`."""
    settings, profile = estimator.dehazer.settings, estimator.profile
    layers = [replace(entry.layer, raster=entry.pixels or entry.layer.raster) for entry in entries]
    groups = group_regions(_list_regions(entries), profile, runner)
    if not (estimator.dehazer.has_field and settings.detects_seamlines):
        return Survey(layers, groups, profile)
    array_store = estimator.array_store.create_substore("detection")
    if not (labelled := label_layers(layers, groups, profile, array_store, runner)):
        return Survey(layers, groups, profile)
    split = partial(_split_sheet, settings, profile, array_store.create_substore("labelled"))
    tasks, areas = list(zip(entries, labelled, strict=True)), [layer.rect.area for layer in layers]
    entries = schedule_by_size("survey", split, tasks, areas, runner)
    return Survey(labelled, group_regions(_list_regions(entries), profile, runner), profile)


def _split_sheet(
    settings: Settings,
    profile: RasterProfile,
    array_store: ArrayStore,
    task: tuple[SheetStatistics, Layer],
    runner: Runner,
) -> SheetStatistics:
    entry, labels = task[0], task[1].labels
    if not labels:
        return entry
    source = open_input(entry.sheet.path, settings)
    layer = create_survey_layer(entry.sheet, source, entry.pixels, entry.has_overlap, settings)
    array_store = array_store.create_substore(entry.sheet.fingerprint)
    return entry._replace(
        regions=split_regions([replace(layer, labels=labels)], entry.regions, profile, array_store, runner)
    )


def _list_regions(entries: Sequence[SheetStatistics]) -> list[Region]:
    """Return the regions of all `entries`, with layer indices that refer to `entries`."""
    indices, regions = {entry.sheet.path: index for index, entry in enumerate(entries)}, []
    for index, entry in enumerate(entries):
        new_indices = {old: indices.get(path, -1) for old, path in enumerate(entry.covering_paths, 1)}
        for region in entry.regions:
            covering_layers = {key: new_indices.get(old, -1) for key, old in region.covering_layers.items()}
            regions.append(replace(region, layer_index=index, covering_layers=covering_layers))
    return regions
