"""Balancing the acquisitions in one window: a block adjustment, then local removal of the remaining steps.

A correction is six values, offset RGB and gain RGB, to be applied to dehazed values.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.field import GAIN, OFFSET, get_source_rect, upsample_array
from tsdehaze.mosaic.adjustment import Mesh, Prior, compute_robust_weights, solve_adjustment
from tsdehaze.mosaic.reference import compute_match_targets
from tsdehaze.mosaic.ties import REFERENCE, Ties

_MESH_SPACING = 12  # units
_MAX_PAIR_TIES = 500
_FIXED_SIGMA_FACTOR = 1e-4  # of the standard deviations of an acquisition that must not change
# Gaussian sigmas in units. The finer one uses only ties at a boundary, so that no detail moves between dates.
_OVERLAP_SIGMA, _BOUNDARY_SIGMA = 4, 1.5
_RESIDUAL_DAMPING = 0.3  # in tie weight per unit of seamline
_FADE_FRACTION = 0.6  # of the local maximum tie density, below which a residual correction fades out
# By the opacity that the network removed. It leaves a faint veil in part, so there its estimate is the least reliable.
_VEIL_SIGMAS = (0, 0.01, 0.12, 0.3), (0.004, 0.1, 0.1, 0.045)


def solve_constants(ties: Ties, cell_rects: Sequence[Rect]) -> np.ndarray:
    """Return one correction for each acquisition."""
    solutions = solve_adjustment(ties, _estimate_priors(ties, len(cell_rects)), cell_rects)
    return np.vstack([solution.compute_correction() for solution in solutions]).astype(np.float32)


def solve_window(
    ties: Ties,
    unit_rects: Sequence[Rect],
    unit: int,
    match_strength: float = 0,
    is_fixed: Sequence[bool] | bool = False,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the corrections over each acquisition's rectangle of units, and at the ties as (tie, side, 6)."""
    grids, is_reference = [Mesh(rect, unit) for rect in unit_rects], ties.acquisitions[:, 1] == REFERENCE
    mutual_ties, priors = ties.select_rows(~is_reference), _estimate_priors(ties, len(grids))
    sigma_factors = np.where(is_fixed, _FIXED_SIGMA_FACTOR, np.ones(len(grids)))
    corrections = _solve_meshes(mutual_ties, priors, sigma_factors, grids)
    if match_strength and is_reference.any():
        matches = ties.select_rows(is_reference)
        balanced = _apply_corrections(matches, _sample_corrections(matches, grids, corrections))
        # Acquisitions that were not balanced with each other have a colour balance each.
        for rows in [np.arange(matches.tie_count)] if mutual_ties.tie_count else matches.group_by_pair():
            matches.values[rows, 1] = compute_match_targets(
                balanced[rows, 0], matches.values[rows, 1], matches.weights[rows], match_strength
            )
        priors = [
            prior._replace(exposure=1.0, added_veil=prior.removed_veil * 3, exposure_field=0.05)
            for prior in priors
        ]
        corrections = _solve_meshes(Ties.concatenate([mutual_ties, matches]), priors, sigma_factors, grids)
    if mutual_ties.tie_count:
        _remove_residuals(mutual_ties, sigma_factors, grids, corrections)
    return corrections, _sample_corrections(ties, grids, corrections)


def _estimate_priors(ties: Ties, acquisition_count: int) -> list[Prior]:
    """The network's error grows with the haze that it removed, so clear acquisitions move least.

    It may leave much of a veil but seldom removes too much, so a failed estimate cannot add haze to the others.
    """
    return [
        Prior(
            exposure=0.015 + 1.5 * min(opacity, 0.15),
            removed_veil=float(np.interp(opacity, *_VEIL_SIGMAS)),
            added_veil=0.004 + 0.12 * opacity,
            exposure_field=0.003 + 0.04 * opacity,
            veil_field=0.003 + 0.07 * opacity,
        )
        for opacity in _compute_mean_opacities(ties, acquisition_count).tolist()
    ]


