"""Square patches of pixels along the candidate boundaries in a window of cells. Only blocks along them are read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tsdehaze.core.rect import Rect
from tsdehaze.mosaic.detection.candidates import IS_VALID, LABEL, PROBABILITY, PROBABILITY_SCALE
from tsdehaze.mosaic.detection.tracing import PATCH_SIZE, Patches
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.pixel_ops import select_bands
from tsdehaze.raster.profile import Block, Raster
from tsdehaze.raster.value_range import ValueRange

PATCH_CELLS = PATCH_SIZE // CELL_SIZE
_RIDGE_SIGMA = 1.5  # cells
_READ_SIZE = 512  # pixels
_UPSAMPLING = cv2.resize(np.eye(PATCH_CELLS, dtype=np.float32), (PATCH_CELLS, PATCH_SIZE))  # linear

_MAX_BATCH_SIZE = 128  # patches

type LabelPair = tuple[int, int]


class Boundary(NamedTuple):
    """Two adjacent regions, and the (row, column) of the cell corners on their boundary that get a patch."""

    pair: LabelPair
    centres: np.ndarray


def iter_boundaries(planes: np.ndarray, spacings: np.ndarray) -> Iterator[Boundary]:
    """`spacings` has, for each cell, the distance in cells from a patch there to the next."""
    labels, valid, margin = planes[LABEL], planes[IS_VALID] > 0, PATCH_CELLS // 2
    bounds = Rect.from_size(*labels.shape)
    after, edges = bounds.pad(-margin).to_slices(bounds), []
    for offset in ((0, -1), (-1, 0)):
        before = bounds.pad(-margin).translate(*offset).to_slices(bounds)
        is_edge = (labels[before] != labels[after]) & valid[before] & valid[after]
        pairs = np.sort(np.column_stack([labels[before][is_edge], labels[after][is_edge]]), 1)
        edges.append(np.column_stack([pairs, np.argwhere(is_edge) + margin]))
    table = np.vstack(edges)
    table = table[np.lexsort(table.T[::-1])]
    for rows in (
        np.split(table, np.flatnonzero(np.diff(table[:, :2], axis=0).any(1)) + 1) if len(table) else ()
    ):
        uncovered, centres = rows[:, 2:], []
        while len(uncovered):  # the first uncovered position goes at the rear of the next patch
            radius = spacings[*uncovered[0]] // 2
            centres.append(uncovered[np.abs(uncovered - uncovered[0]).max(1) <= radius][-1])
            uncovered = uncovered[1:][np.abs(uncovered[1:] - centres[-1] + 0.5).max(1) > radius]
        yield Boundary(tuple(rows[0, :2].tolist()), np.array(centres))


def group_into_batches(boundaries: Sequence[Boundary]) -> list[list[Boundary]]:
    """Tracing has a large cost per batch, and memory grows with its size."""
    batches: list[list[Boundary]] = []
    free_count = 0
    for pair, centres in boundaries:
        for part in np.array_split(centres, -(-len(centres) // _MAX_BATCH_SIZE)):
            if len(part) > free_count:
                batches.append([])
                free_count = _MAX_BATCH_SIZE
            batches[-1].append(Boundary(pair, part))
            free_count -= len(part)
    return batches


def read_patch_pixels(raster: Raster, centres: np.ndarray) -> Block:
    """Return the (N, row, column[, band]) colours and validity around the global cells `centres`.

    Invalid pixels are 0. `raster` must accept rectangles beyond its bounds.
    """
    profile, extent = raster.profile, get_global_extent(raster.profile)
    requests: dict[Rect, dict[int, Rect]] = defaultdict(dict)
    for index, (top, left) in enumerate((centres * CELL_SIZE - PATCH_SIZE // 2 - extent[:2]).tolist()):
        patch = Rect.from_size(PATCH_SIZE, PATCH_SIZE, top, left)
        for tile in patch.iter_grid_tiles(_READ_SIZE):
            requests[tile][index] = patch
    valid = np.ones((len(centres), PATCH_SIZE, PATCH_SIZE), bool)
    pixels = np.empty((*valid.shape, 3), profile.dtype)
    for tile, patches in requests.items():
        rect = reduce(Rect.union, patches.values()).intersect(tile)
        block = raster.read(rect)
        colours = select_bands(block.pixels, profile.colour_bands)
        for index, patch in patches.items():
            source, target = (patch.intersect(rect).to_slices(each) for each in (rect, patch))
            pixels[index][target] = colours[source]
            if block.valid is not None:
                valid[index][target] = block.valid[source]
    if not valid.all():
        pixels[~valid] = 0
    return Block(pixels, valid)


def _measure_distances(
    planes: np.ndarray, pair: LabelPair, centres: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the signed distance of each patch's cells from the boundary, in pixels, and whether each is usable."""
    bounds = Rect.from_size(*planes.shape[1:])
    crop = Rect(*centres.min(0).tolist(), *centres.max(0).tolist()).pad(PATCH_CELLS).intersect(bounds)
    planes, centres = planes[:, *crop.to_slices(bounds)], centres - crop[:2]
    first, second = (planes[LABEL] == label for label in pair)
    to_first, to_second = (
        cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3) for mask in (first, second)
    )
    differences = (to_first - to_second).clip(-PATCH_CELLS, PATCH_CELLS)
    centred = _centre_on_ridge(
        differences - np.sign(differences) / 2, planes[PROBABILITY] / np.float32(PROBABILITY_SCALE)
    )
    is_usable = (first | second) & (planes[IS_VALID] > 0)
    return cut_patches(centred, centres) * np.float32(CELL_SIZE), cut_patches(is_usable, centres)


