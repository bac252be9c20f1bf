"""Tracing a seamline to the exact pixel in a batch of small patches, and measuring the evidence for it.

Patches are (N, band, row, column), and are oriented so that the boundary runs down them with the first region on its
left. A path has, for each row, the first column of the second region. The jump across a seamline is modelled per band
as `offset + slope * value`, which is a gain and an offset between the two acquisitions.
"""

from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.mosaic.detection.path_search import accumulate_columns, find_cheapest_paths

PATCH_SIZE = 64
PROFILE_RADIUS = 5

_NOISE_VARIANCE = (2 / 255) ** 2
_MIN_VARIANCE, DEGREES_OF_FREEDOM = (0.7 / 255) ** 2, 3
_EDGE_COST = 0.9  # per pixel edge, against a winding path
_DEVIATION_COST = 0.003  # per mislabelled pixel and pixel of distance from the candidate boundary
_POOLING_DISTANCE = 280  # pixels of seamline over which the offset is taken as constant
_SAMPLE_STEP, _MIN_SAMPLED_LENGTH = 3, 9  # in patches, for the first paths


type _Rows = slice | np.ndarray


class Patches(NamedTuple):
    """`distances` is signed from the candidate boundary, and NaN in other regions and invalid pixels.

    `centres` is (N, 2), in pixels. `boundaries` numbers the boundary of each patch, in ascending order.
    """

    pixels: np.ndarray
    distances: np.ndarray
    centres: np.ndarray
    boundaries: np.ndarray


class JumpModel(NamedTuple):
    offsets: np.ndarray  # (N, band)
    slopes: np.ndarray


class Profiles(NamedTuple):
    """`values` is (N, row, 2 * PROFILE_RADIUS, band): the pixels of each row on both sides of the path."""

    values: np.ndarray
    is_usable: np.ndarray


class Trace(NamedTuple):
    paths: np.ndarray
    unsnapped_paths: np.ndarray  # of the candidate boundary
    model: JumpModel
    profiles: Profiles
    unsnapped_profiles: Profiles
    whitening: np.ndarray  # (N, band, band), for the differences of adjacent pixels
    far_steps: np.ndarray  # (N, band), between the means of a strip on each side
    pooling_weights: np.ndarray  # (N, N), by the distance between patches


def trace_paths(patches: Patches) -> Trace:
    """Trace some of the patches with a rough jump model, fit the model to their paths, and trace all with that."""
    squared_distances = np.square(patches.centres[:, None] - patches.centres, dtype=np.float32).sum(2)
    weights = np.exp(-squared_distances / (2 * _POOLING_DISTANCE**2))
    weights[(weights < 1e-3) | (patches.boundaries[:, None] != patches.boundaries)] = 0  # denormals are slow
    is_usable = ~np.isnan(patches.distances)
    deviations = accumulate_columns(np.where(is_usable, patches.distances, 0) * _DEVIATION_COST)
    unsnapped_paths = deviations.argmin(2)
    deviations[..., [0, -1]] += _EDGE_COST  # otherwise a faint path escapes along the side of the patch
    planes, is_usable = patches.pixels.reshape(len(weights), 3, -1), is_usable.reshape(len(weights), -1)
    edges = [_Edges.from_planes(planes, is_usable, stride) for stride in (1, PATCH_SIZE)]

    def find_paths(model: JumpModel, rows: _Rows) -> np.ndarray:
        (across, down), column_costs = (_select_rows(each, rows) for each in edges), deviations[rows].copy()
        column_costs[..., 1:-1] += across.compute_costs(model, (1,))[0][..., :-1]
        return find_cheapest_paths(column_costs, *down.compute_costs(model, (1, -1)))

    is_short = np.count_nonzero(weights, 1) < _MIN_SAMPLED_LENGTH
    rows = np.flatnonzero(is_short | (np.arange(len(weights)) % _SAMPLE_STEP == 0))
    rough_model, steps = _compare_sides(patches, weights)
    profiles = _sample_profiles(
        _select_rows(patches, rows), find_paths(_select_rows(rough_model, rows), rows)
    )
    paths = find_paths(_fit_model(profiles, weights, rows), slice(None))
    profiles, unsnapped_profiles = (_sample_profiles(patches, each) for each in (paths, unsnapped_paths))
    return Trace(
        paths,
        unsnapped_paths,
        _fit_model(profiles, weights, slice(None)),
        profiles,
        unsnapped_profiles,
        edges[0].transforms,
        steps,
        weights,
    )


def _select_rows[Arrays: tuple[np.ndarray, ...]](arrays: Arrays, rows: _Rows) -> Arrays:
    return type(arrays)(*(array[rows] for array in arrays))


