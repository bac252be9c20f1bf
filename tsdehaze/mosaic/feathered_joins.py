"""Seamlines across which the provider of a mosaic blended two acquisitions.

The blended band is left out of both estimates, and is then corrected with the same blend of the two fields.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.field import GAIN, OFFSET, Field
from tsdehaze.dehaze.statistics.cells import erase_cells
from tsdehaze.mosaic.join_widths import blur_counts
from tsdehaze.mosaic.regions import read_counts

BAND_MARGIN = 1.25  # cells on each side of a blend, for the error of its position
_MAX_FOREIGN_FRACTION = 0.04  # of another acquisition, in a cell that counts as one acquisition's own


class FeatheredJoin(NamedTuple):
    """The cells of the acquisition on the other side, and the width of the blend in cells."""

    cells: ChunkedArray
    width: float

    @property
    def radius(self) -> int:
        return math.ceil(self.width / 2) + 1

    def compute_fractions(self, own_cells: ChunkedArray, rect: Rect) -> np.ndarray | None:
        """Return the other acquisition's part of each cell, or None if it has none in `rect`."""
        window = rect.pad(self.radius)
        if not (other_counts := read_counts(self.cells, window)).any():
            return None
        own, other = (
            blur_counts(counts, self.width) for counts in (read_counts(own_cells, window), other_counts)
        )
        return (other / (own + other + np.float32(1e-3)))[rect.to_slices(window)]


def erase_blended_cells(cells: ChunkedArray, joins: Sequence[FeatheredJoin], runner: Runner) -> ChunkedArray:
    """Return `cells` without those that `joins` mix with another acquisition."""
    keys = runner.map("erase blends", partial(_erase_chunk, cells, joins), range(len(cells.keys)))
    return ChunkedArray(
        tuple((array_store, key) for (array_store, _), key in zip(cells.keys, keys, strict=True)), cells.index
    )


def _erase_chunk(cells: ChunkedArray, joins: Sequence[FeatheredJoin], index: int) -> str:
    """Return the key of the result, which is in the chunk's store so that it shares the chunk's border table."""
    (array_store, key), rect = cells.keys[index], cells.index.rects[index]
    widened = (join._replace(width=join.width + 2 * BAND_MARGIN) for join in joins)
    fractions = [each for join in widened if (each := join.compute_fractions(cells, rect)) is not None]
    if not fractions:
        return key
    is_blended, chunk = np.max(fractions, 0) > _MAX_FOREIGN_FRACTION, array_store.get(key).astype(np.float32)
    erase_cells(chunk, is_blended)
    array_store.put(key := f"{key}_{compute_fingerprint(np.packbits(is_blended).tobytes().hex())}", chunk)
    return key


@dataclass(frozen=True)
class BlendedField:
    """`field`, which passes into the field on the other side of each join."""

    field: Field
    cells: ChunkedArray
    joins: Sequence[tuple[FeatheredJoin, Field]]

    def read(self, rect: Rect) -> np.ndarray:
        planes, total_weights = self.field.read(rect), np.ones(rect.shape, np.float32)
        for join, field in self.joins:
            if (fractions := join.compute_fractions(self.cells, rect)) is not None:
                index = np.nonzero(fractions > 1e-4)
                weights = fractions[index] / (np.float32(1.0001) - fractions[index])
                total_weights[index] += weights
                # The hazy values were blended, so the inverses of the corrections are.
                own, other = (_invert_field(each[:, *index]) for each in (planes, field.read(rect)))
                planes[:, *index] = _invert_field(own + (other - own) * (weights / total_weights[index]))
        return planes


def _invert_field(planes: np.ndarray) -> np.ndarray:
    planes[GAIN] = 1 / planes[GAIN]
    planes[OFFSET] *= -planes[GAIN]
    return planes