def extract_patches(
    planes: np.ndarray, block: Block, value_range: ValueRange, boundaries: Sequence[Boundary]
) -> tuple[Patches, np.ndarray]:
    """Return the patches whose pixels are `block`, and the counterclockwise quarter turns that each was given."""
    centres = np.vstack([boundary.centres for boundary in boundaries])
    measured = (_measure_distances(planes, *boundary) for boundary in boundaries)
    cell_distances, is_usable = map(np.concatenate, zip(*measured, strict=True))
    is_valid = is_usable.repeat(CELL_SIZE, 2).repeat(CELL_SIZE, 1)
    if block.valid is not None:
        is_valid &= block.valid
    distances = np.where(is_valid, _UPSAMPLING @ cell_distances @ _UPSAMPLING.T, np.float32(np.nan))
    right = (cell_distances[:, :, -1] - cell_distances[:, :, 0]).sum(1)
    down = (cell_distances[:, -1] - cell_distances[:, 0]).sum(1)
    turns = np.argmax([right, down, -right, -down], 0)  # after which the distance increases to the right
    colours = rotate_patches(np.moveaxis(block.pixels, 3, 1), turns)
    patches = Patches(
        value_range.normalise_values(colours),
        rotate_patches(distances, turns),
        centres * CELL_SIZE,
        np.repeat(np.arange(len(boundaries)), [len(boundary.centres) for boundary in boundaries]),
    )
    return patches, turns


def _centre_on_ridge(distances: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Move the zero of signed `distances` from the cell edges to the network's ridge, to a fraction of a cell."""
    distances, weights = cv2.GaussianBlur(distances, (0, 0), 0.8), np.square(probabilities, dtype=np.float32)
    sums, totals = (cv2.GaussianBlur(plane, (0, 0), _RIDGE_SIGMA) for plane in (weights * distances, weights))
    return distances - sums / (totals + np.float32(0.02))


def cut_patches(cells: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return sliding_window_view(cells, (PATCH_CELLS, PATCH_CELLS))[*(centres - PATCH_CELLS // 2).T]


def rotate_patches(patches: np.ndarray, turns: np.ndarray) -> np.ndarray:
    rotated = np.empty(patches.shape, patches.dtype)
    for turn_count in np.unique(turns).tolist():
        rotated[turns == turn_count] = np.rot90(patches[turns == turn_count], turn_count, (-2, -1))
    return rotated
