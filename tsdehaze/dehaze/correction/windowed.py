"""Correction with a full-resolution network, by blending overlapping pixel windows."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, reduce

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import get_cpu_count
from tsdehaze.dehaze.correction.corrector import CHUNK_SHAPE, Index
from tsdehaze.dehaze.statistics.collar import CollarDetector
from tsdehaze.dehaze.windows import WindowGrid
from tsdehaze.nets.model import Model
from tsdehaze.raster.pixel_ops import select_bands
from tsdehaze.raster.profile import Block, Raster, RasterProfile
from tsdehaze.raster.resample import compute_reflection_indices

# Network output minus input for each window of a batch. Windows without valid pixels in the core are omitted.
type Residuals = dict[Rect, np.ndarray]

_MAX_CACHED_PIXELS = 2**24  # 12 bytes each; enough for one row of windows across 20,000 px


class _WindowResultCache:
    """Caches each window's result until all blocks that intersect the window have claimed it."""

    def __init__(self) -> None:
        self._entries: dict[Rect, tuple[Future[Residuals], int]] = {}  # result and unclaimed area
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["_WindowResultCache"], tuple[()]]:
        return _WindowResultCache, ()

    def claim_windows(
        self,
        grid: WindowGrid,
        global_rect: Rect,
        submit: Callable[[list[Rect]], dict[Rect, Future[Residuals]]],
    ) -> dict[Rect, Future[Residuals]]:
        """Return futures for the windows that intersect `global_rect`, in order. `submit` starts the uncached ones."""
        windows, claimed = grid.find_intersecting(global_rect), {}
        with self._lock:
            for window, future in submit(
                [window for window in windows if window not in self._entries]
            ).items():
                self._entries[window] = future, window.intersect(grid.extent).area
            for window in windows:
                claimed[window], area = self._entries.pop(window)
                if (area := area - window.intersect(global_rect).area) > 0:
                    self._entries[window] = claimed[window], area
            while len(self._entries) * grid.window_size**2 > _MAX_CACHED_PIXELS:
                del self._entries[next(iter(self._entries))]
        return claimed


@dataclass(frozen=True)
class WindowCorrector:
    """`surroundings` is the source, or a mosaic of it and its neighbours, and covers `grid.extent`."""

    surroundings: Raster
    model: Model
    grid: WindowGrid
    batch_size: int
    threads: int | None
    result_cache: _WindowResultCache = field(default_factory=_WindowResultCache)

    def correct_block(
        self, colour: Block, global_rect: Rect, profile: RasterProfile, strength: float
    ) -> Iterator[tuple[Index, np.ndarray]]:
        # Blending residuals instead of outputs preserves values outside the value range.
        total, weight = self._sum_residuals(global_rect, profile)
        bounds = Rect.from_size(*global_rect.shape)
        for chunk in bounds.split_on_grid(*CHUNK_SHAPE):
            index = chunk.to_slices(bounds)
            residual = total[:, *index] * (np.float32(strength * profile.value_range.width) / weight[index])
            planes = residual if len(profile.colour_bands) == 3 else [residual.mean(axis=0)]
            yield index, colour.pixels[index] + np.dstack(list(planes))

    def _sum_residuals(self, global_rect: Rect, profile: RasterProfile) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted sum of the windows' residuals, and the sum of the weights."""
        grid, pool = self.grid, _get_thread_pool(self.threads or get_cpu_count())
        context_rect = reduce(Rect.union, grid.find_intersecting(global_rect)).intersect(grid.extent)
        context = self.surroundings.read(context_rect.translate(-grid.extent.top, -grid.extent.left))
        colour = Block(select_bands(context.pixels, profile.colour_bands), context.valid)

        def run_batch(batch: list[Rect]) -> Residuals:
            inputs = {
                window: planes
                for window in batch
                if (planes := self._extract_window(colour, context_rect, window, profile)) is not None
            }
            if not inputs:
                return {}
            hazy = profile.value_range.normalise_values(np.stack(list(inputs.values())))
            clear = self.model(hazy.clip(0, 1, out=hazy))
            return dict(zip(inputs, np.subtract(clear, hazy, out=hazy), strict=True))

        def submit_windows(windows: list[Rect]) -> dict[Rect, Future[Residuals]]:
            futures: dict[Rect, Future[Residuals]] = {}
            for first in range(0, len(windows), self.batch_size):
                batch = windows[first : first + self.batch_size]
                futures |= dict.fromkeys(batch, pool.submit(run_batch, batch))
            return futures

        claimed = self.result_cache.claim_windows(grid, global_rect, submit_windows)
        total = np.zeros((3, *global_rect.shape), np.float32)
        weight = np.full(global_rect.shape, 1e-20, np.float32)
        for window in list(claimed):
            if (residual := claimed.pop(window).result().get(window)) is not None:
                intersection = window.intersect(global_rect)
                ramp = grid.weights[intersection.to_slices(window)]
                for plane, sums in zip(residual, total, strict=True):
                    cv2.accumulateProduct(
                        plane[intersection.to_slices(window)], ramp, sums[intersection.to_slices(global_rect)]
                    )
                weight[intersection.to_slices(global_rect)] += ramp
        return total, weight

    def _extract_window(
        self, colour: Block, context_rect: Rect, window: Rect, profile: RasterProfile
    ) -> np.ndarray | None:
        """Return the window's three planes with missing pixels filled by reflection, or None if its core is empty."""
        intersection = window.intersect(context_rect)
        pixels, valid = colour.get_view(intersection.to_slices(context_rect))
        usable = np.ones(intersection.shape, bool) if valid is None else valid
        if (collar := CollarDetector.from_profile(profile).compute_pixel_mask(pixels)) is not None:
            usable = usable & ~collar
        if not usable[self.grid.get_core(window).intersect(intersection).to_slices(intersection)].any():
            return None
        if not usable.all():
            pixels = pixels[compute_reflection_indices(usable)]
        rows, columns = intersection.to_slices(window)
        margins = (
            (0, 0),
            (rows.start, window.height - rows.stop),
            (columns.start, window.width - columns.stop),
        )
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        if intersection != window:
            planes = np.pad(planes, margins, "symmetric")
        return np.broadcast_to(planes, (3, *window.shape))


@cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return the pool that all blocks share, so that `thread_count` threads run for any number of blocks."""
    return ThreadPoolExecutor(thread_count, "tsdehaze-network")
