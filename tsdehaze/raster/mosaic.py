"""A mosaic of several sources on one pixel grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from affine import Affine

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.raster.collar import COLLAR, IMAGERY, Collar, find_collar
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.io.header import check_size
from tsdehaze.raster.io.source import FileSource, Source
from tsdehaze.raster.pixel_ops import copy_masked_pixels, round_to_dtype
from tsdehaze.raster.profile import Block, Georeference, Raster, RasterProfile

_MAX_ALIGNMENT_ERROR = 0.02  # pixels; a sheet whose corners are further off the grid is resampled


@dataclass(frozen=True)
class Mosaic:
    """Where sheets overlap, the last valid one takes precedence."""

    name: str
    profile: RasterProfile
    sheets: Sequence[Raster]
    index: RectIndex  # of the sheets' bounds
    chunks: Sequence[Rect]
    collars: Sequence[Collar | None]  # of the sheets that overlap another
    warnings: tuple[str, ...] = ()
    has_slow_random_access: bool = False
    has_slow_decoder: bool = False

    def list_chunks(self) -> list[Rect]:
        return list(self.chunks)

    def read_sheet(self, index: int, rect: Rect) -> tuple[Block, np.ndarray | None]:
        """Return one sheet's block, and its collar priorities, for a `rect` of the mosaic that lies within it."""
        sheet, bounds, collar = self.sheets[index], self.index.rects[index], self.collars[index]
        local_rect = rect.translate(-bounds.top, -bounds.left)
        return collar.read_with_priority(sheet, local_rect) if collar else (sheet.read(local_rect), None)

    def read(self, rect: Rect) -> Block:
        pixels, valid = self.profile.create_empty_block(rect)
        assert valid is not None
        priorities = np.zeros(rect.shape, np.uint8) if any(self.collars) else None
        for sheet_index in self.index.find_intersecting(rect):
            sheet, intersection = self.sheets[sheet_index], self.index.rects[sheet_index].intersect(rect)
            block, priority = self.read_sheet(sheet_index, intersection)
            index = intersection.to_slices(rect)
            if priorities is not None:
                if priority is None:
                    priority = np.uint8(IMAGERY) * (
                        np.ones(intersection.shape, bool) if block.valid is None else block.valid
                    )
                else:
                    block = Block(block.pixels, priority >= np.maximum(priorities[index], COLLAR))
                np.maximum(priorities[index], priority, out=priorities[index])
            if self.profile.alpha_band is not None:
                composite_block(
                    block, sheet.profile.opaque_alpha, Block(pixels[index], valid[index]), self.profile
                )
            if block.valid is None:
                pixels[index], valid[index] = block.pixels, True
            else:
                copy_masked_pixels(pixels[index], block.pixels, block.valid)
                valid[index] |= block.valid
        return Block(pixels, None if valid.all() else valid)


def composite_block(block: Block, opaque_alpha: float, background: Block, profile: RasterProfile) -> None:
    """Alpha-composite `block` over `background` in place, as needed at a feathered edge."""
    if opaque_alpha != profile.opaque_alpha:
        block.pixels[..., profile.alpha_band] = round_to_dtype(
            block.pixels[..., profile.alpha_band] * (profile.opaque_alpha / opaque_alpha), profile
        )
    if background.valid is None or background.is_empty:
        return
    is_translucent = (
        (block.pixels[..., profile.alpha_band] < profile.opaque_alpha)
        & background.valid
        & (True if block.valid is None else block.valid)
    )
    upper, lower = (pixels[is_translucent].astype(np.float64) for pixels in (block.pixels, background.pixels))
    upper_weight = upper[:, profile.alpha_band, None] / profile.opaque_alpha
    lower_weight = lower[:, profile.alpha_band, None] / profile.opaque_alpha * (1 - upper_weight)
    composite = (upper * upper_weight + lower * lower_weight) / (upper_weight + lower_weight)
    composite[:, profile.alpha_band, None] = (upper_weight + lower_weight) * profile.opaque_alpha
    block.pixels[is_translucent] = round_to_dtype(composite, profile)


def get_band_signature(profile: RasterProfile) -> tuple[object, ...]:
    """Return the properties that all sheets of a mosaic must have in common."""
    return profile.dtype, profile.nbits, profile.colour_bands, profile.alpha_band, profile.units


def find_grid_offset(grid: Georeference, profile: RasterProfile) -> Rect | None:
    """Return the raster's bounds in the pixel coordinates of `grid`, or None if it is not aligned with `grid`."""
    if (
        grid.transform is None
        or profile.georeference.transform is None
        or grid.crs != profile.georeference.crs
    ):
        return None
    to_grid = ~grid.transform @ profile.georeference.transform
    left, top = (round(edge) for edge in to_grid @ (0, 0))
    corners = ((0, 0), (profile.width, 0), (0, profile.height))
    alignment_error = max(
        np.abs(np.subtract(to_grid @ (x, y), (left + x, top + y))).max() for x, y in corners
    )
    return profile.bounds.translate(top, left) if alignment_error <= _MAX_ALIGNMENT_ERROR else None


def merge_sources(sources: Sequence[FileSource], resolution: float | None = None) -> Source:
    """Return a mosaic on the first source's pixel grid, or in its CRS at `resolution` metres per pixel."""
    first = sources[0]
    if len(sources) == 1:
        return first
    for source in sources:
        if (
            source.profile.georeference.transform is None
            or source.profile.georeference.transform.is_degenerate
        ):
            raise InputError(
                f"{source.name} is not georeferenced, so it cannot join a mosaic; "
                "run it alone, or use tsdehaze batch."
            )
        if get_band_signature(source.profile) != get_band_signature(first.profile):
            raise InputError(
                f"{source.name} differs from {first.name} in its bands, type or units, so they cannot be one "
                "mosaic; run them separately, or use tsdehaze batch."
            )
    mosaic = build_mosaic(
        f"{first.name} and {len(sources) - 1} more", sources, _select_grid(sources, resolution)
    )
    warnings = tuple(warning for source in sources for warning in source.warnings)
    has_slow_random_access, has_slow_decoder = (
        any(source.has_slow_random_access for source in sources),
        all(source.has_slow_decoder for source in sources),
    )
    return replace(
        mosaic,
        warnings=warnings,
        has_slow_random_access=has_slow_random_access,
        has_slow_decoder=has_slow_decoder,
    )


