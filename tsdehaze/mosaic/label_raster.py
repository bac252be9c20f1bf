"""A raster of acquisition labels, read on the pixel grid of an input."""

import secrets
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations, product
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.geo.coordinates import PixelTransformer, apply_affine
from tsdehaze.raster.geo.polygons import UNCOVERED
from tsdehaze.raster.io.dataset_pool import acquire_dataset
from tsdehaze.raster.io.signature import Signature, get_file_signature
from tsdehaze.raster.io.source import open_source
from tsdehaze.raster.mosaic import find_grid_offset
from tsdehaze.raster.profile import RasterProfile

_TILE_SIZE = 256
_NODES = np.linspace(0, _TILE_SIZE, 9)  # offsets in a tile at which coordinates are transformed exactly
_INTERPOLATION = np.column_stack([np.interp(np.arange(_TILE_SIZE) + 0.5, _NODES, row) for row in np.eye(9)])
_MAX_WINDOW_SIZE = 2048
_MAX_LABEL = 2**31 - 1
# Limits for the sample of a label raster. Continuous data exceeds them.
_MAX_SAMPLED_LABELS, _MAX_CHANGE_FRACTION = 1000, 0.3


@dataclass(frozen=True)
class _LabelFile:
    name: str
    profile: RasterProfile
    token: str

    def read(self, rect: Rect, shape: tuple[int, int] | None = None) -> np.ndarray:
        """Return the stored values (palette indices, or packed RGB) within the bounds. Nodata is UNCOVERED."""
        window, shape = Window(rect.left, rect.top, rect.width, rect.height), shape or rect.shape
        with acquire_dataset(self.name, self.token) as dataset:
            bands = [1, 2, 3] if dataset.count >= 3 else [1]
            values = dataset.read(bands, window=window, out_shape=(len(bands), *shape), masked=True)
        is_missing, data = np.ma.getmaskarray(values).all(axis=0), values.data
        labels = np.tensordot([1 << 16, 1 << 8, 1], data, 1) if len(bands) == 3 else data[0]
        if labels.dtype.kind == "f":
            is_missing |= ~np.isfinite(labels)
            labels[is_missing] = 0
            if (labels % 1).any():
                raise InputError(
                    f"--seamlines {self.name} has fractional values; give a raster of integer labels."
                )
        if labels.dtype.itemsize >= 4:
            labels = np.fmod(labels.astype(np.int64), _MAX_LABEL)
        return np.where(is_missing, np.int32(UNCOVERED), labels.astype(np.int32))


@dataclass(frozen=True)
class AlignedLabels:
    file: _LabelFile
    bounds: Rect  # in the input's pixels

    def read(self, rect: Rect) -> np.ndarray:
        labels = np.full(rect.shape, UNCOVERED, np.int32)
        if (common := rect.intersect(self.bounds)).area:
            labels[common.to_slices(rect)] = self.file.read(
                common.translate(-self.bounds.top, -self.bounds.left)
            )
        return labels


@dataclass(frozen=True)
class ResampledLabels:
    """Nearest-neighbour resampling, in fixed tiles so that a label does not depend on the rectangle read."""

    file: _LabelFile
    profile: RasterProfile  # of the input
    transformer: PixelTransformer

    @property
    def bounds(self) -> Rect:
        """The input's bounds if the file's footprint intersects them, else an empty rectangle."""
        # Either raster may be too small to contain a point of the other's mesh.
        for source, target in permutations((self.profile, self.file.profile)):
            mesh = np.meshgrid(
                np.linspace(0, source.width, 65)[1:-1], np.linspace(0, source.height, 65)[1:-1]
            )
            assert source.georeference.transform is not None
            points = apply_affine(source.georeference.transform, *mesh)
            columns, rows = PixelTransformer(target, source.georeference.crs).to_pixels(*points)
            if ((columns > 0) & (columns < target.width) & (rows > 0) & (rows < target.height)).any():
                return self.profile.bounds
        return Rect(0, 0, 0, 0)

    def read(self, rect: Rect) -> np.ndarray:
        labels = np.empty(rect.shape, np.int32)
        for tile in rect.iter_grid_tiles(_TILE_SIZE):
            common = tile.intersect(rect)
            labels[common.to_slices(rect)] = self._read_tile(tile)[common.to_slices(tile)]
        return labels

    def _read_tile(self, tile: Rect) -> np.ndarray:
        assert self.profile.georeference.transform is not None
        nodes = apply_affine(
            self.profile.georeference.transform, *np.meshgrid(tile.left + _NODES, tile.top + _NODES)
        )
        mesh, labels = np.stack(self.transformer.to_pixels(*nodes)), np.full(tile.shape, UNCOVERED, np.int32)
        if not np.isfinite(mesh).all():
            return labels
        (left, top), (right, bottom) = (
            np.floor(edge(mesh, axis=(1, 2))).astype(int).tolist() for edge in (np.min, np.max)
        )
        extent = Rect(top, left, bottom + 1, right + 1)
        if not (window := extent.intersect(self.file.profile.bounds)).area:
            return labels
        height, width = (min(length, _MAX_WINDOW_SIZE) for length in window.shape)
        values = self.file.read(window, (height, width))
        if window == extent and values.min() == values.max():
            return np.full(tile.shape, values[0, 0])
        columns, rows = _INTERPOLATION @ mesh @ _INTERPOLATION.T + 1e-6
        rows, columns = (
            (rows - window.top) * height / window.height,
            (columns - window.left) * width / window.width,
        )
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        labels[is_inside] = values[rows[is_inside].astype(int), columns[is_inside].astype(int)]
        return labels


def open_label_raster(path: Path | str, profile: RasterProfile) -> AlignedLabels | ResampledLabels:
    file = _open_label_file(str(path), get_file_signature(path))
    grids = file.profile.georeference, profile.georeference
    is_georeferenced = all(grid.crs and grid.transform is not None for grid in grids)
    if bounds := find_grid_offset(profile.georeference, file.profile):
        return AlignedLabels(file, bounds)
    if is_georeferenced:
        return ResampledLabels(file, profile, PixelTransformer(file.profile, profile.georeference.crs))
    if file.profile.bounds == profile.bounds:
        return AlignedLabels(file, profile.bounds)
    raise InputError(
        f"--seamlines {path} cannot be aligned with the input; assign both a CRS, or give it the input's size."
    )


@lru_cache(4)
def _open_label_file(name: str, _: Signature) -> _LabelFile:
    source = open_source(name, is_imagery=False)
    file, bounds = _LabelFile(source.name, source.profile, secrets.token_hex(8)), source.profile.bounds
    tops, lefts = (
        np.unique(np.linspace(0, max(length - _TILE_SIZE, 0), 5, dtype=int)).tolist()
        for length in bounds.shape
    )
    samples = np.stack(
        [
            file.read(Rect.from_size(_TILE_SIZE, _TILE_SIZE, *corner).intersect(bounds))
            for corner in product(tops, lefts)
        ]
    )
    label_count = len(np.unique(samples))
    change_count = max(np.count_nonzero(np.diff(samples, axis=axis)) for axis in (1, 2))
    # In a tiny raster, each pixel may be one acquisition.
    is_noisy = bounds.area > _MAX_SAMPLED_LABELS and change_count > _MAX_CHANGE_FRACTION * np.count_nonzero(
        samples != UNCOVERED
    )
    if label_count > _MAX_SAMPLED_LABELS or is_noisy:
        raise InputError(
            f"--seamlines {name} has continuous values ({label_count} distinct ones in a sample); "
            "give polygons, or a raster with one integer for each acquisition."
        )
    return file
