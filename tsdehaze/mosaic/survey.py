"""From a job's layers to the regions of each acquisition."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.runner import Runner
from tsdehaze.mosaic.detection.layers import label_layers
from tsdehaze.mosaic.grouping import group_regions
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.regions import Region, collect_regions, split_regions
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.raster.value_range import ValueRange


class Survey(NamedTuple):
    """`layers` have their detected labels, and `profile` has the job's value range."""

    layers: Sequence[Layer]
    groups: list[list[Region]]
    profile: RasterProfile


def survey_layers(
    layers: Sequence[Layer],
    profile: RasterProfile,
    value_range: ValueRange | None,
    detects_seamlines: bool,
    array_store: ArrayStore,
    runner: Runner,
) -> Survey:
    regions, value_range = collect_regions(layers, profile, value_range, array_store, runner)
    profile = replace(profile, value_range=value_range)
    groups = group_regions(regions, profile, runner)
    if detects_seamlines and (
        labelled := label_layers(layers, groups, profile, array_store.create_substore("detection"), runner)
    ):
        regions = split_regions(labelled, regions, profile, array_store.create_substore("labelled"), runner)
        layers, groups = labelled, group_regions(regions, profile, runner)
    return Survey(layers, groups, profile)
