"""Executing a plan up to the raster that is written: statistics, fields, block adjustment and compositing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.redaction import redact_path
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.dehaze.correction.corrector import DehazedRaster
from tsdehaze.dehaze.correction.protection import Protection
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.dehaze.estimation.saved_field import FieldRaster, SavedField
from tsdehaze.dehaze.field import Field
from tsdehaze.mosaic.balance import Step
from tsdehaze.mosaic.composite import CompositeField, CompositeRaster
from tsdehaze.mosaic.estimation import MosaicEstimate, MosaicEstimator
from tsdehaze.mosaic.joined import survey_raster
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.saved_fields import AcquisitionFieldRaster, assign_saved_fields
from tsdehaze.mosaic.survey import Survey, survey_layers
from tsdehaze.pipeline.layers import cache_layers
from tsdehaze.pipeline.provenance import create_result_profile
from tsdehaze.raster.geo.global_grid import compute_ground_resolution, get_global_extent
from tsdehaze.raster.io.disk_cache import cache_source_on_disk
from tsdehaze.raster.io.memory_cache import cache_in_memory
from tsdehaze.raster.io.source import Source
from tsdehaze.raster.products.cloud_mask import find_opaque_cloud
from tsdehaze.raster.profile import Raster


@dataclass(frozen=True)
class CorrectionPlan:
    source: Source
    dehazer: Dehazer
    saved_field: SavedField | None
    layers: Sequence[Layer]  # empty if `source` is corrected as one image
    fingerprint: str
    reserved_bytes: int  # of disk space, which decoded copies of the inputs must leave free


class Correction(NamedTuple):
    raster: DehazedRaster | CompositeRaster
    haze: float | None
    field: Field | None
    field_raster: Raster | None  # what --save-field writes
    details: dict[str, Any]  # for the report
    composite: CompositeRaster | None = None
    worst_steps: Sequence[Step] = ()


def correct_source(plan: CorrectionPlan, work: WorkDirectory, runner: Runner) -> Correction:
    array_store, statistics = work.create_array_store("haze"), None
    if plan.layers:
        return _correct_layers(plan, _survey_inputs(plan, work, array_store, runner), array_store, runner)
    dehazer, profile = plan.dehazer, plan.source.profile
    (source,) = cache_in_memory([plan.source], runner)
    if source is plan.source:
        source = cache_source_on_disk(plan.source, work, runner, passes=2, reserve=plan.reserved_bytes)
    chunks, resolution = plan.source.list_chunks(), compute_ground_resolution(profile)
    if not plan.saved_field:
        survey, statistics = survey_raster(plan.source.name, source, chunks, dehazer, array_store, runner)
        if survey:
            return _correct_layers(plan, survey, array_store, runner)
    estimate = dehazer.estimate_haze(
        source, chunks, resolution, array_store, runner, saved=plan.saved_field, statistics=statistics
    )
    profile = create_result_profile(profile, estimate.value_range, dehazer, plan.fingerprint, estimate.haze)
    field_raster = FieldRaster.from_field(estimate.field, profile, estimate.haze) if estimate.field else None
    raster = dehazer.create_dehazed_raster(source, profile, estimate.field)
    return Correction(raster, estimate.haze, estimate.field, field_raster, {})


def _survey_inputs(
    plan: CorrectionPlan, work: WorkDirectory, array_store: ArrayStore, runner: Runner
) -> Survey:
    dehazer, profile, saved = plan.dehazer, plan.source.profile, plan.saved_field
    layers = cache_layers(plan.layers, work, runner, plan.reserved_bytes)
    layers = layers if dehazer.settings.cloud_mask else add_product_cloud_masks(layers)
    if not saved:
        runner.submit_warmup(dehazer.model.build)
    value_range = dehazer.get_known_value_range(profile) or (saved.value_range if saved else None)
    # A saved field has labels only if they were detected or given when it was saved.
    may_have_labels = not saved or any(label for entry in saved.acquisitions for _, label in entry["regions"])
    detects_seamlines = dehazer.settings.detects_seamlines and may_have_labels
    return survey_layers(layers, profile, value_range, detects_seamlines, array_store, runner)


def _correct_layers(
    plan: CorrectionPlan, survey: Survey, array_store: ArrayStore, runner: Runner
) -> Correction:
    dehazer, saved, (layers, groups, profile) = plan.dehazer, plan.saved_field, survey
    value_range = profile.value_range
    estimator = MosaicEstimator(
        dehazer, profile, get_global_extent(profile), compute_ground_resolution(profile), array_store
    )
    if saved:
        groups, fields = assign_saved_fields(saved, [region for regions in groups for region in regions])
        estimate, haze = MosaicEstimate([], None), saved.haze
    else:
        estimate = estimator.estimate_mosaic(layers, groups, runner)
        fields, haze = (
            [acquisition.field for acquisition in estimate.acquisitions],
            estimate.compute_haze_level(),
        )
    profile = create_result_profile(profile, value_range, dehazer, plan.fingerprint, haze)
    composite, cloud_fraction = replace(estimator, profile=profile).create_composite(
        plan.source, layers, groups, fields, runner
    )
    details: dict[str, Any] = (
        {"acquisitions": describe_acquisitions(estimate, layers, value_range.width)}
        if estimate.acquisitions
        else {}
    )
    raster: DehazedRaster | CompositeRaster = composite
    if cloud_fraction is not None:
        details["unfilled_cloud_fraction"] = round(cloud_fraction, 6)
    elif not dehazer.settings.strength:  # the inputs' pixels exactly, without blending
        raster = dehazer.create_dehazed_raster(plan.source, profile, None)
    field, field_raster = CompositeField(composite, fields), None
    if dehazer.settings.save_field and len(estimate.acquisitions) > 1:
        field_raster = AcquisitionFieldRaster.from_acquisitions(estimate.acquisitions, profile, haze)
    saved_raster = field_raster or FieldRaster.from_field(fields[0] if fields else field, profile, haze)
    worst_steps = estimate.balance.worst_steps if estimate.balance else ()
    return Correction(raster, haze, field, saved_raster, details, composite, worst_steps)


def add_product_cloud_masks(layers: Sequence[Layer]) -> list[Layer]:
    """Give each layer that is a product its opaque cloud as the cloud mask."""
    clouds = (find_opaque_cloud(layer.raster) for layer in layers)
    return [
        replace(layer, cloud_mask=Protection(cloud)) if cloud else layer
        for layer, cloud in zip(layers, clouds, strict=True)
    ]


def describe_acquisitions(
    estimate: MosaicEstimate, layers: Sequence[Layer], value_width: float
) -> list[dict[str, Any]]:
    """Return the report's entries. Offsets and steps are in the raster's units."""
    entries = []
    for index, acquisition in enumerate(estimate.acquisitions):
        regions, balance = acquisition.regions, estimate.balance
        step = balance.remaining_steps[index] * value_width if balance else np.nan
        entries.append(
            {
                "inputs": [redact_path(layers[region.layer_index].name) for region in regions],
                "label": regions[0].label if regions[0].is_labelled else None,
                "haze": acquisition.estimate.haze,
                "gain": [_round_value(gain) for gain in balance.gains[index]] if balance else [1.0] * 3,
                "offset": [_round_value(offset * value_width) for offset in balance.offsets[index]]
                if balance
                else [0.0] * 3,
                "remaining_step": None if np.isnan(step) else _round_value(step),
            }
        )
    return entries


def _round_value(value: float) -> float:
    return float(f"{value:.4g}")
