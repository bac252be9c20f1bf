"""Runs the three dehazing stages with a model and its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.errors import OptionError
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner, ignore_progress
from tsdehaze.dehaze.correction.corrector import Corrector, DehazedRaster, FieldCorrector
from tsdehaze.dehaze.correction.protection import open_protection
from tsdehaze.dehaze.correction.windowed import WindowCorrector
from tsdehaze.dehaze.estimation.estimator import Estimator
from tsdehaze.dehaze.estimation.exposure import is_linear_data, select_model
from tsdehaze.dehaze.estimation.fusion import FusedField
from tsdehaze.dehaze.estimation.saved_field import SavedField
from tsdehaze.dehaze.estimation.scales import choose_scales
from tsdehaze.dehaze.field import Field, compute_opacity
from tsdehaze.dehaze.statistics.cells import COUNT
from tsdehaze.dehaze.statistics.collection import CellStatistics, collect_cell_statistics
from tsdehaze.dehaze.windows import WindowGrid
from tsdehaze.nets.devices import resolve_device
from tsdehaze.nets.model import CELL_SIZE, Model
from tsdehaze.nets.registry import load_model
from tsdehaze.raster.encoding import check_offset_declared
from tsdehaze.raster.geo.global_grid import get_global_extent, to_global_rect
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.raster.sampling import get_default_value_range
from tsdehaze.raster.value_range import ValueRange
from tsdehaze.settings.job import Settings

# Per worker. Below this, the CPU finishes the field network's windows before torch has initialised a GPU.
_MIN_GPU_PIXELS = 250_000_000
_HAZE_LEVEL_CHUNK_SIZE = 512  # cells


def check_value_range(name: str, profile: RasterProfile, settings: Settings) -> None:
    """Reject an input with a suspected offset, unless `settings` give the range or remove no haze."""
    if not (settings.range or settings.field) and settings.strength:
        check_offset_declared(name, profile)


class HazeEstimate(NamedTuple):
    """The raster-wide results that block correction needs. `field` is None for a full-resolution model.

    `fused` and `statistics` are set only if the field was estimated, not loaded.
    """

    value_range: ValueRange
    field: Field | None = None
    haze: float | None = None  # mean opacity of the raster; set by `Dehazer.estimate_haze`
    fused: FusedField | None = None
    statistics: CellStatistics | None = None

    def compute_haze_level(self, global_rect: Rect) -> float | None:
        """Return the mean opacity (0 to 1) of the valid pixels in `global_rect`, or None if it is unknown."""
        if not (self.fused and self.statistics):
            return None
        scale, opacity_sum, pixel_count = self.fused.scale, 0.0, 0.0
        for chunk in global_rect.scale_down(CELL_SIZE * scale).split_on_grid(_HAZE_LEVEL_CHUNK_SIZE):
            counts = self.statistics.read_cells(chunk, scale)[COUNT]
            if counts.any():
                opacity_sum += float((compute_opacity(self.fused.fuse_scales(chunk)) * counts).sum())
                pixel_count += float(counts.sum())
        return round(opacity_sum / pixel_count, 4) if pixel_count else None


@dataclass(frozen=True)
class Dehazer:
    model: Model
    settings: Settings

    @classmethod
    def load(cls, settings: Settings) -> "Dehazer":
        """Load the model on the CPU; `select_device` may move it later."""
        dehazer = cls(load_model(settings.model, "cpu"), settings)
        if not dehazer.has_field and (flag := settings.find_field_flag()):
            raise OptionError(
                f"{dehazer.model.name} works on pixels and has no haze field, which {flag} needs; "
                "leave that out, or use --model field."
            )
        return dehazer

    def select_device(self, pixel_count: int, runner: Runner) -> "Dehazer":
        """Return a dehazer on the device that suits a job of `pixel_count`, as resolved on a worker of `runner`."""
        device = self.settings.device
        is_small_job = self.has_field and pixel_count < _MIN_GPU_PIXELS * runner.worker_count
        if device == "cpu" or (device == "auto" and is_small_job):
            return self
        (resolved_device,) = replace(runner, progress_callback=ignore_progress).map(
            "start", resolve_device, [device]
        )
        return replace(self, model=replace(self.model, device=resolved_device))

    @property
    def has_field(self) -> bool:
        return self.model.model_type == "field"

    @property
    def stride(self) -> int:
        tile, overlap = self.settings.tile, self.settings.overlap
        if overlap is not None:
            return tile - overlap
        # An odd cell count makes overlapping windows meet the network's internal strides in different phases.
        return (tile // 2 * 29 // 32 // CELL_SIZE | 1) * CELL_SIZE if self.has_field else tile * 3 // 4

    def get_stride(self, scale: int) -> int:
        """Scale 2 has three quarters of the windows wherever it is used, and three coarser scales hide its grid."""
        is_sparse = scale == 2 and self.settings.overlap is None and self.model.max_scale >= 16
        return (self.settings.tile * 45 // 64 // CELL_SIZE | 1) * CELL_SIZE if is_sparse else self.stride

    @property
    def batch_size(self) -> int:
        cpu_batch_size, gpu_batch_size = (16, 256) if self.has_field else (1, 8)
        return self.settings.batch_size or (cpu_batch_size if self.model.device == "cpu" else gpu_batch_size)

    def get_known_value_range(self, profile: RasterProfile) -> ValueRange | None:
        """Return the value range, or None if it must be estimated from the pixels."""
        if self.settings.range:
            return ValueRange(*self.settings.range, saturates=False)
        return get_default_value_range(profile)

    def choose_scales(self, extent: Rect, resolution: float | None) -> dict[int, float]:
        return choose_scales(*extent.shape, resolution, self.model.max_scale) if self.has_field else {1: 1.0}

    def compute_receptive_field(self, extent: Rect, resolution: float | None) -> int:
        """Return the maximum distance, in pixels, at which an input pixel affects the result."""
        scales = self.choose_scales(extent, resolution)
        return (self.settings.tile + 4 * CELL_SIZE) * max(scales)

    def estimate_field(
        self,
        statistics: CellStatistics,
        extent: Rect,
        resolution: float | None,
        requested_rects: Sequence[Rect],
        runner: Runner,
        *,
        upsampling: int = 1,
        skips_slivers: bool = False,
    ) -> HazeEstimate:
        """Estimate the field over `requested_rects`, which are global pixel rectangles within `extent`.

        The network sees a raster that was enlarged by `upsampling`, a power of two, at its original resolution.
        `skips_slivers` saves windows along the edges of an acquisition, of which a mosaic has many.
        """
        native_scales = self.choose_scales(
            extent.scale_down(upsampling), resolution and resolution * upsampling
        )
        scales = {scale * upsampling: weight for scale, weight in native_scales.items()}
        statistics = statistics.build_overview(min(scales), runner)
        is_linear = is_linear_data(statistics.profile, resolution)
        estimator = Estimator(
            statistics,
            select_model(self.model, is_linear),
            extent,
            self.settings.tile,
            {scale * upsampling: self.get_stride(scale) for scale in native_scales},
            self.batch_size,
            upsampling,
            skips_slivers,
        )
        fused = estimator.estimate(scales, requested_rects, runner)
        return HazeEstimate(statistics.profile.value_range, fused, None, fused, statistics)

    def estimate_haze(
        self,
        raster: Raster,
        chunks: Sequence[Rect],
        resolution: float | None,
        array_store: ArrayStore,
        runner: Runner,
        *,
        saved: SavedField | None = None,
        value_range: ValueRange | None = None,
        statistics: CellStatistics | None = None,
    ) -> HazeEstimate:
        """Estimate the value range and haze of `raster`, except what `saved`, `value_range` or the settings give."""
        profile = raster.profile
        if value_range is None:
            check_value_range("The input", profile, self.settings)
        value_range = (
            value_range or self.get_known_value_range(profile) or (saved.value_range if saved else None)
        )
        if saved or not self.has_field:
            value_range = (
                value_range
                or collect_cell_statistics(raster, chunks, None, array_store, runner).profile.value_range
            )
            return HazeEstimate(value_range, saved, saved.haze if saved else None)
        runner.submit_warmup(self.model.build)
        statistics = statistics or collect_cell_statistics(raster, chunks, value_range, array_store, runner)
        requested_rects = [to_global_rect(chunk, profile) for chunk in chunks]
        estimate = self.estimate_field(
            statistics, get_global_extent(profile), resolution, requested_rects, runner
        )
        return estimate._replace(haze=estimate.compute_haze_level(get_global_extent(profile)))

    def create_dehazed_raster(
        self, source: Raster, profile: RasterProfile, field: Field | None, surroundings: Raster | None = None
    ) -> DehazedRaster:
        """`profile` is the source's, with the job's value range. Only full-resolution models read `surroundings`."""
        corrector: Corrector
        if field:
            corrector = FieldCorrector(field)
        else:
            surroundings = surroundings or source
            grid = WindowGrid(self.settings.tile, self.stride, get_global_extent(surroundings.profile))
            corrector = WindowCorrector(
                surroundings, self.model, grid, self.batch_size, self.settings.threads
            )
        protection = open_protection(self.settings.protect, profile) if self.settings.protect else None
        return DehazedRaster(profile, source, corrector, self.settings.strength, protection)
