"""Collecting the data of a preview from a dehazed raster, in one pass and bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.correction.corrector import DehazedRaster
from tsdehaze.dehaze.field import LOG_SIGMA, Field, compute_opacity
from tsdehaze.mosaic.balance import Step
from tsdehaze.mosaic.composite import CompositeRaster
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.geo.global_grid import get_global_extent, to_global_rect
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.profile import Block, RasterProfile
from tsdehaze.raster.resample import downsample_block
from tsdehaze.raster.rgb8 import Rgb8Raster, create_rgb8_profile

_MAX_OVERVIEW_SIZE = 2048
_CROP_SIZE = 512
_MAX_SEAMLINE_CROPS = 4


class ImagePair(NamedTuple):
    """RGBA images of the same rect."""

    before: np.ndarray
    after: np.ndarray


class Crop(NamedTuple):
    title: str
    rect: Rect
    pair: ImagePair
    cut: int = 50  # the percentage of the width that shows the input at first


class AcquisitionMap(NamedTuple):
    indices: np.ndarray  # -1 at nodata
    step: int  # pixels per value


@dataclass(frozen=True)
class PreviewData:
    """`haze` is NaN at nodata pixels. Without a field, it is the change in brightness."""

    overview: ImagePair
    haze: np.ndarray
    has_field: bool
    crops: tuple[Crop, ...]
    histograms: np.ndarray  # (before or after, colour, grey level)
    clipped: tuple[float, float]  # the fraction of pixels with a band at black or white, before and after
    acquisition_map: AcquisitionMap | None = None


class _RegionPreview(NamedTuple):
    pair: ImagePair
    maps: np.ndarray  # haze opacity and log sigma
    histograms: np.ndarray
    clipped: list[int]


def compute_reduction_factor(bounds: Rect, size: int = _MAX_OVERVIEW_SIZE) -> int:
    """Return the power of two that reduces `bounds` to at most `size` pixels on each axis."""
    return 2 ** bounds.count_overview_levels(size)


def collect_preview_data(
    dehazed: DehazedRaster | CompositeRaster,
    field: Field | None,
    chunks: Sequence[Rect],
    runner: Runner,
    composite: CompositeRaster | None = None,
    worst_steps: Sequence[Step] = (),
) -> PreviewData:
    """Read and dehaze the regions that intersect `chunks`. `composite` gives the seamlines of several acquisitions."""
    profile = dehazed.profile
    factor = compute_reduction_factor(profile.bounds)
    regions = sorted(
        {
            region.intersect(profile.bounds)
            for chunk in chunks
            for region in chunk.iter_grid_tiles(profile.region_size)
        }
    )
    area = sum(region.area for region in regions)
    parts = runner.map("preview", partial(_preview_region, dehazed, field, factor), regions, area)
    reduced = profile.bounds.scale_down(factor)
    images, maps = (
        np.zeros((2, *reduced.shape, 4), np.uint8),
        np.full((2, *reduced.shape), np.nan, np.float32),
    )
    for region, part in zip(regions, parts, strict=True):
        index = region.scale_down(factor).to_slices(reduced)
        images[:, *index], maps[:, *index] = part.pair, part.maps
    titles = ("The haziest area", "The least certain area") if field else ("The area that changed most",)
    crops = tuple(
        Crop(title, rect, _read_image_pair(dehazed, rect))
        for title, values in zip(titles, maps, strict=False)
        if (rect := _find_peak_crop(values, factor, profile.bounds))
    )
    seamline_crops = tuple(_create_seamline_crop(dehazed, step) for step in worst_steps[:_MAX_SEAMLINE_CROPS])
    acquisition_map = (
        _map_acquisitions(composite, max(factor, CELL_SIZE), regions, runner) if composite else None
    )
    histograms = np.sum([part.histograms for part in parts], axis=0)
    before, after = np.sum([part.clipped for part in parts], axis=0) / max(histograms[0, 0].sum(), 1)
    return PreviewData(
        ImagePair(*images),
        maps[0],
        field is not None,
        seamline_crops + crops,
        histograms,
        (before, after),
        acquisition_map,
    )


def convert_to_rgba(block: Block, profile: RasterProfile) -> np.ndarray:
    """Convert `block` to 8-bit RGBA with the value range of `profile`."""
    bounds = Rect.from_size(*block.pixels.shape[:2])
    profile = replace(profile, height=bounds.height, width=bounds.width, has_mask_band=True)
    return Rgb8Raster(ArrayRaster(profile, block.pixels, block.valid)).read(bounds).pixels


def _read_image_pair(dehazed: DehazedRaster | CompositeRaster, rect: Rect) -> ImagePair:
    block = dehazed.source.read(rect)
    before = convert_to_rgba(block, dehazed.profile)
    after = dehazed.dehaze_block(block, rect) if isinstance(dehazed, DehazedRaster) else dehazed.read(rect)
    return ImagePair(before, convert_to_rgba(after, dehazed.profile))


def _preview_region(
    dehazed: DehazedRaster | CompositeRaster, field: Field | None, factor: int, region: Rect
) -> _RegionPreview:
    pair = _read_image_pair(dehazed, region)
    visible = np.ascontiguousarray(pair.before[..., 3])
    valid = None if visible.all() else visible > 0
    histograms = [
        [cv2.calcHist([image], [band], visible, [256], [0, 256]).ravel() for band in range(3)]
        for image in pair
    ]
    unclipped_range = (np.array([1, 1, 1, 1], np.uint8), np.array([254, 254, 254, 255], np.uint8))
    clipped = [
        cv2.countNonZero(visible) - cv2.countNonZero(cv2.inRange(image, *unclipped_range)) for image in pair
    ]
    profile = create_rgb8_profile(replace(dehazed.profile, has_mask_band=True))
    reduced = [Block(image, valid) for image in pair]
    for _ in range(factor.bit_length() - 1):
        reduced = [downsample_block(block, profile) for block in reduced]
    before, after = (block.pixels for block in reduced)
    if field:
        cells = field.read(to_global_rect(region, dehazed.profile).scale_down(CELL_SIZE))
        size = before.shape[1::-1]
        maps = np.stack(
            [
                cv2.resize(plane, size, interpolation=cv2.INTER_AREA)
                for plane in (compute_opacity(cells), cells[LOG_SIGMA])
            ]
        )
    else:
        maps = np.stack(2 * [cv2.absdiff(before, after)[..., :3].mean(axis=2, dtype=np.float32) / 255])
    maps[:, before[..., 3] == 0] = np.nan
    return _RegionPreview(ImagePair(before, after), maps, np.array(histograms, np.int64), clipped)


def _find_peak_crop(values: np.ndarray, factor: int, bounds: Rect) -> Rect | None:
    """Return the crop with the highest mean of `values`, preferring one without nodata."""
    is_valid = np.isfinite(values)
    if not is_valid.any():
        return None
    size = max(_CROP_SIZE // factor, 1)
    weights = np.where(is_valid, values - values[is_valid].min() + 0.05, 0).astype(np.float32)
    means = np.where(is_valid, cv2.blur(weights, (size, size), borderType=cv2.BORDER_CONSTANT), -1)
    row, column = np.unravel_index(means.argmax(), means.shape)
    return _centre_crop(int(row) * factor, int(column) * factor, bounds)


def _centre_crop(row: int, column: int, bounds: Rect) -> Rect:
    top, left = (
        max(min(position - _CROP_SIZE // 2, length - _CROP_SIZE), 0)
        for position, length in zip((row, column), bounds.shape, strict=True)
    )
    return Rect.from_size(_CROP_SIZE, _CROP_SIZE, top, left).intersect(bounds)


def _create_seamline_crop(dehazed: DehazedRaster | CompositeRaster, step: Step) -> Crop:
    profile, origin = dehazed.profile, get_global_extent(dehazed.profile)
    rect = _centre_crop(step.row - origin.top, step.column - origin.left, profile.bounds)
    size = step.size * profile.value_range.width
    title = f"A step of {size:.3g} between acquisitions {step.first + 1} and {step.second + 1}"
    return Crop(title, rect, _read_image_pair(dehazed, rect), cut=20)  # a central cut would hide the seamline


def _map_acquisitions(
    composite: CompositeRaster, step: int, regions: Sequence[Rect], runner: Runner
) -> AcquisitionMap | None:
    """Return None if fewer than two acquisitions are visible."""
    reduced = composite.profile.bounds.scale_down(step)
    indices = np.full(reduced.shape, -1, np.int32)
    parts = runner.map("preview", partial(_sample_acquisitions, composite, step), regions)
    for region, part in zip(regions, parts, strict=True):
        indices[region.scale_down(step).to_slices(reduced)] = part
    return AcquisitionMap(indices, step) if len(np.unique(indices[indices >= 0])) > 1 else None


def _sample_acquisitions(composite: CompositeRaster, step: int, region: Rect) -> np.ndarray:
    """Return the acquisition index at the centre of each square of `step` pixels."""
    rect = to_global_rect(region, composite.profile)
    cell_rect = rect.scale_down(CELL_SIZE)
    rows, columns = (
        np.minimum(np.arange(start, end, step) + step // 2, end - 1) // CELL_SIZE - start // CELL_SIZE
        for start, end in ((rect.top, rect.bottom), (rect.left, rect.right))
    )
    return composite.read_acquisition_indices(cell_rect)[np.ix_(rows, columns)]
