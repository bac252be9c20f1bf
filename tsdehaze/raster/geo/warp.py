"""Reprojection of a raster to another grid.

The target is divided into patches on a fixed grid, so a pixel does not depend on the block in which it is read.
Exact coordinates are computed only on a sparse mesh, and most patches are affine within tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.geo.coordinates import PixelTransformer, apply_affine
from tsdehaze.raster.pixel_ops import (
    avoid_nodata_value,
    copy_masked_pixels,
    get_working_dtype,
    round_to_dtype,
    select_bands,
)
from tsdehaze.raster.profile import Block, Georeference, Raster, RasterProfile
from tsdehaze.raster.resample import downsample_block

if TYPE_CHECKING:
    from affine import Affine
    from rasterio.crs import CRS

_PATCH_SIZE = 512
_TOLERANCE = 0.06  # position error, in pixels of the coarser raster
_EDGE_TOLERANCE = 1e-3  # pixels added to the source bounds, so that rounding leaves no gap between neighbours
_MAX_WINDOW_BYTES = 40 << 20
_MAX_WINDOW_SIZE = 30000  # OpenCV's remap is limited to 32767
_NODES = np.linspace(0, 1, 5)
_UNIT_MESH = np.stack([*np.meshgrid(_NODES, _NODES), np.ones((5, 5))]).reshape(3, -1)
_AFFINE_FIT = np.linalg.pinv(_UNIT_MESH)


def create_warped_profile(
    profile: RasterProfile, crs: CRS | None, transform: Affine, height: int, width: int
) -> RasterProfile:
    tags = {domain: items for domain, items in profile.tags.items() if domain not in ("RPC", "GEOLOCATION")}
    if "" in tags:
        tags[""] = {key: value for key, value in tags[""].items() if key != "AREA_OR_POINT"}
    has_mask_band = profile.has_mask_band or not profile.supports_nodata
    return replace(
        profile,
        height=height,
        width=width,
        has_mask_band=has_mask_band,
        georeference=Georeference(crs, transform),
        tags=tags,
        jpeg_origin=None,
    )


class WarpedRaster:
    """`raster`, resampled bilinearly from valid pixels only, with low-pass filtering when downsampling.

    If `crs` is None, `transform` is in the source's coordinate space, which need not have a CRS.
    """

    def __init__(self, raster: Raster, crs: CRS | None, transform: Affine, height: int, width: int) -> None:
        self._source, self._transform = raster, transform
        self._pixel_transformer = PixelTransformer(raster.profile, crs)
        self.profile = create_warped_profile(
            raster.profile, crs or raster.profile.georeference.crs, transform, height, width
        )

    def read(self, rect: Rect) -> Block:
        pixels, valid = self.profile.create_empty_block(rect)
        assert valid is not None
        for patches, window in self._iter_patch_groups(rect):
            block = read_downsampled(self._source, patches[0].level, window)
            for patch in patches:
                index = patch.rect.to_slices(rect)
                valid[index] = self._render_patch(
                    patch, block.get_view(patch.window.to_slices(window)), pixels[index]
                )
        return Block(pixels, None if valid.all() else valid)

    def _iter_patch_groups(self, rect: Rect) -> Iterator[tuple[list[_Patch], Rect]]:
        """Yield groups of patches that share one source read, with the window to read."""
        for region in rect.split_on_grid(4 * _PATCH_SIZE):
            batch: list[_Patch] = []
            window = region
            for patch in (
                patch for chunk in region.split_on_grid(_PATCH_SIZE) for patch in self._plan_patches(chunk)
            ):
                merged_window = window.union(patch.window)
                if batch and (patch.level != batch[0].level or not self._is_window_allowed(merged_window)):
                    yield batch, window
                    batch = []
                window = merged_window if batch else patch.window
                batch.append(patch)
            if batch:
                yield batch, window

    def _is_window_allowed(self, window: Rect) -> bool:
        return (
            window.area * self.profile.pixel_bytes <= _MAX_WINDOW_BYTES
            and max(window.shape) <= _MAX_WINDOW_SIZE
        )

    def _compute_source_positions(
        self, rect: Rect, row_offsets: np.ndarray, column_offsets: np.ndarray
    ) -> np.ndarray:
        """Return the source column and row, as (2, row, column), for offsets from the corner of `rect`."""
        columns, rows = np.meshgrid(rect.left + column_offsets, rect.top + row_offsets)
        return np.stack(self._pixel_transformer.to_pixels(*apply_affine(self._transform, columns, rows)))

    def _plan_patches(self, rect: Rect) -> Iterator[_Patch]:
        tile = next(rect.iter_grid_tiles(_PATCH_SIZE)).intersect(self.profile.bounds)
        nodes = self._compute_source_positions(tile, _NODES * tile.height, _NODES * tile.width).reshape(2, -1)
        fit = nodes @ _AFFINE_FIT
        error = np.abs(fit @ _UNIT_MESH - nodes).max()
        source = self._source.profile
        if (nodes.max(1) < -4 * error).any() or (
            nodes.min(1) - 4 * error > (source.width, source.height)
        ).any():
            return
        matrix = fit / (tile.width, tile.height, 1)
        steps = np.hypot(matrix[:, 0], matrix[:, 1])
        if error <= _TOLERANCE * max(steps.min(), 1):
            matrix[:, 2] += matrix[:, :2] @ (rect.left - tile.left + 0.5, rect.top - tile.top + 0.5)
            yield from self._split_patch(rect, matrix, steps)
        elif curved_mapping := self._compute_curved_mapping(tile, rect):
            yield from self._split_patch(rect, *curved_mapping)

    def _compute_curved_mapping(self, tile: Rect, rect: Rect) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the source position of each pixel of `rect`, and the median source step within `tile`."""
        spacing = np.array(tile.shape) / 32
        mesh = self._compute_source_positions(tile, np.arange(33) * spacing[0], np.arange(33) * spacing[1])
        steps = np.hypot(
            np.diff(mesh, axis=1)[:, :, 1:] / spacing[0], np.diff(mesh, axis=2)[:, 1:] / spacing[1]
        )
        is_finite = np.isfinite(steps).all(axis=0)
        if not is_finite.any():
            return None
        in_source = is_finite & _is_inside(mesh[:, 1:, 1:], self._source.profile)
        steps = np.median(steps[:, in_source if in_source.any() else is_finite], axis=1)
        row_offsets = np.arange(rect.top, rect.bottom) - tile.top + 0.5
        column_offsets = np.arange(rect.left, rect.right) - tile.left + 0.5
        curvature = np.abs(np.diff(mesh, 2, axis=1)).max() + np.abs(np.diff(mesh, 2, axis=2)).max()
        if curvature / 8 <= _TOLERANCE * max(steps.min(), 1):
            return _interpolate_mesh(
                _interpolate_mesh(mesh, column_offsets / spacing[1], 2), row_offsets / spacing[0], 1
            ), steps
        return self._compute_source_positions(
            tile, row_offsets, column_offsets
        ), steps  # at a pole, cut line or horizon

    def _split_patch(self, rect: Rect, mapping: np.ndarray, steps: np.ndarray) -> Iterator[_Patch]:
        """Yield the patch for `rect` if it intersects the source, subdivided if its window is too large."""
        source = self._source.profile
        if mapping.ndim == 2:
            right, bottom = rect.width - 1, rect.height - 1
            source_points = mapping @ [[0, right, 0, right], [0, 0, bottom, bottom], [1, 1, 1, 1]]
            inside = (
                None
                if _is_inside(source_points, source).all()
                else _compute_inside_mask(mapping, rect, source)
            )
        else:
            inside = _is_inside(mapping, source)
            source_points = mapping.reshape(2, -1).compress(inside.ravel(), axis=1)
        if inside is not None and not inside.any():
            return
        level = int(math.log2(max(steps.min(), steps.max() / 16, 1)) + 0.02)
        factor = 2**level
        kernels = _create_antialias_kernel(steps[0] / factor), _create_antialias_kernel(steps[1] / factor)
        (left, top), (right, bottom) = (
            (source_points.min(1) / factor).tolist(),
            (source_points.max(1) / factor).tolist(),
        )
        window = Rect(int(top), int(left), int(bottom) + 1, int(right) + 1)
        window = window.pad(1 + max(map(len, kernels)) // 2).intersect(source.bounds.scale_down(factor))
        if self._is_window_allowed(window) or rect.area == 1:
            yield _Patch(rect, mapping, inside, level, kernels, window)
            return
        local = Rect.from_size(*rect.shape)
        for part in local.split_on_grid(-(-rect.height // 2), -(-rect.width // 2)):
            if mapping.ndim == 2:
                inner = mapping @ [[1, 0, part.left], [0, 1, part.top], [0, 0, 1]]
            else:
                inner = mapping[:, *part.to_slices(local)]
            yield from self._split_patch(part.translate(rect.top, rect.left), inner, steps)

    def _render_patch(self, patch: _Patch, block: Block, target: np.ndarray) -> np.ndarray | bool:
        """Resample `block` into the empty `target`, and return the mask of the pixels written."""
        if block.is_empty:
            return False
        pixels, valid = block.pixels, patch.inside
        if block.valid is not None:
            visible = np.zeros_like(pixels)
            copy_masked_pixels(visible, pixels, block.valid)
            weight = patch.resample_pixels(block.valid.astype(np.float32)[..., None])
            valid = (weight[..., 0] > 0.499) & (True if valid is None else valid)
            totals = patch.resample_pixels(visible.astype(get_working_dtype(pixels.dtype)))
            resampled = round_to_dtype(np.divide(totals, np.maximum(weight, 0.25), out=totals), self.profile)
        elif pixels.dtype in ("uint8", "uint16", "float32"):
            resampled = patch.resample_pixels(pixels, target if valid is None else None)
        else:
            resampled = round_to_dtype(
                patch.resample_pixels(pixels.astype(get_working_dtype(pixels.dtype))), self.profile
            )
        avoid_nodata_value(resampled, self.profile)
        if valid is not None:
            copy_masked_pixels(target, resampled, valid)
            return valid
        if resampled is not target:
            target[:] = resampled
        return True


@dataclass(frozen=True)
class _Patch:
    """`mapping` gives the source column and row for the pixels of `rect`, as a 2x3 matrix or per pixel."""

    rect: Rect
    mapping: np.ndarray
    inside: np.ndarray | None  # pixels that map into the source; None if all do
    level: int
    kernels: tuple[np.ndarray, np.ndarray]
    window: Rect  # in the source, downsampled by 2**level

    def resample_pixels(self, pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        band_count = pixels.shape[2]
        if band_count > 4:
            groups = [range(first, min(first + 4, band_count)) for first in range(0, band_count, 4)]
            return np.concatenate(
                [self.resample_pixels(select_bands(pixels, group)) for group in groups], axis=2, out=out
            )
        out = np.empty((*self.rect.shape, band_count), pixels.dtype) if out is None else out
        if max(map(len, self.kernels)) > 1:
            pixels = cv2.sepFilter2D(pixels, -1, *self.kernels, borderType=cv2.BORDER_REPLICATE)
        mapping = self.mapping / 2**self.level
        origin = np.array([self.window.left, self.window.top]) + 0.5  # OpenCV counts from pixel centres
        if mapping.ndim == 2:
            mapping[:, 2] -= origin
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            # Rounding keeps a shift by integer pixels exact.
            cv2.warpAffine(pixels, mapping.round(7), self.rect.shape[::-1], out, flags, cv2.BORDER_REPLICATE)
        else:
            mapping -= origin[:, None, None]
            columns, rows = np.where(self.inside, mapping, 0).astype(np.float32)  # type: ignore[arg-type]
            cv2.remap(pixels, columns, rows, cv2.INTER_LINEAR, out, cv2.BORDER_REPLICATE)
        return out


def read_downsampled(raster: Raster, level: int, rect: Rect) -> Block:
    """Read `rect` of `raster` downsampled by 2**`level`, in bounded memory."""
    if not level:
        return raster.read(rect)
    profile = raster.profile
    finer = profile.bounds.scale_down(2 ** (level - 1))
    block = profile.create_empty_block(rect)
    for chunk in rect.split_on_grid(profile.region_size // 2):
        paste_block(
            downsample_block(
                read_downsampled(raster, level - 1, chunk.scale_up(2).intersect(finer)), profile
            ),
            chunk,
            block,
            rect,
        )
    return block.get_view(rect.to_slices(rect))


def paste_block(part: Block, part_rect: Rect, block: Block, rect: Rect) -> None:
    """Copy the intersection of `part_rect` and `rect` from `part` into `block`, whose `valid` must be an array."""
    assert block.valid is not None
    intersection = part_rect.intersect(rect)
    source_index, target_index = intersection.to_slices(part_rect), intersection.to_slices(rect)
    block.pixels[target_index] = part.pixels[source_index]
    block.valid[target_index] = True if part.valid is None else part.valid[source_index]


def _is_inside(points: np.ndarray, source: RasterProfile) -> np.ndarray:
    columns, rows = points
    return (
        (columns > -_EDGE_TOLERANCE)
        & (columns < source.width + _EDGE_TOLERANCE)
        & (rows > -_EDGE_TOLERANCE)
        & (rows < source.height + _EDGE_TOLERANCE)
    )


def _compute_inside_mask(matrix: np.ndarray, rect: Rect, source: RasterProfile) -> np.ndarray:
    inside = np.ones(rect.shape, bool)
    for (a, b, c), size in zip(matrix, (source.width, source.height), strict=True):
        column_offsets, row_offsets = a * np.arange(rect.width), (b * np.arange(rect.height) + c)[:, None]
        inside &= (column_offsets > -_EDGE_TOLERANCE - row_offsets) & (
            column_offsets < size + _EDGE_TOLERANCE - row_offsets
        )
    return inside


def _interpolate_mesh(mesh: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    before = positions.astype(int)
    values = np.diff(mesh, axis=axis).take(before, axis)
    values *= (positions - before).reshape(-1, *(1,) * (2 - axis))
    values += mesh.take(before, axis)
    return values


def _create_antialias_kernel(step: float) -> np.ndarray:
    """Return the kernel that widens bilinear sampling to the variance of a triangle filter of radius `step`."""
    variance = (step**2 - 1) / 6
    if step < 1.1:
        return np.ones(1)
    if variance <= 0.5:
        return np.array([variance / 2, 1 - variance, variance / 2])
    return cv2.getGaussianKernel(2 * math.ceil(step) + 1, math.sqrt(variance)).ravel()
