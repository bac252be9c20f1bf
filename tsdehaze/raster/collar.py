"""Collar pixels that the validity mask misses, and that must not cover another input of a mosaic.

These are lossy-codec noise around the nodata value, and black or white fill that the file does not declare.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.pixel_ops import dilate_mask, match_value_range, select_bands
from tsdehaze.raster.profile import Block, Raster, RasterProfile

# Priorities of a pixel. An input covers earlier ones only where its priority is at least theirs.
INVALID, COLLAR, FRINGE, IMAGERY = range(4)

_FILL_TOLERANCE, _NOISE_TOLERANCE = 3, 48  # grey levels from the fill value
_NOISE_RADIUS = 16  # pixels: the size of a JPEG macroblock
_MIN_NOISE_PIXELS = 4  # within _NOISE_RADIUS
_FRINGE_WIDTH = 2
_PROBE_SIZE = 8
_MAX_MASK_SIZE = 1024


@dataclass(frozen=True)
class Collar:
    """`region` marks undeclared fill that is connected to the border, at one cell per `cell_size` pixels."""

    fill_value: float
    region: np.ndarray | None = None
    cell_size: int = 1

    def read_with_priority(self, raster: Raster, rect: Rect) -> tuple[Block, np.ndarray | None]:
        """Return the block and the priority of each pixel. None if every valid pixel is IMAGERY."""
        profile = raster.profile
        padded = rect.pad(2 * _NOISE_RADIUS).intersect(profile.bounds)
        block, index = raster.read(padded), rect.to_slices(padded)
        priority = self._compute_priority(block, padded, profile)
        pixels, valid = block.get_view(index)
        block = Block(pixels.copy(), None if valid is None else valid.copy())
        return block, None if priority is None else priority[index]

    def _compute_priority(self, block: Block, rect: Rect, profile: RasterProfile) -> np.ndarray | None:
        invalid = np.zeros(rect.shape, bool) if block.valid is None else ~block.valid
        in_region = np.zeros(rect.shape, bool)
        if self.region is not None:
            rows, columns = np.arange(rect.top, rect.bottom), np.arange(rect.left, rect.right)
            in_region = self.region[rows // self.cell_size][:, columns // self.cell_size]
        if not (invalid.any() or in_region.any()):
            return None
        colour = select_bands(block.pixels, profile.colour_bands)
        near_fill = _match_fill(colour, self.fill_value, _FILL_TOLERANCE) & ~invalid
        collar = near_fill & in_region
        noise = near_fill & ~_match_fill(colour, self.fill_value, 0) & (in_region | dilate_mask(invalid, 1))
        size = 2 * _NOISE_RADIUS + 1
        noisy = (
            cv2.boxFilter(noise.view(np.uint8), cv2.CV_16U, (size, size), normalize=False)
            >= _MIN_NOISE_PIXELS
        )
        collar |= noisy & _match_fill(colour, self.fill_value, _NOISE_TOLERANCE)
        if not collar.any():
            return None
        priority = np.full(rect.shape, IMAGERY, np.uint8)
        priority[noisy & dilate_mask(collar | invalid, _FRINGE_WIDTH)] = FRINGE
        priority[collar], priority[invalid] = COLLAR, INVALID
        return priority


def find_collar(raster: Raster) -> Collar | None:
    """Return None if the raster has an exact validity mask, or no fill at any corner."""
    profile, bounds = raster.profile, raster.profile.bounds
    fill_values = (0, 255) if profile.dtype == "uint8" else (0,)
    if profile.supports_nodata:
        has_noise = profile.dtype == "uint8" and profile.nodata in fill_values
        return Collar(profile.nodata or 0) if has_noise else None
    corners = [
        select_bands(
            raster.read(Rect.from_size(_PROBE_SIZE, _PROBE_SIZE, top, left).intersect(bounds)).pixels,
            profile.colour_bands,
        )
        for top in (0, bounds.bottom - _PROBE_SIZE)
        for left in (0, bounds.right - _PROBE_SIZE)
    ]
    for fill_value in fill_values:
        if any(_match_fill(corner, fill_value, _FILL_TOLERANCE).all() for corner in corners):
            return _trace_collar(raster, fill_value)
    return None


def _trace_collar(raster: Raster, fill_value: float) -> Collar:
    profile, cell_size = raster.profile, 2 ** raster.profile.bounds.count_overview_levels(_MAX_MASK_SIZE)
    cells = profile.bounds.scale_down(cell_size)
    is_fill = np.ones(cells.pad(1).shape, bool)  # the padding connects all that touches the border
    for chunk in profile.bounds.split_on_grid(max(profile.region_size, cell_size)):
        samples = raster.read(chunk).pixels[::cell_size, ::cell_size][..., profile.colour_bands]
        index = chunk.scale_down(cell_size).to_slices(cells.pad(1))
        is_fill[index] = _match_fill(np.ascontiguousarray(samples), fill_value, _FILL_TOLERANCE)
    _, labels = cv2.connectedComponents(is_fill.view(np.uint8))
    region = dilate_mask(labels[1:-1, 1:-1] == labels[0, 0], 2)
    return Collar(fill_value, region, cell_size)


def _match_fill(colour: np.ndarray, fill_value: float, tolerance: int) -> np.ndarray:
    tolerance = tolerance if colour.dtype == np.uint8 else 0
    return match_value_range(colour, fill_value - tolerance, fill_value + tolerance)
