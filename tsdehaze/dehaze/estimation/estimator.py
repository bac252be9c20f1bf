"""Runs the network on overlapping windows of cell statistics, at several scales."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import batched
from typing import NamedTuple

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.estimation.exposure import normalise_exposure
from tsdehaze.dehaze.estimation.fusion import (
    ACCUMULATOR_PLANE_COUNT,
    FusedField,
    ScaleAccumulator,
    accumulate_window,
)
from tsdehaze.dehaze.estimation.probing import BLOCK_SIZE, infer_clear_field, list_probes
from tsdehaze.dehaze.field import LOG_SIGMA, OFFSET
from tsdehaze.dehaze.statistics.cells import COUNT, build_network_input
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.dehaze.windows import WindowGrid
from tsdehaze.nets.model import CELL_SIZE, Model
from tsdehaze.raster.pixel_ops import dilate_mask
from tsdehaze.raster.resample import compute_reflection_indices

_Transform = Callable[[np.ndarray], np.ndarray]

_SIZE_MULTIPLE = 8  # cells; the network downsamples by 2 three times
# Test-time augmentation: haze is isotropic and the network's errors are not, so they average out. Each transform is
# its own inverse.
_TTA_TRANSFORMS: tuple[_Transform, ...] = (
    lambda batch: batch,
    lambda batch: batch[..., ::-1, ::-1],
    lambda batch: batch.swapaxes(2, 3),
    lambda batch: batch[..., ::-1, ::-1].swapaxes(2, 3),
)
# Errors also depend on the phase of the network's strides. Overlapping windows vary that phase; a single window is
# shifted by these cell offsets instead, one per transform, which spreads the phases evenly.
_SINGLE_WINDOW_SHIFTS = ((0, 0), (5, 1), (4, 4), (1, 5))


@dataclass(frozen=True)
class Estimator:
    """`extent` (global coordinates), `window_size` and `strides` (by scale) are in pixels."""

    statistics: CellStatistics
    model: Model
    extent: Rect
    window_size: int
    strides: Mapping[int, int]
    batch_size: int
    upsampling: int = 1  # grid pixels per pixel of the original raster
    skips_slivers: bool = False

    def create_grid(self, scale: int) -> WindowGrid:
        extent, window_size = self.extent.scale_down(CELL_SIZE * scale), self.window_size // CELL_SIZE
        # Cells lie on the global grid, so an image of exactly one window's size can intersect one extra cell.
        tolerance = 1
        if self.model.min_window_size:
            min_size = max(max(extent.shape) - tolerance, self.model.min_window_size // CELL_SIZE)
            window_size = min(window_size, math.ceil(min_size / _SIZE_MULTIPLE) * _SIZE_MULTIPLE)
        return WindowGrid(window_size, min(self.strides[scale] // CELL_SIZE, window_size), extent, tolerance)

    def estimate(
        self, scale_weights: Mapping[int, float], requested_rects: Sequence[Rect], runner: Runner
    ) -> FusedField:
        """Return a field that is complete over the pixels of `requested_rects`."""
        tasks = [
            task
            for scale in scale_weights
            for task in self._list_tasks(scale, scale_weights, requested_rects)
        ]
        tasks.sort(
            key=lambda task: -len(task.transform_indices)
        )  # longest first, so that the workers finish together
        chunk_rects: dict[int, dict[str, Rect]] = {scale: {} for scale in scale_weights}
        for task, key in zip(tasks, runner.map("estimate", partial(_blend_group, self), tasks), strict=True):
            if key:
                chunk_rects[task.scale][key] = reduce(Rect.union, task.windows)
        return FusedField(
            tuple(
                ScaleAccumulator(
                    scale,
                    scale_weights[scale],
                    ChunkedArray.from_store(self.statistics.array_store, chunk_rects[scale]),
                    self.create_grid(scale).covered_rect,
                )
                for scale in sorted(scale_weights)
            )
        )

    def _list_tasks(
        self, scale: int, scales: Collection[int], requested_rects: Sequence[Rect]
    ) -> list["_WindowGroup"]:
        grid, groups = self.create_grid(scale), defaultdict(list)
        windows = grid.select_windows(requested_rects, CELL_SIZE * scale, 2)
        # A block must lie within the receptive field of the coarsest scale, and its probes must cover it.
        has_probes = 4 * scale <= max(scales) and 2 * grid.stride <= grid.window_size
        if has_probes:
            probes = {probe for window in windows for probe in list_probes(grid, window)}
            windows = sorted(
                {*windows, *(probe for probe in probes if probe in grid.find_intersecting(probe))}
            )
        group_size = math.ceil(math.sqrt(self.batch_size) / BLOCK_SIZE) * BLOCK_SIZE * grid.stride
        for window in windows:
            groups[window.top // group_size, window.left // group_size].append(window)
        transform_indices = self._select_transforms(scale, scales)
        return [_WindowGroup(scale, transform_indices, group, has_probes) for group in groups.values()]

    def _select_transforms(self, scale: int, scales: Collection[int]) -> Sequence[int]:
        if not self.create_grid(scale).is_single_window:
            return range(count_views(scale, scales))
        # A single window has no neighbours to average its errors. If every scale is a single window, inference
        # dominates the run time, and alternating the transforms between scales scores about as well.
        if len(scales) > 1 and self.create_grid(min(scales)).is_single_window:
            return (0, 3) if scale.bit_length() % 2 else (1, 2)
        return range(len(_TTA_TRANSFORMS))


def count_views(scale: int, scales: Collection[int]) -> int:
    """Return the number of test-time transforms per window.

    The coarsest scale has few windows, so a second transform is cheap there. More gain under 0.05 dB.
    """
    return 2 if min(scales) < scale == max(scales) else 1


class _WindowGroup(NamedTuple):
    """One task: neighbouring windows of one scale."""

    scale: int
    transform_indices: Sequence[int]  # indices into _TTA_TRANSFORMS
    windows: list[Rect]
    has_probes: bool


def _blend_group(estimator: Estimator, group: _WindowGroup) -> str | None:
    """Store the group's accumulator planes and return their key, or None if the group has no valid cell."""
    scale, _, windows, has_probes = group
    grid, array_store = estimator.create_grid(scale), estimator.statistics.array_store
    bounds = reduce(Rect.union, windows)
    key = f"blend{scale}_{bounds.name}_{len(windows)}"
    if array_store.contains_key(key):
        return key
    clipped_rect = bounds.intersect(grid.extent)
    cells = estimator.statistics.read_cells(clipped_rect, scale)
    valid = np.zeros(bounds.shape, bool)
    valid[clipped_rect.to_slices(bounds)] = cells[COUNT] > 0
    windows = [window for window in windows if valid[grid.get_core(window).to_slices(bounds)].any()]
    if estimator.skips_slivers and min(grid.extent.shape) > grid.window_size + grid.tolerance:
        windows = [
            window for window in windows if not _is_sliver(grid, window, valid[window.to_slices(bounds)])
        ]
    if not windows:
        return None
    planes = np.zeros((len(cells), *bounds.shape), np.float32)
    planes[:, *clipped_rect.to_slices(bounds)] = cells
    fields: dict[Rect, np.ndarray] = {}

    def run_windows(selected: list[Rect]) -> None:
        for batch in batched(selected, estimator.batch_size):
            indices = [window.to_slices(bounds) for window in batch]
            statistics = [_fill_by_reflection(planes[:, *index], valid[index]) for index in indices]
            fields.update(zip(batch, _compute_fields(estimator, group, statistics), strict=True))

    if has_probes:
        run_windows([window for window in windows if window in list_probes(grid, window)])
        infer_field = cache(partial(infer_clear_field, fields=fields))
        for window in windows:
            if window not in fields and (field := infer_field(list_probes(grid, window))) is not None:
                fields[window] = field
    run_windows([window for window in windows if window not in fields])
    sums = np.zeros((ACCUMULATOR_PLANE_COUNT, *bounds.shape), np.float32)
    for window in windows:
        accumulate_window(sums[:, *window.to_slices(bounds)], fields[window], grid.weights)
    array_store.put(key, sums)
    return key