def _compute_mean_opacities(ties: Ties, acquisition_count: int) -> np.ndarray:
    rows, sides = np.nonzero(ties.acquisitions != REFERENCE)
    indices, weights = ties.acquisitions[rows, sides], ties.weights[rows]
    totals = np.bincount(indices, ties.opacities[rows, sides] * weights, acquisition_count)
    return totals / np.maximum(np.bincount(indices, weights, acquisition_count), 1e-9)


def _solve_meshes(
    ties: Ties, priors: Sequence[Prior], sigma_factors: np.ndarray, grids: Sequence[Mesh]
) -> list[np.ndarray]:
    priors = [Prior(*sigmas) for sigmas in np.array(priors) * sigma_factors[:, None]]
    meshes = [
        Mesh(get_source_rect(grid.nodes, _MESH_SPACING), _MESH_SPACING * grid.spacing) for grid in grids
    ]
    corrections = []
    for grid, mesh, solution in zip(
        grids,
        meshes,
        solve_adjustment(
            ties.subsample(_MAX_PAIR_TIES),
            priors,
            [grid.nodes.scale_up(grid.spacing) for grid in grids],
            meshes,
        ),
        strict=True,
    ):
        nodes = solution.compute_correction().reshape(*mesh.nodes.shape, 6).astype(np.float32)
        corrections.append(np.ascontiguousarray(upsample_array(nodes, grid.nodes, _MESH_SPACING)))
    return corrections


def _sample_corrections(ties: Ties, grids: Sequence[Mesh], corrections: Sequence[np.ndarray]) -> np.ndarray:
    sampled = np.tile([0.0, 0, 0, 1, 1, 1], (ties.tie_count, 2, 1))
    for index, (grid, correction) in enumerate(zip(grids, corrections, strict=True)):
        rows, sides = np.nonzero(ties.acquisitions == index)
        sampled[rows, sides] = grid.build_interpolator(ties.positions[rows]) @ correction.reshape(-1, 6)
    return sampled


def _apply_corrections(ties: Ties, sampled: np.ndarray) -> np.ndarray:
    return ties.values * sampled[..., GAIN] + sampled[..., OFFSET]


def _remove_residuals(
    ties: Ties, sigma_factors: np.ndarray, grids: Sequence[Mesh], corrections: Sequence[np.ndarray]
) -> None:
    """Add to each offset its part of the remaining differences, spread by normalised convolution."""
    variances = np.square((0.03 + _compute_mean_opacities(ties, len(grids))) * sigma_factors)
    for sigma in (_OVERLAP_SIGMA, _BOUNDARY_SIGMA):
        values = _apply_corrections(ties, _sample_corrections(ties, grids, corrections))
        residuals = values[:, 1] - values[:, 0]
        weights = ties.weights * compute_robust_weights(residuals)
        fractions = (
            variances[ties.acquisitions] / variances[ties.acquisitions].sum(axis=1, keepdims=True) * (1, -1)
        )
        for index, (grid, correction) in enumerate(zip(grids, corrections, strict=True)):
            rows, sides = np.nonzero(ties.acquisitions == index)
            targets = np.column_stack([residuals[rows] * fractions[rows, sides, None], np.ones(len(rows))])
            sums = grid.build_interpolator(ties.positions[rows]).T @ (targets * weights[rows, None])
            sums = sums.reshape(*grid.nodes.shape, 4).astype(np.float32)
            sums = cv2.GaussianBlur(sums, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
            peak_density = cv2.dilate(sums[..., 3], np.ones((round(4 * sigma) * 2 + 1,) * 2, np.uint8))
            density = np.maximum(sums[..., 3], _FADE_FRACTION * peak_density) + _RESIDUAL_DAMPING / sigma
            correction[..., OFFSET] += sums[..., :3] / density[..., None]
        ties = ties.select_rows(ties.is_on_boundary)
        if not ties.tie_count:
            return