class _Edges(NamedTuple):
    """The edges between each pixel and the next along one axis. Colours are (N, band, pixel).

    `jumps` are whitened by `transforms`, (N, band, band), and follow a multivariate t distribution within a region.
    Whitening lets a faint jump in chroma count, which is far smoother than luma in real imagery.
    `weights` is the inverse of its kernel, or 0 at an unusable edge.
    """

    transforms: np.ndarray
    jumps: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_planes(cls, planes: np.ndarray, is_usable: np.ndarray, stride: int) -> "_Edges":
        """`planes` and `is_usable` have flattened pixels, so the next pixel is `stride` entries on."""
        differences, is_usable = np.roll(planes, -stride, 2), is_usable & np.roll(is_usable, -stride, 1)
        values = differences + planes
        values *= 0.5
        differences -= planes
        transforms = _compute_whitening(differences[..., ::7], is_usable[:, ::7])
        jumps = transforms @ differences
        weights = is_usable / (DEGREES_OF_FREEDOM + _compute_dot_product(jumps, jumps))
        return cls(transforms, jumps, values, weights)

    def compute_costs(self, model: JumpModel, signs: tuple[int, ...]) -> list[np.ndarray]:
        """Return, for each direction of crossing, the negative log-likelihood ratio of a seamline at each edge."""
        expected = (self.transforms * model.slopes[:, None]) @ self.values
        expected += self.transforms @ model.offsets[..., None]
        squared, product = (_compute_dot_product(expected, other) for other in (expected, self.jumps))
        costs = [cv2.scaleAdd(product, -2 * sign, squared) for sign in signs]
        for cost in costs:
            cost *= self.weights
            cost += 1
            np.log(cost, out=cost)
            cost += _EDGE_COST
        return [cost.reshape(-1, PATCH_SIZE, PATCH_SIZE) for cost in costs]


def _compute_whitening(differences: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    sample = differences * is_usable[:, None]
    # Dividing by the norm makes the covariance robust to the few strong edges.
    sample /= np.sqrt(np.sqrt(_compute_dot_product(sample, sample)[:, None] / 3 + _NOISE_VARIANCE))
    scatter = sample @ sample.mT / (is_usable.sum(1)[:, None, None] + 1)
    covariance = scatter * np.trace(scatter, axis1=1, axis2=2)[:, None, None] / 3 + np.eye(3) * _MIN_VARIANCE
    return np.linalg.inv(np.linalg.cholesky(covariance)).astype(np.float32)


def _compute_dot_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("nbp,nbp->np", first, second)


def _sample_profiles(patches: Patches, paths: np.ndarray) -> Profiles:
    columns = paths[..., None] + np.arange(-PROFILE_RADIUS, PROFILE_RADIUS)
    clipped = columns.clip(0, PATCH_SIZE - 1)
    offsets = np.arange(PATCH_SIZE)[:, None] * PATCH_SIZE + clipped
    starts = np.arange(len(paths))[:, None, None] * PATCH_SIZE**2
    values = [patches.pixels.take(3 * starts + offsets + band * PATCH_SIZE**2) for band in range(3)]
    is_usable = (columns == clipped) & ~np.isnan(patches.distances.take(starts + offsets))
    return Profiles(np.stack(values, -1), is_usable.all(2))


def _compare_sides(patches: Patches, weights: np.ndarray) -> tuple[JumpModel, np.ndarray]:
    """Return the model that matches the mean and the deviation of a strip on each side, and the step of the means."""
    pixels, distances = np.ascontiguousarray(patches.pixels[..., ::4, ::2]), patches.distances[:, ::4, ::2]
    means, deviations = [], []
    for sign in (-1, 1):
        mask = ((sign * distances > 4) & (sign * distances < 20)).astype(np.float32)
        count = weights @ mask.sum((1, 2))[:, None] + 1e-6
        means.append(weights @ np.einsum("nrc,nbrc->nb", mask, pixels) / count)
        squares = weights @ np.einsum("nrc,nbrc->nb", mask, pixels * pixels) / count
        deviations.append(np.sqrt((squares - means[-1] ** 2).clip(0).mean(1, keepdims=True) + 0.03**2))
    slopes = (deviations[1] - deviations[0]) / (deviations[1] + deviations[0]) * np.full(3, 1.5, np.float32)
    return JumpModel(means[1] - means[0] - slopes * (means[0] + means[1]) / 2, slopes), means[1] - means[0]


def _fit_model(profiles: Profiles, weights: np.ndarray, rows: _Rows) -> JumpModel:
    """Iteratively reweighted least squares on the pixels beside the paths of `rows`, pooled over nearby patches."""
    weights = weights[:, rows]
    first, second = profiles.values[:, :, PROFILE_RADIUS - 1], profiles.values[:, :, PROFILE_RADIUS]
    jumps, values = second - first, (first + second) / 2
    # A row counts less if the jump continues beyond the two pixels, as it does at an edge in the scene.
    spread = profiles.values[:, :, PROFILE_RADIUS + 1] - profiles.values[:, :, PROFILE_RADIUS - 2] - jumps
    row_weights = priors = profiles.is_usable[..., None] / (
        1 + np.square(spread).mean(2, keepdims=True) / 0.02**2
    )
    for _ in range(3):
        total = weights @ row_weights.sum(1) + 1e-6
        value, jump, square, product = (
            weights @ (part * row_weights).sum(1) / total
            for part in (values, jumps, values**2, values * jumps)
        )
        slopes = (product - value * jump) / (square - value**2 + 0.02**2)
        model = JumpModel(jump - slopes * value, slopes)
        errors = np.square(jumps - predict_jumps(_select_rows(model, rows), values)).mean(2, keepdims=True)
        row_weights = priors / (1 + errors / 0.02**2)
    return model


def predict_jumps(model: JumpModel, values: np.ndarray) -> np.ndarray:
    """`values` is (N, row, band)."""
    return model.offsets[:, None] + model.slopes[:, None] * values