def _compute_fields(estimator: Estimator, group: _WindowGroup, windows: list[np.ndarray]) -> np.ndarray:
    """Return the network's field for the statistics of each of `windows`, in the units of the job's value range."""
    gains = np.ones((len(windows), 1, 1), np.float32)
    if level := estimator.model.linear_level:
        for index, cells in enumerate(windows):
            windows[index], gains[index] = normalise_exposure(cells, level)
    batch = np.stack([build_network_input(cells, group.scale // estimator.upsampling) for cells in windows])
    is_single_window = estimator.create_grid(group.scale).is_single_window
    shifts = _SINGLE_WINDOW_SHIFTS if is_single_window else [(0, 0)] * len(_TTA_TRANSFORMS)
    fields = np.mean(
        [
            _run_transformed(estimator.model, batch, _TTA_TRANSFORMS[index], shifts[index])
            for index in group.transform_indices
        ],
        axis=0,
    )
    fields[:, OFFSET] /= gains[:, None]
    fields[:, LOG_SIGMA] = fields[:, LOG_SIGMA].clip(-7, 0) - np.log(gains)
    return fields


def _is_sliver(grid: WindowGrid, window: Rect, valid: np.ndarray) -> bool:
    """Return whether the window's core has valid cells only at its rim, all of which an adjacent window covers.

    A window with a valid cell in the central half of its core is never a sliver, so the adjacent one does run.
    """
    inset = grid.stride // 4
    rows, columns = (
        (np.arange(grid.window_size) + start - inset) % grid.stride < grid.stride - 2 * inset
        for start in window[:2]
    )
    is_central, core = valid & np.outer(rows, columns), grid.get_core(window).to_slices(window)
    radius = inset + (grid.window_size - grid.stride) // 5
    return not is_central[core].any() and bool(dilate_mask(is_central, radius)[core][valid[core]].all())


def _run_transformed(
    model: Model, batch: np.ndarray, transform: _Transform, shift: tuple[int, int]
) -> np.ndarray:
    """Run `model` on `batch` after shifting it (with reflection padding) and transforming it; undo both."""
    (row_shift, column_shift), window_size = shift, batch.shape[-1]
    if row_shift or column_shift:
        margins = [(cells, -cells % _SIZE_MULTIPLE) for cells in shift]
        batch = np.pad(batch, [(0, 0), (0, 0), *margins], "symmetric")
    return transform(model(transform(batch)))[
        ..., row_shift : row_shift + window_size, column_shift : column_shift + window_size
    ]


def _fill_by_reflection(planes: np.ndarray, valid: np.ndarray) -> np.ndarray:
    return planes if valid.all() else planes[:, *compute_reflection_indices(valid)]