def _select_grid(sources: Sequence[FileSource], resolution: float | None) -> Georeference:
    """Prefer the grid of an input, which then needs no resampling."""
    first = sources[0].profile
    if resolution is None:
        return first.georeference
    for source in sources:
        if (
            source.profile.georeference.crs == first.georeference.crs
            and compute_ground_resolution(source.profile) == resolution
        ):
            return source.profile.georeference
    first_resolution = compute_ground_resolution(first)
    assert first_resolution is not None
    assert first.georeference.transform is not None
    return Georeference(
        first.georeference.crs, first.georeference.transform @ Affine.scale(resolution / first_resolution)
    )


def build_mosaic(name: str, rasters: Sequence[Raster], grid: Georeference | None = None) -> Mosaic:
    """Mosaic georeferenced `rasters` of one band signature on `grid` (default: that of the first)."""
    first = rasters[0].profile
    grid = grid or first.georeference
    sheets, rects = zip(*(align_to_grid(name, raster, grid) for raster in rasters), strict=True)
    extent = reduce(Rect.union, rects)
    check_size(f"The mosaic of {name}", *extent.shape)
    index = RectIndex([rect.translate(-extent.top, -extent.left) for rect in rects])
    chunks = _list_disjoint_chunks(sheets, index)
    profile = replace(first, height=extent.height, width=extent.width, jpeg_origin=None)
    if grid.transform is not None:
        georeference = Georeference(grid.crs, grid.transform @ Affine.translation(extent.left, extent.top))
        profile = replace(
            profile,
            georeference=georeference,
            tags={domain: tags for domain, tags in first.tags.items() if domain != "RPC"},
        )
    has_gaps = sum(chunk.area for chunk in chunks) < extent.area
    if (fill_value := _find_common_fill_value([sheet.profile for sheet in sheets])) is not None:
        profile = replace(profile, nodata=fill_value)
    elif len({str(sheet.profile.nodata) for sheet in sheets}) > 1:  # one sheet's nodata is valid in another
        profile = replace(profile, nodata=None, has_mask_band=first.alpha_band is None)
    elif not first.supports_nodata and (has_gaps or any(sheet.profile.supports_nodata for sheet in sheets)):
        profile = replace(profile, has_mask_band=True)
    collars = [
        find_collar(sheet) if len(index.find_intersecting(rect)) > 1 else None
        for sheet, rect in zip(sheets, index.rects, strict=True)
    ]
    return Mosaic(name, profile, sheets, index, chunks, collars)


def _find_common_fill_value(profiles: Sequence[RasterProfile]) -> float | None:
    """Return the only nodata value in `profiles`, if it was inferred: inputs without fill then have no nodata."""
    values = {profile.nodata for profile in profiles} - {None}
    return (
        values.pop() if len(values) == 1 and any(profile.is_nodata_inferred for profile in profiles) else None
    )


def align_to_grid(name: str, raster: Raster, grid: Georeference) -> tuple[Raster, Rect]:
    """Return `raster`, warped to `grid` if it is not aligned, and its bounds in the pixels of `grid`."""
    profile = raster.profile
    if profile.georeference is grid:
        return raster, profile.bounds
    if rect := find_grid_offset(grid, profile):
        return raster, rect
    if bool(grid.crs) != bool(profile.georeference.crs):
        raise InputError(f"Only some inputs of {name} have a CRS; assign one with rio edit-info --crs.")
    from tsdehaze.raster.geo.coordinates import PixelTransformer
    from tsdehaze.raster.geo.warp import WarpedRaster

    assert grid.transform is not None
    columns, rows = np.meshgrid(np.linspace(0, profile.width, 17), np.linspace(0, profile.height, 17))
    columns, rows = np.round(~grid.transform @ PixelTransformer(profile, grid.crs).to_map(columns, rows), 3)
    if not np.isfinite([columns, rows]).all():
        raise InputError(
            f"An input of {name} is outside the domain of the first one's CRS; "
            "run them separately, or use tsdehaze batch."
        )
    rect = Rect(
        math.floor(rows.min()), math.floor(columns.min()), math.ceil(rows.max()), math.ceil(columns.max())
    )
    check_size(f"The mosaic of {name}", *rect.shape)
    transform = grid.transform @ Affine.translation(rect.left, rect.top)
    return WarpedRaster(raster, grid.crs, transform, *rect.shape), rect


def _list_disjoint_chunks(sheets: Sequence[Raster], index: RectIndex) -> list[Rect]:
    """Return the chunks of each sheet, minus the bounds of later sheets."""
    chunks = []
    for sheet_index, (sheet, bounds) in enumerate(zip(sheets, index.rects, strict=True)):
        sheet_chunks = (
            sheet.list_chunks()
            if isinstance(sheet, FileSource)
            else sheet.profile.bounds.split_on_grid(sheet.profile.region_size)
        )
        parts = [chunk.translate(bounds.top, bounds.left) for chunk in sheet_chunks]
        for other_index in index.find_intersecting(bounds):
            if other_index > sheet_index:
                parts = [rest for part in parts for rest in part.subtract(index.rects[other_index])]
        chunks += parts
    return chunks
