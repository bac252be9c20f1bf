"""The pixels of a store that an input writes, and whether later inputs hide all of them."""

from collections.abc import Sequence

import numpy as np
from isal.isal_zlib import crc32

from tsdehaze.core.rect import Rect
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.mosaic import align_to_grid
from tsdehaze.raster.profile import Raster

_WINDOW_SIZE = 512


def compute_coverage(source: FileSource) -> str:
    """Return a fingerprint of the georeference, size, validity and alpha of `source`."""
    profile, checksums = source.profile, []
    for rect in source.list_chunks() if profile.supports_nodata else ():
        pixels, valid = source.read(rect)
        if valid is not None and not valid.all():
            checksums.append((rect, crc32(np.packbits(valid).tobytes())))
        if profile.alpha_band is not None and (pixels[..., profile.alpha_band] < profile.opaque_alpha).any():
            checksums.append((rect, crc32(pixels[..., profile.alpha_band].tobytes())))
    georeference = profile.georeference
    control_points = [(point.row, point.col, point.x, point.y) for point in georeference.gcps]
    transform = georeference.transform and tuple(georeference.transform)
    crs = georeference.crs and georeference.crs.to_dict()
    return compute_fingerprint(crs, transform, control_points, profile.bounds, checksums)


def is_hidden(lower: FileSource, upper_sources: Sequence[Raster]) -> bool:
    """Return whether `lower` has valid pixels, and opaque pixels of `upper_sources` cover them all."""
    placements = [align_to_grid(lower.name, upper, lower.profile.georeference) for upper in upper_sources]
    uncovered = [lower.profile.bounds]
    for _, extent in placements:
        uncovered = [remainder for rect in uncovered for remainder in rect.subtract(extent)]
    if uncovered and not lower.profile.supports_nodata:
        return False
    has_valid_pixel = False
    # The uncovered parts come first: one valid pixel there decides, without reading `upper_sources`.
    for rect in (*uncovered, lower.profile.bounds):
        for window in rect.split_on_grid(_WINDOW_SIZE):
            valid = lower.read(window).valid
            visible = np.ones(window.shape, bool) if valid is None else valid.copy()
            has_valid_pixel |= bool(visible.any())
            for upper, extent in placements:
                if (common := extent.intersect(window)).area and visible.any():
                    opaque = _read_opaque(upper, common.translate(-extent.top, -extent.left))
                    visible[common.to_slices(window)] &= ~opaque
            if visible.any():
                return False
    return has_valid_pixel


def _read_opaque(raster: Raster, rect: Rect) -> np.ndarray:
    (pixels, valid), profile = raster.read(rect), raster.profile
    opaque = np.ones(rect.shape, bool) if valid is None else valid
    return (
        opaque
        if profile.alpha_band is None
        else opaque & (pixels[..., profile.alpha_band] >= profile.opaque_alpha)
    )
