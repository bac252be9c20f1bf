"""The block adjustment: one robust sparse least-squares solve per band.

Each acquisition's dehazed value `d` is modelled as `d = m - exposure * m - veil * (m - _AIRLIGHT)`, where `m` is the
value on which all acquisitions agree. `exposure` and `veil` are each a constant plus a smooth field on a bilinear mesh.
Only differences between acquisitions enter the equations, so noisy ties cannot shrink the contrast.

Each frame of a flight is brighter on the same side, and the constants would accumulate that difference from frame to
frame. Where the ties show this pattern, both terms also get a linear trend that all acquisitions share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.field import GAIN, OFFSET
from tsdehaze.mosaic.ties import REFERENCE, Ties

_AIRLIGHT = 0.8
_TIE_SIGMA = 0.015  # the expected difference of a tie of weight 1, on the normalised value range
_MIN_RESIDUAL_SCALE = 0.012
_DECAY = 0.3  # per mesh node: how fast a field returns to zero away from its ties
_ITERATION_COUNT = 3
_MIN_TREND_ACQUISITIONS = 8  # fewer independent exposures may form a ramp by chance
_MIN_TREND_R_SQUARED = 0.6
_MAX_GAIN = 3.0


class Prior(NamedTuple):
    """Standard deviations of one acquisition's unknowns. That of the constant veil depends on its sign."""

    exposure: float
    removed_veil: float
    added_veil: float
    exposure_field: float
    veil_field: float


