"""Opens any GDAL dataset as a raster."""

import json
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Protocol

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.bands import BandOrderError, BandSelection, select_colour_bands
from tsdehaze.raster.encoding import check_band_order, infer_encoding, read_sample
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.io.alpha import detect_alpha_band, has_associated_alpha, unpremultiply_colour
from tsdehaze.raster.io.dataset_pool import acquire_dataset
from tsdehaze.raster.io.deflate_tiles import (
    TileLayout,
    find_tile_layout,
    iter_compressed_tiles,
    read_deflate_tiles,
)
from tsdehaze.raster.io.header import check_limits, find_mask_bands, read_prj_sidecar, read_profile
from tsdehaze.raster.io.orientation import IDENTITY, ORIENTATION_KEY, Orientation, read_orientation
from tsdehaze.raster.io.palette import apply_palette, read_palette
from tsdehaze.raster.io.storage_layout import list_dataset_files, read_storage_layout
from tsdehaze.raster.pixel_ops import compute_valid_mask
from tsdehaze.raster.products.identification import Product, identify_product
from tsdehaze.raster.profile import Block, Calibration, JpegOrigin, Raster, RasterProfile

RASTER_SUFFIXES = frozenset(".tif .tiff .gtiff .vrt .jp2 .j2k .png .jpg .jpeg .webp .img .ntf .nitf".split())  # noqa: SIM905
REFLECTANCE_UNIT = "reflectance"  # of a band whose scale and offset are complete
_SLOW_CODECS = ("JPEG", "WEBP", "LZMA", "LZW")


class Source(Raster, Protocol):
    """A raster that also describes the cheapest way to read all of it."""

    @property
    def name(self) -> str: ...

    @property
    def warnings(self) -> tuple[str, ...]:
        """The assumptions made when the source was opened."""

    @property
    def has_slow_random_access(self) -> bool:
        """Whether reading square regions is so slow that a decoded copy is preferable."""

    @property
    def has_slow_decoder(self) -> bool:
        """Whether decoding takes longer than writing the pixels to disk and reading them back."""
        ...

    def list_chunks(self) -> list[Rect]:
        """Return rectangles that cover every valid pixel once, and decode each stored block about once."""


