"""Balancing a mosaic's acquisitions against one another, and against a reference.

The adjustment is solved in overlapping windows on the global grid, and the solutions are blended. Ties are linear in
the corrections, so a blend of solutions that satisfy them does too. A result therefore depends only on its
surroundings, which bounds the memory and lets shards agree.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from importlib import import_module
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.field import GAIN, OFFSET, Field, get_source_rect, upsample_planes
from tsdehaze.dehaze.windows import WindowGrid
from tsdehaze.mosaic.acquisitions import Acquisition
from tsdehaze.mosaic.feathered_joins import BAND_MARGIN
from tsdehaze.mosaic.reference import Reference
from tsdehaze.mosaic.ties import REFERENCE, Sample, Ties, collect_ties, read_sample, tie_across_band
from tsdehaze.nets.model import CELL_SIZE

WINDOW_SIZE = 256  # units
_CHUNK_SIZE = 256  # cells on a side of one task that collects ties
_MAX_GLOBAL_TIES = 24  # per pair and chunk
_SEGMENT_SIZE = 4  # units of seamline over which a remaining step is averaged


def import_solver() -> None:
    """SciPy is imported only by jobs that need it, which can do so while the network runs."""
    import_module("tsdehaze.mosaic.window_solver")


@dataclass(frozen=True)
class AdjustedField:
    """`field`, then a constant (`gain`, `offset`), then `changes`: offsets and gains minus 1, per `unit` cells."""

    field: Field
    gain: np.ndarray
    offset: np.ndarray
    changes: ChunkedArray
    unit: int

    def read(self, rect: Rect) -> np.ndarray:
        changes = self.changes.sum_chunks(get_source_rect(rect, self.unit), 6)
        changes[GAIN] += 1
        changes[OFFSET] += changes[GAIN] * self.offset[:, None, None]
        changes[GAIN] *= self.gain[:, None, None]
        changes, planes = upsample_planes(changes, rect, self.unit), self.field.read(rect)
        planes[OFFSET] = planes[OFFSET] * changes[GAIN] + changes[OFFSET]
        planes[GAIN] *= changes[GAIN]
        return planes


class Step(NamedTuple):
    """The mean difference, on the normalised value range, across one segment of a seamline after balancing."""

    first: int
    second: int
    row: int  # global pixel coordinates
    column: int
    size: float


class Balance(NamedTuple):
    """`gains` and `offsets`, (acquisition, band), are the adjustment's means at the ties."""

    acquisitions: list[Acquisition]
    gains: np.ndarray
    offsets: np.ndarray
    remaining_steps: np.ndarray  # each acquisition's median step; NaN if it has no seamline
    worst_steps: list[Step]  # the largest of each pair of acquisitions, in descending order


class _WindowResult(NamedTuple):
    chunks: dict[int, tuple[str, Rect]]  # by acquisition: the key and the rectangle, in units, of its changes
    sums: dict[
        int, np.ndarray
    ]  # by acquisition: tie count, offset RGB, gain RGB, step count, count x median step
    worst_steps: list[Step]