@dataclass(frozen=True)
class Mesh:
    """Nodes at the centres of squares of `spacing` cells. `nodes` is in those squares."""

    nodes: Rect
    spacing: int

    def build_interpolator(self, positions: np.ndarray) -> sparse.csr_array:
        """Return the (position, node) bilinear weights. `positions` is (count, 2), in cells."""
        local = positions / self.spacing - 0.5 - (self.nodes.top, self.nodes.left)
        corner = np.floor(local).clip(0, np.subtract(self.nodes.shape, 2).clip(0))
        down, across = (local - corner).clip(0, 1).T
        weights = np.stack(
            [(1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across], 1
        )
        width = self.nodes.width
        indices = (corner @ (width, 1)).astype(np.int32)[:, None] + np.array(
            [0, 1, width, width + 1], np.int32
        )
        indices = np.minimum(indices, self.nodes.area - 1)  # for a mesh of one row or column
        row_starts = np.arange(0, weights.size + 1, 4, dtype=np.int32)
        return sparse.csr_array(
            (weights.ravel(), indices.ravel(), row_starts), (len(positions), self.nodes.area)
        )


class Solution(NamedTuple):
    """`exposure` and `veil`, as (node, band). One row if the acquisition has no mesh."""

    exposure: np.ndarray
    veil: np.ndarray

    def compute_correction(self) -> np.ndarray:
        """Return (node, offset RGB and gain RGB)."""
        gain = 1 / (1 - self.exposure - self.veil).clip(1 / _MAX_GAIN, _MAX_GAIN)
        return np.hstack([-_AIRLIGHT * self.veil * gain, gain])


class _Trend(NamedTuple):
    centres: np.ndarray  # (acquisition, 2), in cells
    factors: np.ndarray  # (acquisition, 2): sigma / size, so that the slopes have a standard normal prior

    @classmethod
    def from_ties(cls, ties: Ties, priors: Sequence[Prior], cell_rects: Sequence[Rect]) -> "_Trend":
        edges = np.array(cell_rects).reshape(-1, 2, 2)
        centres, sigmas = edges.mean(axis=1), np.array([prior.exposure for prior in priors])
        amplitudes = np.minimum(sigmas, np.median(sigmas)) * _has_shared_gradient(ties, centres)
        return cls(centres, amplitudes[:, None] / (edges[:, 1] - edges[:, 0]))

    def compute_basis(self, positions: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return (positions - self.centres[indices]) * self.factors[indices] * (indices != REFERENCE)[:, None]


def solve_adjustment(
    ties: Ties, priors: Sequence[Prior], cell_rects: Sequence[Rect], meshes: Sequence[Mesh] | None = None
) -> list[Solution]:
    """Return a solution for each prior. Ties index `priors`; a negative index is a fixed reference.

    Without `meshes`, a solution is the constant alone.
    """
    sizes = [1 + (meshes[index].nodes.area if meshes else 0) for index in range(len(priors))]
    starts = np.cumsum([0, *sizes])
    trend = _Trend.from_ties(ties, priors, cell_rects)
    first, second = (
        sparse.hstack(
            [
                _build_sampler(ties.positions, indices, starts, meshes),
                sparse.csr_array(trend.compute_basis(ties.positions, indices)),
            ],
            "csr",
        )
        for indices in ties.acquisitions.T
    )
    difference = (first - second).tocsr()
    unknowns = np.zeros((2, starts[-1] + 2, 3))  # the trend's two slopes come last
    consensus = ties.values.mean(axis=1)
    observed = ties.values[:, 1] - ties.values[:, 0]
    residuals = observed - _compute_pair_medians(ties, observed)
    is_reference, robust_weights = ties.acquisitions[:, 1] == REFERENCE, np.ones(ties.tie_count)
    for _ in range(_ITERATION_COUNT if ties.tie_count else 0):
        for rows in filter(np.any, (is_reference, ~is_reference)):
            robust_weights[rows] = compute_robust_weights(residuals[rows])
        root_weights = np.sqrt(ties.weights * robust_weights) / _TIE_SIGMA
        precision = _build_precision(priors, unknowns[1, starts[:-1]].mean(axis=1) < 0, starts, meshes)
        for band in range(3):
            level = consensus[:, band]
            design = sparse.hstack(
                [_scale_rows(difference, root_weights * slope) for slope in (level, level - _AIRLIGHT)], "csr"
            )
            normal = splu(
                (design.T @ design + precision).tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}
            )
            unknowns[..., band] = normal.solve(design.T @ (root_weights * observed[:, band])).reshape(2, -1)
        corrected = []
        for side, sampler in enumerate((first, second)):
            correction = Solution(sampler @ unknowns[0], sampler @ unknowns[1]).compute_correction()
            corrected.append(correction[:, GAIN] * ties.values[:, side] + correction[:, OFFSET])
        consensus, residuals = (corrected[0] + corrected[1]) / 2, corrected[1] - corrected[0]
    solutions = []
    for index, (start, end) in enumerate(pairwise(starts)):
        values = unknowns[:, start : start + 1]
        if meshes:
            nodes, spacing = meshes[index].nodes, meshes[index].spacing
            positions = (np.argwhere(np.ones(nodes.shape)) + nodes[:2] + 0.5) * spacing
            basis = trend.compute_basis(positions, np.full(len(positions), index))
            values = values + unknowns[:, start + 1 : end] + basis @ unknowns[:, -2:]
        solutions.append(Solution(*values))
    return solutions


def compute_robust_weights(residuals: np.ndarray) -> np.ndarray:
    """Geman-McClure weights, by which clouds and changed fields lose their influence."""
    magnitudes = np.sqrt(np.einsum("ij,ij->i", residuals, residuals) / 3)
    scale = max(4 * float(np.median(magnitudes)), _MIN_RESIDUAL_SCALE)
    return 1 / (1 + np.square(magnitudes / scale)) ** 2


def _compute_pair_medians(ties: Ties, values: np.ndarray) -> np.ndarray:
    medians = np.empty_like(values)
    for rows in ties.group_by_pair():
        medians[rows] = np.median(values[rows], axis=0)
    return medians


def _scale_rows(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def _has_shared_gradient(ties: Ties, centres: np.ndarray) -> bool:
    """Whether the displacement between two acquisitions explains most of their difference in brightness."""
    ties = ties.select_rows(ties.acquisitions[:, 1] != REFERENCE)
    if len(np.unique(ties.acquisitions)) < _MIN_TREND_ACQUISITIONS:
        return False
    steps = _compute_pair_medians(ties, ties.values[:, 1] - ties.values[:, 0]).mean(axis=1)
    displacements = centres[ties.acquisitions[:, 1]] - centres[ties.acquisitions[:, 0]]
    explained = displacements @ np.linalg.lstsq(displacements, steps)[0]
    return bool(explained @ explained > _MIN_TREND_R_SQUARED * (steps @ steps))


def _build_sampler(
    positions: np.ndarray, indices: np.ndarray, starts: np.ndarray, meshes: Sequence[Mesh] | None
) -> sparse.csr_array:
    """Return the (tie, unknown) matrix that evaluates constant plus field for the acquisitions `indices`."""
    columns = np.repeat(starts[indices.clip(0), None], 5, axis=1)
    weights = np.zeros(columns.shape)
    weights[:, 0] = indices >= 0
    for index, mesh in enumerate(meshes or ()):
        rows = np.flatnonzero(indices == index)
        interpolator = mesh.build_interpolator(positions[rows])
        columns[rows, 1:] += 1 + interpolator.indices.reshape(-1, 4)
        weights[rows, 1:] = interpolator.data.reshape(-1, 4)
    row_starts = np.arange(0, weights.size + 1, 5)
    return sparse.csr_array((weights.ravel(), columns.ravel(), row_starts), (len(indices), starts[-1]))


def _build_precision(
    priors: Sequence[Prior], adds_veil: np.ndarray, starts: np.ndarray, meshes: Sequence[Mesh] | None
) -> sparse.csr_array:
    """Return the inverse covariance of the exposure unknowns and then the veil unknowns."""
    exposure, removed_veil, added_veil, *field_sigmas = np.array(priors).T
    sigmas = np.repeat(np.column_stack(field_sigmas), np.diff(starts), axis=0)
    sigmas[starts[:-1]] = np.column_stack([exposure, np.where(adds_veil, added_veil, removed_veil)])
    diagonal = np.full(starts[-1], _DECAY**2)
    diagonal[starts[:-1]] = 1
    edges = [np.empty((2, 0), int)]
    for start, mesh in zip(starts, meshes or (), strict=False):
        nodes = start + 1 + np.arange(mesh.nodes.area).reshape(mesh.nodes.shape)
        edges += [np.stack([grid[:-1].ravel(), grid[1:].ravel()]) for grid in (nodes, nodes.T)]
    pairs = np.concatenate(edges, axis=1)
    adjacency = sparse.coo_array((np.ones(pairs.shape[1]), pairs), (starts[-1],) * 2)
    adjacency += adjacency.T
    laplacian = (sparse.diags_array(diagonal + adjacency.sum(axis=1)) - adjacency).tocsr()
    blocks = [
        block for sigma in sigmas.T for block in (_scale_rows(laplacian, sigma**-2), sparse.eye_array(2))
    ]
    return sparse.block_diag(blocks, "csr")
