"""Reading `--seamlines`: the acquisitions of an already joined mosaic."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.mosaic.label_raster import open_label_raster
from tsdehaze.mosaic.layers import Labels
from tsdehaze.raster.geo.polygons import UNCOVERED, project_polygons
from tsdehaze.raster.geo.vector_file import is_vector_path
from tsdehaze.raster.pixel_ops import dilate_mask
from tsdehaze.raster.profile import Raster, RasterProfile

_GAP_RADIUS = 16  # pixels; an uncovered strip up to twice as wide is a gap, not an acquisition
_HALO = 4 * _GAP_RADIUS
_TILE_SIZE = 256


@dataclass(frozen=True)
class _GapFilledLabels:
    """Gives the pixels of a gap the nearest label. Large uncovered areas keep the label UNCOVERED."""

    read_labels: Callable[[Rect], np.ndarray | int]
    bounds: Rect
    raster: Raster | None  # with its validity, a sliver between a polygon and nodata is a gap too

    def read(self, rect: Rect) -> np.ndarray | int:
        labels = self.read_labels(rect)
        if np.min(labels) > UNCOVERED:
            return _reduce_uniform_labels(labels)
        labels = np.array(np.broadcast_to(labels, rect.shape), np.int32)
        # Tiles are fixed, so that a label does not depend on `rect`.
        for tile in rect.iter_grid_tiles(_TILE_SIZE):
            common, window = tile.intersect(rect), tile.pad(_HALO).intersect(self.bounds)
            view = labels[common.to_slices(rect)]
            if (view == UNCOVERED).any() and (filled := self._fill_gaps(window)) is not None:
                view[:] = filled[common.to_slices(window)]
        return _reduce_uniform_labels(labels)

    def _fill_gaps(self, window: Rect) -> np.ndarray | None:
        """Return None if `window` has no label to fill with."""
        labels = np.broadcast_to(self.read_labels(window), window.shape)
        if (is_uncovered := labels == UNCOVERED).all():
            return None
        valid = (
            self.raster.read(window).valid if self.raster and self.raster.profile.supports_nodata else None
        )
        is_open = is_uncovered if valid is None else is_uncovered & valid
        is_core = ~dilate_mask(np.pad(~is_open, 1, constant_values=True), _GAP_RADIUS)[1:-1, 1:-1]
        distances, nearest = cv2.distanceTransformWithLabels(
            is_uncovered.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5, labelType=cv2.DIST_LABEL_PIXEL
        )
        is_gap = (
            is_uncovered & (distances < _HALO) & ~dilate_mask(np.ascontiguousarray(is_core), 3 * _GAP_RADIUS)
        )
        # OpenCV numbers the covered pixels from 1, in row-major order.
        return np.where(is_gap, labels[~is_uncovered][nearest - 1], labels)


def _reduce_uniform_labels(labels: np.ndarray | int) -> np.ndarray | int:
    return int(lowest) if (lowest := np.min(labels)) == np.max(labels) else labels


def open_seamlines(path: Path | str, profile: RasterProfile, raster: Raster | None = None) -> Labels:
    """Open polygons, labelled by feature index, or a label raster, on the grid of `profile` and `raster`."""
    if is_vector_path(path):
        return _GapFilledLabels(project_polygons(path, profile).rasterise_features, profile.bounds, raster)
    return _GapFilledLabels(open_label_raster(path, profile).read, profile.bounds, raster)


def check_seamlines(path: Path | str, profile: RasterProfile, *, must_intersect: bool) -> None:
    """Raise InputError if the file cannot be used for the job of `profile`."""
    if is_vector_path(path):
        polygons = project_polygons(path, profile)
        intersects = bool(polygons.index.find_intersecting(profile.bounds))
    else:
        intersects = open_label_raster(path, profile).bounds.intersect(profile.bounds).area > 0
    if must_intersect and not intersects:
        raise InputError(
            f"--seamlines {path} does not intersect the input; check its CRS, or omit --seamlines."
        )
