"""Checks that a mosaic of several inputs loses neither an input nor its resolution."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.outputs.transform import plan_transform
from tsdehaze.raster.collar import COLLAR
from tsdehaze.raster.coverage import FULL_COVERAGE
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.mosaic import Mosaic
from tsdehaze.settings.output import OutputOptions, choose_format

_MAX_DOWNSAMPLING = 2.05  # half the resolution, with a margin for the scale error of projections
_MIN_VISIBLE_BAND_FRACTION = 0.05  # the footprints of one product's bands differ by a few pixels


def choose_resolution(
    sources: Sequence[FileSource], output_path: Path, options: OutputOptions
) -> float | None:
    """Return the metres per pixel that the mosaic needs, or None if the first input's grid suffices."""
    resolutions = [compute_ground_resolution(source.profile) or np.inf for source in sources]
    first, finest = resolutions[0], min(resolutions)
    if not finest * 1.05 < first < np.inf:
        return None
    if "res" not in choose_format(output_path, options).options:  # a pyramid
        return finest
    if pixel_size := options.parse_pixel_size():
        transform = plan_transform(sources[0].profile, options.dst_crs, pixel_size, False, FULL_COVERAGE)
        requested = compute_ground_resolution(transform.profile) or first
        return max(requested, finest) if requested * 1.05 < first else None
    if first > finest * _MAX_DOWNSAMPLING:
        raise InputError(
            f"{sources[resolutions.index(finest)].name} has {finest:.3g} m pixels and would be reduced to the "
            f"{first:.3g} m of {sources[0].name}; choose the pixel size with --res (in the output CRS's units)."
        )
    return None


def check_inputs_visible(mosaic: Mosaic, sources: Sequence[FileSource]) -> None:
    """Raise InputError if later inputs cover every valid pixel of an earlier one."""
    rects = mosaic.index.rects
    for index, source in enumerate(sources):
        covering = [
            later_index for later_index in mosaic.index.find_intersecting(rects[index]) if later_index > index
        ]
        is_band = len(source.profile.bands) == 1 and any(
            rects[later_index] == rects[index] for later_index in covering
        )
        if covering and _is_hidden(mosaic, index, covering, _MIN_VISIBLE_BAND_FRACTION if is_band else 0):
            remedy = (
                "if they are bands of one image, stack them first with gdalbuildvrt -separate"
                if is_band
                else "omit it, or name it after them"
            )
            raise InputError(f"{source.name} is completely hidden by later inputs; {remedy}.")


def _is_hidden(mosaic: Mosaic, index: int, covering: Sequence[int], max_visible_fraction: float) -> bool:
    rects, valid_count, visible_count = mosaic.index.rects, 0, 0
    uncovered = [rects[index]]
    for later_index in covering:
        uncovered = [remainder for rect in uncovered for remainder in rect.subtract(rects[later_index])]
    # The uncovered parts come first, so that the usual case reads one small block.
    for region in (*uncovered, rects[index]):
        for chunk in region.split_on_grid(512):
            visible = _read_mask(mosaic, index, chunk, opaque_only=False)
            valid_count += int(np.count_nonzero(visible))
            for later_index in covering:
                visible &= ~_read_mask(mosaic, later_index, chunk, opaque_only=True)
            visible_count += int(np.count_nonzero(visible))
            if visible_count > max_visible_fraction * rects[index].area:
                return False
    return valid_count > 0 and visible_count <= max_visible_fraction * valid_count


def _read_mask(mosaic: Mosaic, index: int, rect: Rect, *, opaque_only: bool) -> np.ndarray:
    mask, common = np.zeros(rect.shape, bool), rect.intersect(mosaic.index.rects[index])
    if common.area:
        (pixels, valid), priority = mosaic.read_sheet(index, common)
        profile, selected = (
            mosaic.sheets[index].profile,
            np.ones(common.shape, bool) if valid is None else valid,
        )
        if opaque_only and profile.alpha_band is not None:
            selected = selected & (pixels[..., profile.alpha_band] >= profile.opaque_alpha)
        if priority is not None:
            selected = selected & (priority > COLLAR)
        mask[common.to_slices(rect)] = selected
    return mask
