"""From the regions of a mosaic to balanced fields and a composite. `run` and `batch` share this path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.correction.protection import open_protection
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.dehaze.field import Field
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.acquisitions import Acquisition, blend_feathered_fields, estimate_acquisitions
from tsdehaze.mosaic.balance import WINDOW_SIZE, Balance, Balancer, import_solver
from tsdehaze.mosaic.composite import CompositeRaster, CorrectedLayer
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.reference import Reference
from tsdehaze.mosaic.regions import Region, merge_region_cells
from tsdehaze.mosaic.selection import select_layers
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.profile import Raster, RasterProfile

_MAX_UNIT = 4  # cells
_MAX_TRANSITION_CELLS = 512


class MosaicEstimate(NamedTuple):
    acquisitions: list[Acquisition]
    balance: Balance | None  # None if there was nothing to adjust

    def compute_haze_level(self) -> float | None:
        """Return the mean of the acquisitions' haze levels, weighted by their numbers of cells."""
        levels = [
            (acquisition.estimate.haze, sum(rect.area for rect in acquisition.statistics.chunks.index.rects))
            for acquisition in self.acquisitions
            if acquisition.estimate.haze is not None
        ]
        total_area = sum(area for _, area in levels)
        return round(sum(haze * area for haze, area in levels) / total_area, 4) if levels else None


@dataclass(frozen=True)
class MosaicEstimator:
    """`profile` has the job's value range. `extent` is the entire mosaic's, in global pixels."""

    dehazer: Dehazer
    profile: RasterProfile
    extent: Rect
    resolution: float | None
    array_store: ArrayStore

    @property
    def unit(self) -> int:
        """The side, in cells, of the squares in which acquisitions are compared and adjusted."""
        return min(max(max(self.dehazer.choose_scales(self.extent, self.resolution)) // 4, 1), _MAX_UNIT)

    @property
    def halo(self) -> int:
        """The maximum distance, in pixels, at which one acquisition's field affects the adjustment of another."""
        return (WINDOW_SIZE + 2) * self.unit * CELL_SIZE

    @property
    def transition_cells(self) -> float:
        """The width of the blend between overlapping layers."""
        feather_cells = (self.dehazer.settings.feather or 0) / (self.resolution or 1) / CELL_SIZE
        return min(max(feather_cells, 1), _MAX_TRANSITION_CELLS)

    def estimate_mosaic(
        self,
        layers: Sequence[Layer],
        groups: Sequence[Sequence[Region]],
        runner: Runner,
        requested_rects: Sequence[Rect] | None = None,
    ) -> MosaicEstimate:
        """Estimate and balance the fields of `groups` over `requested_rects` (default: the entire job)."""
        halo = self.halo if self.needs_adjustment(len(groups)) else 0
        if halo:
            runner.submit_warmup(import_solver)
        rects = [rect.pad(halo) for rect in requested_rects or [self.extent]]
        # In a part of a job, the number of groups depends on where the job was divided.
        skips_slivers = len(groups) > 1 and requested_rects is None
        acquisitions = self.estimate_fields(layers, groups, runner, rects, skips_slivers=skips_slivers)
        return self.adjust_fields(acquisitions, runner, requested_rects)

    def needs_adjustment(self, acquisition_count: int) -> bool:
        settings = self.dehazer.settings
        return acquisition_count > (0 if settings.match else 1) and bool(settings.balance or settings.match)

    def estimate_fields(
        self,
        layers: Sequence[Layer],
        groups: Sequence[Sequence[Region]],
        runner: Runner,
        rects: Sequence[Rect],
        *,
        skips_slivers: bool = False,
    ) -> list[Acquisition]:
        """Run the network on each of `groups` alone, over `rects`. See `Dehazer.estimate_field` for `skips_slivers`."""
        statistics = [
            CellStatistics(
                self.profile,
                merge_region_cells(regions),
                self.array_store.create_substore(str(index)),
            )
            for index, regions in enumerate(groups)
        ]
        return estimate_acquisitions(
            list(zip(groups, statistics, strict=True)),
            layers,
            self.dehazer,
            self.extent,
            self.resolution,
            rects,
            runner,
            skips_slivers,
        )

    def adjust_fields(
        self, acquisitions: list[Acquisition], runner: Runner, requested_rects: Sequence[Rect] | None = None
    ) -> MosaicEstimate:
        """Balance `acquisitions`, whose fields must be estimated up to `halo` around `requested_rects`."""
        settings, rects = self.dehazer.settings, requested_rects or [self.extent]
        if not self.needs_adjustment(len(acquisitions)):
            return MosaicEstimate(blend_feathered_fields(acquisitions), None)
        reference = (
            Reference.open(settings.match, self.profile, self.extent, settings.match_strength)
            if settings.match
            else None
        )
        balancer = Balancer(
            acquisitions,
            self.extent,
            self.unit,
            reference,
            settings.balance and len(acquisitions) > 1,
            self.array_store.create_substore("balance"),
        )
        balance = balancer.balance_acquisitions(rects, requested_rects is None, runner)
        return MosaicEstimate(blend_feathered_fields(balance.acquisitions), balance)

    def create_composite(
        self,
        source: Raster,
        layers: Sequence[Layer],
        groups: Sequence[Sequence[Region]],
        fields: Sequence[Field],
        runner: Runner,
    ) -> tuple[CompositeRaster, float | None]:
        """Return the composite on the grid of `profile`, and its unfilled cloud fraction if cloud was looked for."""
        settings = self.dehazer.settings
        regions_by_layer: list[dict[int, tuple[Region, int, Field]]] = [{} for _ in layers]
        for index, (regions, field) in enumerate(zip(groups, fields, strict=True)):
            for region in regions:
                regions_by_layer[region.layer_index][region.label] = region, index, field
        raster = CompositeRaster(
            self.profile,
            source,
            [CorrectedLayer(layer, regions) for layer, regions in zip(layers, regions_by_layer, strict=True)],
            RectIndex([layer.rect for layer in layers]),
            self.unit,
            self.transition_cells,
            settings.strength,
            open_protection(settings.protect, self.profile) if settings.protect else None,
        )
        if settings.composite == "last" and not any(layer.cloud_mask for layer in layers):
            return raster, None
        return select_layers(
            raster, settings.composite == "clearest", self.array_store.create_substore("selection"), runner
        )
