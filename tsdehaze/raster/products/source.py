"""A product as a raster. Calibrated bands become uint16 reflectance x 10,000, so that all products can be mosaicked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import cv2
import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.bands import RGB, select_colour_bands
from tsdehaze.raster.io.archives import is_existing_file
from tsdehaze.raster.io.source import REFLECTANCE_UNIT, FileSource, open_source
from tsdehaze.raster.mosaic import find_grid_offset
from tsdehaze.raster.products.definition import Product, ProductBand
from tsdehaze.raster.profile import Band, Block, ProductInfo, Raster, RasterProfile

_REFLECTANCE_SCALE = 1e-4


@dataclass(frozen=True)
class BandStackSource(FileSource):
    """Bands of the datasets in `parts`, which share one grid. A pixel must be valid in all of them."""

    parts: tuple[FileSource, ...] = ()
    stacked_bands: tuple[ProductBand, ...] = ()
    fill_value: float | None = None  # of the stored values
    has_band_fill: bool = False  # whether `fill_value` in one colour band makes a pixel invalid

    def _read_window(self, rect: Rect, shape: tuple[int, int]) -> Block:
        blocks = {part.name: part._read_window(rect, shape) for part in self.parts}
        planes = [
            np.ascontiguousarray(blocks[band.path].pixels[..., band.band_index])
            for band in self.stacked_bands
        ]
        masks = [block.valid for block in blocks.values() if block.valid is not None]
        if self.fill_value is not None:
            has_data = [planes[index] != self.fill_value for index in self.profile.colour_bands]
            masks += has_data if self.has_band_fill else [np.logical_or.reduce(has_data)]
        pixels = np.dstack([_convert_plane(*pair) for pair in zip(planes, self.stacked_bands, strict=True)])
        if not masks or (valid := np.logical_and.reduce(masks)).all():
            return Block(pixels)
        if self.profile.nodata is not None:
            pixels[~valid] = self.profile.nodata
        return Block(pixels, valid)


def _convert_plane(plane: np.ndarray, band: ProductBand) -> np.ndarray:
    """Reflectance at or below zero becomes 1, because 0 is nodata."""
    if band.scale is None:
        return plane
    gain, offset = band.scale / _REFLECTANCE_SCALE, band.offset / _REFLECTANCE_SCALE
    return np.maximum(cv2.addWeighted(plane, gain, plane, 0, offset, dtype=cv2.CV_16U), 1)


@dataclass(frozen=True)
class _CloudFlags:
    profile: RasterProfile
    source: Raster
    is_cloud: Callable[[np.ndarray], np.ndarray]

    def read(self, rect: Rect) -> Block:
        return Block(self.is_cloud(self.source.read(rect).pixels)[..., None] * np.uint8(255))


def stack_bands(
    name: str, parts: Sequence[FileSource], bands: Sequence[ProductBand], profile: RasterProfile
) -> BandStackSource:
    """`profile` is the stack's. Raises InputError unless `parts` have one grid and one type."""
    first = parts[0]
    for part in parts[1:]:
        if not has_same_grid(first.profile, part.profile) or part.profile.dtype != first.profile.dtype:
            raise InputError(
                f"{part.name} differs from {first.name} in its grid or type; download both again."
            )
    values = {field.name: getattr(first, field.name) for field in fields(FileSource)}
    values |= {
        "name": name,
        "profile": profile,
        "files": tuple(dict.fromkeys(file for part in parts for file in part.files)),
    }
    return BandStackSource(**values, parts=tuple(parts), stacked_bands=tuple(bands))


def has_same_grid(first: RasterProfile, second: RasterProfile) -> bool:
    if first.georeference.transform is None and second.georeference.transform is None:
        return first.bounds == second.bounds
    return find_grid_offset(first.georeference, second) == first.bounds


def open_product(
    name: str, metadata_path: str, product: Product, band_numbers: Sequence[int] | None, nodata: float | None
) -> FileSource:
    """`name` is what the user gave. `nodata` overrides the product's fill value, which is 0."""
    paths = list(dict.fromkeys(band.path for band in product.bands))
    if missing := next((path for path in (*paths, *product.extra_files) if not is_existing_file(path)), None):
        raise InputError(f"{name} is incomplete, because {missing} is missing; download that file too.")
    parts = [open_source(path, is_imagery=False) for path in paths]
    stored = parts[0].profile
    if max(band.band_index for band in product.bands) >= len(stored.bands):
        raise InputError(f"{parts[0].name} has fewer bands than its metadata describes; download it again.")
    if band_numbers and len(product.bands) <= 3:
        raise InputError(f"The metadata of {name} selects its red, green and blue bands; omit --bands.")
    # An alpha tag on near infrared, and a nodata value in other bands, must not invalidate pixels.
    parts = [
        replace(
            part,
            name=path,
            profile=replace(
                part.profile,
                alpha_band=None,
                colour_bands=tuple(
                    band.band_index
                    for band in map(product.bands.__getitem__, product.colour_bands)
                    if band.path == path
                ),
            ),
        )
        for path, part in zip(paths, parts, strict=True)
    ]
    is_calibrated = product.bands[0].scale is not None
    colours = (
        dict(zip(product.colour_bands, RGB, strict=True)) if len(product.colour_bands) == 3 else {0: "gray"}
    )
    bands = tuple(
        Band(colours.get(index, "undefined"), colours.get(index, stored.bands[band.band_index].description))
        for index, band in enumerate(product.bands)
    )
    if is_calibrated:
        bands = tuple(replace(band, scale=_REFLECTANCE_SCALE, unit=REFLECTANCE_UNIT) for band in bands)
    profile = RasterProfile(
        *stored.bounds.shape,
        "uint16" if is_calibrated else stored.dtype,
        bands,
        select_colour_bands(name, bands, "uint16", band_numbers).bands
        if band_numbers
        else product.colour_bands,
        nodata=0,
        nbits=None if is_calibrated else stored.nbits,
        georeference=stored.georeference,
        tags={domain: tags for domain, tags in stored.tags.items() if domain in ("", "RPC")},
    )
    flags, mask_files = None, list[str]()
    if product.cloud_mask:
        mask = open_source(product.cloud_mask.path, is_imagery=False)
        flags_profile = RasterProfile(
            *mask.profile.bounds.shape, "uint8", (Band(),), (0,), georeference=mask.profile.georeference
        )
        flags, mask_files = _CloudFlags(flags_profile, mask, product.cloud_mask.is_cloud), list(mask.files)
    source = stack_bands(
        name, parts, product.bands, replace(profile, product=ProductInfo(product.description, flags))
    )
    is_jp2 = any(file.lower().endswith(".jp2") for file in product.extra_files)
    return replace(
        source,
        files=tuple(dict.fromkeys((metadata_path, *source.files, *product.extra_files, *mask_files))),
        has_slow_random_access=source.has_slow_random_access or is_jp2,
        warnings=(),
        fill_value=0 if nodata is None else nodata,
        has_band_fill=product.has_band_fill,
    )
