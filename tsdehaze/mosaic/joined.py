"""A single raster, which may be an already joined mosaic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tsdehaze.core.array_store import ArrayStore, MemoryArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.correction.corrector import DehazedRaster
from tsdehaze.dehaze.dehazer import Dehazer, check_value_range
from tsdehaze.dehaze.field import Field
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.composite import CompositeField, CompositeRaster
from tsdehaze.mosaic.estimation import MosaicEstimator
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.regions import merge_region_cells
from tsdehaze.mosaic.survey import Survey, survey_layers
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.profile import Raster


class DehazingResult(NamedTuple):
    raster: DehazedRaster | CompositeRaster
    field: Field | None
    haze: float | None
    acquisition_count: int


def survey_raster(
    name: str,
    raster: Raster,
    chunks: Sequence[Rect],
    dehazer: Dehazer,
    array_store: ArrayStore,
    runner: Runner,
) -> tuple[Survey | None, CellStatistics | None]:
    """Return the survey of `raster` if it has seamlines, or else its statistics if they were collected."""
    profile = raster.profile
    if not (dehazer.has_field and dehazer.settings.detects_seamlines):
        return None, None
    check_value_range(name, profile, dehazer.settings)
    runner.submit_warmup(dehazer.model.build)
    layers = [Layer(name, raster, get_global_extent(profile), chunks)]
    survey = survey_layers(layers, profile, dehazer.get_known_value_range(profile), True, array_store, runner)
    if survey.layers[0].labels:
        return survey, None
    cells = merge_region_cells([region for regions in survey.groups for region in regions])
    return None, CellStatistics(survey.profile, cells, array_store)


def dehaze_raster(
    raster: Raster, chunks: Sequence[Rect], dehazer: Dehazer, resolution: float | None, runner: Runner
) -> DehazingResult:
    """Dehaze and balance the acquisitions of `raster`, with all intermediate results in memory."""
    array_store = MemoryArrayStore()
    survey, statistics = survey_raster("The input", raster, chunks, dehazer, array_store, runner)
    if not survey:
        haze = dehazer.estimate_haze(raster, chunks, resolution, array_store, runner, statistics=statistics)
        profile = replace(raster.profile, value_range=haze.value_range)
        return DehazingResult(
            dehazer.create_dehazed_raster(raster, profile, haze.field), haze.field, haze.haze, 1
        )
    layers, groups, profile = survey
    estimator = MosaicEstimator(dehazer, profile, get_global_extent(profile), resolution, array_store)
    estimate = estimator.estimate_mosaic(layers, groups, runner)
    fields = [acquisition.field for acquisition in estimate.acquisitions]
    composite, _ = estimator.create_composite(raster, layers, groups, fields, runner)
    return DehazingResult(
        composite, CompositeField(composite, fields), estimate.compute_haze_level(), len(fields)
    )