@dataclass(frozen=True)
class Balancer:
    """`extent` is the mosaic's, in global pixels. Ties and corrections have one value per `unit` cells."""

    acquisitions: Sequence[Acquisition]
    extent: Rect
    unit: int
    reference: Reference | None
    ties_acquisitions: bool  # False with --no-balance, when only the reference is matched
    array_store: ArrayStore

    @property
    def grid(self) -> WindowGrid:
        return WindowGrid(
            WINDOW_SIZE, WINDOW_SIZE * 3 // 4, self.extent.scale_down(CELL_SIZE * self.unit).pad(1)
        )

    def balance_acquisitions(
        self, requested_rects: Sequence[Rect], is_entire_job: bool, runner: Runner
    ) -> Balance:
        """With `is_entire_job`, one global gain and offset per acquisition are solved before the windows."""
        from tsdehaze.mosaic.window_solver import solve_constants  # imports SciPy

        windows = self.grid.select_windows(requested_rects, CELL_SIZE * self.unit, 1)
        tasks = self._list_tie_tasks(RectIndex([window.scale_up(self.unit) for window in windows]))
        samples = runner.map("ties", self._store_ties, tasks)
        sampled_ties = Ties.concatenate([Ties.from_table(sample) for sample in samples])
        if self.reference and is_entire_job and not (sampled_ties.acquisitions == REFERENCE).any() and tasks:
            raise InputError(
                f"{self.reference.name} has no valid pixel over the image; give --match a raster that covers it."
            )
        count = len(self.acquisitions)
        constants = np.tile(np.float32([0, 0, 0, 1, 1, 1]), (count, 1))
        if is_entire_job and not self.grid.is_single_window:
            constants = solve_constants(
                sampled_ties.select_rows(sampled_ties.acquisitions[:, 1] != REFERENCE),
                [acquisition.cell_rect for acquisition in self.acquisitions],
            )
        tie_rects = RectIndex([rect for (rect, _), sample in zip(tasks, samples, strict=True) if len(sample)])
        windows = [window for window in windows if tie_rects.find_intersecting(window.scale_up(self.unit))]
        results = runner.map("balance", partial(self._solve_window, tie_rects, constants), windows)
        chunks: list[dict[str, Rect]] = [{} for _ in range(count)]
        sums = np.zeros((count, 9))
        worst_steps: dict[tuple[int, int], Step] = {}
        for result in results:
            for index, (key, rect) in result.chunks.items():
                chunks[index][key] = rect
                sums[index] += result.sums[index]
        for step in sorted(
            (step for result in results for step in result.worst_steps), key=lambda step: -step.size
        ):
            worst_steps.setdefault(step[:2], step)
        adjusted = [
            replace(
                acquisition,
                field=AdjustedField(
                    acquisition.field,
                    constant[GAIN],
                    constant[OFFSET],
                    ChunkedArray.from_store(self.array_store, rects),
                    self.unit,
                ),
            )
            for acquisition, constant, rects in zip(self.acquisitions, constants, chunks, strict=True)
        ]
        means = np.where(sums[:, :1] > 0, sums[:, 1:7] / np.maximum(sums[:, :1], 1), constants)
        steps = sums[:, 8] / np.where(sums[:, 7] > 0, sums[:, 7], np.nan)
        return Balance(adjusted, means[:, GAIN], means[:, OFFSET], steps, list(worst_steps.values()))

    def _list_tie_tasks(self, windows: RectIndex) -> list[tuple[Rect, list[int]]]:
        """Return each rectangle of cells in which acquisitions meet, with their indices."""
        bounds: dict[Rect, dict[int, Rect]] = defaultdict(dict)
        for index, acquisition in enumerate(self.acquisitions):
            for rect in acquisition.statistics.chunks.index.rects:
                for tile in rect.pad(1).iter_grid_tiles(_CHUNK_SIZE):
                    part = rect.pad(1).intersect(tile)
                    bounds[tile][index] = bounds[tile].get(index, part).union(part)
        tasks = []
        for tile, rects in sorted(bounds.items()):
            contact: Rect | None = tile
            if not self.reference:
                contacts = [a.intersect(b) for a, b in combinations(rects.values(), 2) if a.intersect(b).area]
                contact = (
                    reduce(Rect.union, contacts).scale_down(self.unit).scale_up(self.unit)
                    if contacts
                    else None
                )
            if contact and windows.find_intersecting(tile):
                tasks.append((contact, list(rects)))
        return tasks

    def _store_ties(self, task: tuple[Rect, list[int]]) -> np.ndarray:
        """Store the ties of one rectangle, and return a small sample of them."""
        rect, indices = task
        if self.array_store.contains_key(key := f"ties_{rect.name}"):
            ties = Ties.from_table(self.array_store.get(key))
        else:
            samples = [
                read_sample(index, self.acquisitions[index].statistics, self.acquisitions[index].field, rect)
                for index in indices
            ]
            parts = self._collect_mutual_ties(samples, rect) if self.ties_acquisitions else []
            ties = Ties.concatenate(
                parts + ([self.reference.collect_ties(samples, rect)] if self.reference else [])
            )
            self.array_store.put(key, ties.to_table())
        return ties.subsample(_MAX_GLOBAL_TIES).to_table()

    def _collect_mutual_ties(self, samples: Sequence[Sample], rect: Rect) -> list[Ties]:
        ties, feathered_ties = collect_ties(samples, rect, self.unit), []
        for pair in combinations((sample.acquisition for sample in samples), 2):
            first, second = (self.acquisitions[index] for index in pair)
            if width := first.get_feather_width(second):
                width += 2 * BAND_MARGIN
                ties = ties.select_rows((ties.acquisitions != pair).any(1))
                window = rect.pad(math.ceil(width) + 4)
                sides = [
                    read_sample(index, each.statistics, each.field, window)
                    for index, each in zip(pair, (first, second), strict=True)
                ]
                across = tie_across_band(sides[0], sides[1], window, width)
                feathered_ties.append(across.select_rows(rect.contains_points(across.positions)))
        return [ties, *feathered_ties]

    def _solve_window(self, tie_rects: RectIndex, constants: np.ndarray, window: Rect) -> _WindowResult:
        from tsdehaze.mosaic.window_solver import solve_window

        cell_rect = window.scale_up(self.unit)
        keys = [f"ties_{tie_rects.rects[index].name}" for index in tie_rects.find_intersecting(cell_rect)]
        ties = Ties.from_table(np.concatenate([self.array_store.get(key) for key in keys]))
        ties = ties.select_rows(cell_rect.contains_points(ties.positions))
        indices = np.unique(ties.acquisitions[ties.acquisitions != REFERENCE])
        if not len(indices):
            return _WindowResult({}, {}, [])
        is_free, base = (ties.acquisitions != REFERENCE)[..., None], constants[ties.acquisitions]
        local_ties = ties._replace(
            acquisitions=np.where(is_free[..., 0], np.searchsorted(indices, ties.acquisitions), REFERENCE),
            values=np.where(is_free, ties.values * base[..., GAIN] + base[..., OFFSET], ties.values),
        )
        rects = [
            self.acquisitions[index].cell_rect.scale_down(self.unit).pad(1).intersect(window)
            for index in indices
        ]
        corrections, at_ties = solve_window(
            local_ties,
            rects,
            self.unit,
            self.reference.strength if self.reference else 0,
            [self.acquisitions[index].is_fixed for index in indices],
        )
        weights, chunks = self.grid.compute_normalised_weights(window), {}
        for index, rect, correction in zip(indices.tolist(), rects, corrections, strict=True):
            correction[..., GAIN] -= 1
            chunks[index] = f"changes_{index}_{window.name}", rect
            self.array_store.put(
                chunks[index][0], correction.transpose(2, 0, 1) * weights[rect.to_slices(window)]
            )
        totals = np.dstack(
            [
                at_ties[..., GAIN] * base[..., OFFSET] + at_ties[..., OFFSET],
                at_ties[..., GAIN] * base[..., GAIN],
            ]
        )
        is_in_core = self.grid.get_core(window).scale_up(self.unit).contains_points(ties.positions)
        steps = self._measure_steps(
            ties._replace(values=ties.values * totals[..., GAIN] + totals[..., OFFSET]).select_rows(
                is_in_core
            )
        )
        sums = {}
        for index in chunks:
            members = totals[is_in_core][ties.acquisitions[is_in_core] == index]
            sizes = [step.size for step in steps if index in step[:2]]
            sums[index] = np.array(
                [len(members), *members.sum(axis=0), len(sizes), len(sizes) * np.median(sizes or 0)]
            )
        worst_steps = {step[:2]: step for step in sorted(steps, key=lambda step: step.size)}
        return _WindowResult(chunks, sums, list(worst_steps.values()))

    def _measure_steps(self, ties: Ties) -> list[Step]:
        ties = ties.select_rows(ties.is_on_boundary)
        keys = np.column_stack([ties.acquisitions, ties.positions // (_SEGMENT_SIZE * self.unit)])
        segments, inverse = np.unique(keys, axis=0, return_inverse=True)
        weights = np.bincount(inverse, ties.weights)
        columns = (*ties.positions.T * CELL_SIZE, *(ties.values[:, 1] - ties.values[:, 0]).T)
        means = np.column_stack([np.bincount(inverse, ties.weights * column) / weights for column in columns])
        return [
            Step(
                int(segment[0]),
                int(segment[1]),
                int(mean[0]),
                int(mean[1]),
                float(np.sqrt(np.square(mean[2:]).mean())),
            )
            for segment, mean, weight in zip(segments, means, weights, strict=True)
            if weight >= self.unit
        ]