@dataclass(frozen=True)
class FileSource:
    name: str
    profile: RasterProfile
    files: tuple[str, ...]  # sidecars and a VRT's sources included
    block_shape: tuple[int, int]
    has_slow_random_access: bool
    warnings: tuple[str, ...] = ()
    mask_bands: tuple[int, ...] = ()
    has_overviews: bool = False
    has_slow_decoder: bool = False
    palette: np.ndarray | None = field(default=None, compare=False)
    token: str = field(default_factory=lambda: secrets.token_hex(8), compare=False)
    orientation: Orientation = IDENTITY
    is_min_white: bool = False
    is_premultiplied: bool = False

    def list_chunks(self) -> list[Rect]:
        region_size = self.profile.region_size
        bounds = Rect.from_size(*self.orientation.orient_shape(self.profile.bounds.shape))
        height, width = self.block_shape
        if width < bounds.width or width <= region_size:
            stored = bounds.split_on_grid(
                _floor_to_multiple(region_size, height), _floor_to_multiple(region_size, width)
            )
        else:
            stored = bounds.split_on_grid(
                _floor_to_multiple(max(region_size * region_size // width, 1), height), width
            )
        return [self.orientation.to_displayed_rect(rect, bounds.shape) for rect in stored]

    def read(self, rect: Rect) -> Block:
        return self._read_window(rect, rect.shape)

    def read_stored_tiles(self, rect: Rect, layout: TileLayout) -> dict[Rect, bytes]:
        is_converted = self.orientation != IDENTITY or self.is_min_white or self.is_premultiplied
        # A subclass reads other pixels than those of the file `name`.
        if (
            is_converted
            or self.palette is not None
            or type(self) is not FileSource
            or not Path(self.name).is_file()
        ):
            return {}
        with acquire_dataset(self.name, self.token) as dataset:
            is_same_layout = find_tile_layout(dataset) == layout
            return dict(iter_compressed_tiles(dataset, rect, layout)) if is_same_layout else {}

    def read_decimated(self, factor: int) -> Block:
        """Read every `factor`-th pixel of the raster. Uses overviews, which may be stale or lossy."""
        return self._read_window(self.profile.bounds, self.profile.bounds.scale_down(factor).shape)

    def _read_window(self, rect: Rect, shape: tuple[int, int]) -> Block:
        rect = self.orientation.to_stored_rect(rect, self.profile.bounds.shape)
        window, shape = (
            Window(rect.left, rect.top, rect.width, rect.height),
            self.orientation.orient_shape(shape),
        )
        with acquire_dataset(self.name, self.token) as dataset:
            pixels = np.empty((*shape, dataset.count), dataset.dtypes[0])
            if shape != rect.shape or not read_deflate_tiles(dataset, rect, pixels):
                dataset.read(window=window, out=pixels.transpose(2, 0, 1))
            masks = [dataset.read_masks(band, window=window, out_shape=shape) for band in self.mask_bands]
        if self.palette is not None:
            pixels = apply_palette(pixels, self.palette)
        if self.orientation != IDENTITY:
            pixels, *masks = map(self.orientation.orient_array, (pixels, *masks))
        if self.is_premultiplied:
            unpremultiply_colour(pixels, self.profile)
        if self.is_min_white:
            pixels[..., 0] = _get_inversion_sum(self.profile) - pixels[..., 0]
        return Block(
            pixels, compute_valid_mask(pixels, self.profile, reduce(np.maximum, masks) if masks else None)
        )


def open_source(
    name: str | os.PathLike[str],
    *,
    bands: Sequence[int] | None = None,
    nodata: float | None = None,
    is_imagery: bool = True,
) -> FileSource:
    """`bands` (from 1) and `nodata` override the file's metadata.

    With `is_imagery=False`, as for a mask, values are read as stored and no band order is refused.
    """
    # The path is made absolute, because cluster workers have different working directories.
    name = str(Path(name).absolute()) if os.path.lexists(name) else os.fspath(name)
    token = secrets.token_hex(8)
    with acquire_dataset(name, token) as dataset:
        check_limits(name, dataset)
        profile = read_profile(dataset)
        masks = find_mask_bands(dataset)
        palette, warnings = None, []
        if [band.color_interpretation for band in profile.bands] in (["palette"], ["palette", "alpha"]):
            palette, profile = read_palette(dataset, profile)
        needs_sample = is_imagery and np.dtype(profile.dtype).itemsize > 1
        product = identify_product(name, _collect_tags(profile)) if needs_sample else Product()
        recorded_bands, recorded_calibration = (
            _get_recorded_settings(profile) if needs_sample else (None, None)
        )
        try:
            colour = select_colour_bands(
                name,
                profile.bands,
                profile.dtype,
                bands or recorded_bands,
                product.get_rgb_indices(len(profile.bands)),
            )
        except BandOrderError:
            if is_imagery:
                raise
            colour = BandSelection((0,))
        if colour.assumed_convention:
            numbers = ",".join(str(band + 1) for band in colour.bands)
            warnings.append(
                f"{name} does not say which of its {len(profile.bands)} bands are red, green and blue, so "
                f"{numbers} is taken ({colour.assumed_convention}); --bands sets another order."
            )
        profile = _resolve_nodata(
            name, replace(profile, colour_bands=colour.bands, has_mask_band=bool(masks)), nodata
        )
        first_band = profile.bands[colour.bands[0]]
        if not first_band.offset and (first_band.unit != REFLECTANCE_UNIT or first_band.scale == 1):
            profile = replace(profile, calibration=product.calibration or recorded_calibration)
        if palette is None:
            profile = detect_alpha_band(name, dataset, profile, warnings)
        files = list_dataset_files(name, dataset)
        raster_paths = [file for file in files if Path(file).suffix.lower() in RASTER_SUFFIXES]
        block_shape, has_slow_random_access = read_storage_layout(dataset, profile, raster_paths)
        structure = dataset.tags(ns="IMAGE_STRUCTURE")
        source = FileSource(
            name,
            profile,
            tuple(dict.fromkeys((*files, *product.sidecars))),
            block_shape,
            has_slow_random_access,
            tuple(warnings),
            masks,
            bool(dataset.overviews(1)),
            structure.get("COMPRESSION", "").endswith(_SLOW_CODECS),
            palette,
            token,
            is_premultiplied=profile.alpha_band is not None and has_associated_alpha(dataset),
        )
        source = _apply_georeference_or_orientation(source, dataset)
        if (
            dataset.driver == "JPEG"
            and Path(name).is_file()
            and structure.get("SOURCE_COLOR_SPACE") not in ("CMYK", "YCbCrK")
        ):
            origin = JpegOrigin(name, source.orientation)
            source = replace(source, profile=replace(source.profile, jpeg_origin=origin))
    if is_imagery and palette is None and structure.get("MINISWHITE") == "YES":
        source = _apply_min_is_white(source)
    if needs_sample:
        profile, sample = infer_encoding(
            source.profile,
            read_sample(source, 3 if has_slow_random_access else 5),
            detect_fill=nodata is None,
            resolution=compute_ground_resolution(source.profile),
        )
        if colour.is_unverified:
            check_band_order(name, profile, sample)
        source = replace(source, profile=profile)
    return source


def _resolve_nodata(name: str, profile: RasterProfile, nodata: float | None) -> RasterProfile:
    if nodata is None:
        return (
            profile
            if profile.nodata is None or profile.can_represent(profile.nodata)
            else replace(profile, nodata=None)
        )
    if not profile.can_represent(nodata):
        raise InputError(f"{name} is {profile.dtype} and cannot hold {nodata:g}; change --nodata.")
    return replace(profile, nodata=nodata)


def _collect_tags(profile: RasterProfile) -> dict[str, str]:
    """The tags of the dataset and of its first bands."""
    groups = (profile.tags.get("", {}), *(band.tags for band in profile.bands[:4]))
    return {key: value for tags in groups for key, value in tags.items() if not key.startswith("TSDEHAZE_")}


def _get_recorded_settings(profile: RasterProfile) -> tuple[list[int] | None, Calibration | None]:
    """The bands and the black level with which tsdehaze wrote this file, if it did."""
    with suppress(KeyError, ValueError, TypeError, AttributeError, IndexError):
        settings = json.loads(profile.tags[""]["TSDEHAZE_SETTINGS"])
        bands, black_level = list(map(int, settings["bands"].split(","))), float(settings["range"][0])
        # Tags survive the extraction of bands by other tools.
        is_applicable = len(profile.bands) > 3 and max(bands) <= len(profile.bands)
        return bands if is_applicable else None, Calibration(1, black_level) if black_level > 0 else None
    return None, None


def _apply_georeference_or_orientation(source: FileSource, dataset: DatasetReader) -> FileSource:
    """Apply a .prj sidecar or the orientation tag. Georeferencing refers to the stored grid, so it overrides
    orientation.
    """
    profile, georeference = source.profile, source.profile.georeference
    if (
        georeference.transform is not None
        and not georeference.crs
        and (sidecar := read_prj_sidecar(source.name))
    ):
        profile = replace(profile, georeference=replace(georeference, crs=sidecar[0]))
        return replace(source, profile=profile, files=tuple(dict.fromkeys((*source.files, sidecar[1]))))
    if georeference.transform is not None or georeference.gcps or "RPC" in profile.tags:
        return source
    if (orientation := read_orientation(dataset)) == IDENTITY:
        return source
    height, width = orientation.orient_shape(profile.bounds.shape)
    tags = {
        domain: {key: value for key, value in items.items() if key != ORIENTATION_KEY}
        for domain, items in profile.tags.items()
    }
    profile = replace(profile, height=height, width=width, tags=tags)
    return replace(source, profile=profile, orientation=orientation)


def _apply_min_is_white(source: FileSource) -> FileSource:
    """Present the source as min-is-black, the only convention that the outputs and the network support."""
    profile = source.profile
    nodata = None if profile.nodata is None else _get_inversion_sum(profile) - profile.nodata
    bands = (replace(profile.bands[0], color_interpretation="gray"), *profile.bands[1:])
    return replace(source, profile=replace(profile, bands=bands, nodata=nodata), is_min_white=True)


def _get_inversion_sum(profile: RasterProfile) -> float:
    """The sum of a min-is-white value and its min-is-black equivalent."""
    return 1 if np.dtype(profile.dtype).kind == "f" else sum(profile.limits)


def _floor_to_multiple(limit: int, unit: int) -> int:
    return limit // unit * unit or limit
