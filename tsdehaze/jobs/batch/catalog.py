"""Cataloguing each input for planning: its extent, its grid signature and its fingerprint."""

import html
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from affine import Affine

from tsdehaze.core.object_storage import convert_to_gdal_path, is_object_url, map_requests
from tsdehaze.core.rect import Rect
from tsdehaze.core.redaction import redact_path
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.discovery import Entry
from tsdehaze.jobs.batch.failures import Failure
from tsdehaze.jobs.batch.signatures import (
    FileSignatures,
    compute_signatures,
)
from tsdehaze.jobs.batch.tiff_header import read_header
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.pipeline.provenance import SETTINGS_TAG
from tsdehaze.raster.geo.global_grid import compute_ground_resolution, get_global_extent, get_global_offset
from tsdehaze.raster.io.header import check_size, check_transform
from tsdehaze.raster.io.sidecars import SidecarIndex
from tsdehaze.raster.mosaic import get_band_signature
from tsdehaze.raster.products.identification import Product, identify_product
from tsdehaze.raster.products.registry import find_reader
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.settings.job import Settings

_WIDTH, _HEIGHT, _BITS, _PIXEL_SCALE, _TIE_POINT, _GDAL_METADATA = 256, 257, 258, 33550, 33922, 42112
_DESCRIPTION, _GEO_KEYS, _GDAL_NODATA = 270, 34735, 42113
# Sample format and interpretation, pixel size, CRS and nodata.
_SIGNATURE_TAGS = (_BITS, 262, 277, 338, 339, _PIXEL_SCALE, _GEO_KEYS, 34736, 34737, _GDAL_NODATA)
_REQUIRED_TAGS = frozenset((_WIDTH, _HEIGHT, _BITS, _PIXEL_SCALE, _TIE_POINT, _GEO_KEYS))
_TAGS = _REQUIRED_TAGS | {_DESCRIPTION, _GDAL_METADATA, *_SIGNATURE_TAGS}


@dataclass(frozen=True)
class GridSignature:
    """The properties that many sheets share. `profile` is that of one of them."""

    profile: RasterProfile
    grid_key: str | None  # equal for sheets that may be neighbours; None without a georeference
    radiometry_key: str  # equal for sheets that share a value range

    @classmethod
    def from_profile(cls, profile: RasterProfile) -> "GridSignature":
        transform, resolution = profile.georeference.transform, compute_ground_resolution(profile)
        grid_key = None
        if transform is not None and not transform.is_degenerate:
            pixel_size = math.sqrt(abs(transform.determinant))
            shape = [
                round(term / pixel_size, 6) + 0.0
                for term in (transform.a, transform.b, transform.d, transform.e)
            ]
            crs = profile.georeference.crs and profile.georeference.crs.to_dict()
            grid_key = compute_fingerprint(crs, f"{pixel_size:.6g}", shape, get_band_signature(profile))
        octave = resolution and round(math.log2(resolution))
        return cls(
            replace(profile, tags={}), grid_key, compute_fingerprint(get_band_signature(profile), octave)
        )

    def create_profile(self, global_rect: Rect) -> RasterProfile:
        """Return the profile of a raster with this signature that covers `global_rect`."""
        transform, extent = self.profile.georeference.transform, get_global_extent(self.profile)
        translated = transform and transform @ Affine.translation(
            global_rect.left - extent.left, global_rect.top - extent.top
        )
        georeference = replace(self.profile.georeference, transform=translated)
        return replace(
            self.profile, height=global_rect.height, width=global_rect.width, georeference=georeference
        )


class InputFile(NamedTuple):
    path: str
    stem: str
    grid_signature: GridSignature
    global_rect: Rect
    fingerprint: str  # of its name and content, once `fingerprint_sheets` has set it
    signatures: FileSignatures = ()  # of every file that it is read from

    @property
    def origin(self) -> str:
        """A fingerprint of the path within the archive."""
        return compute_fingerprint("relative", self.stem.replace(os.sep, "/"))

    @property
    def path_origin(self) -> str:
        """The `origin` that release 0.1.0 stored: a fingerprint of the absolute path."""
        return compute_fingerprint(os.path.splitext(redact_path(self.path))[0])  # noqa: PTH122


class FailedInput(NamedTuple):
    path: str
    stem: str
    failure: Failure


type _SignatureCache = dict[object, tuple[GridSignature, tuple[float, float]]]


def create_catalog(settings: Settings, entries: Sequence[Entry]) -> list[InputFile | FailedInput]:
    """Open one GeoTIFF per header signature with GDAL. For the others, read only the size and tie point."""
    cache: _SignatureCache = {}
    sidecars = SidecarIndex()

    def catalogue_entry(entry: Entry) -> InputFile | FailedInput:
        try:
            return _create_input_file(entry, settings, cache, sidecars)
        except Exception as error:
            return FailedInput(*entry, Failure.from_exception(entry.path, error))

    if not (entries and is_object_url(entries[-1].path)):
        return list(map(catalogue_entry, entries))
    # The first entry fills the caches.
    return [catalogue_entry(entries[0]), *map_requests(catalogue_entry, entries[1:])]


def _create_input_file(
    entry: Entry, settings: Settings, cache: _SignatureCache, sidecars: SidecarIndex
) -> InputFile:
    files = sidecars.add_sidecars([entry.path])
    has_overrides = any(file.lower().endswith((".aux.xml", ".aux", ".msk")) for file in files)
    header = None if has_overrides or find_reader(entry.path) else _parse_geotiff_header(entry.path)
    if header and header.signature in cache:
        grid_signature, (east, north) = cache[header.signature]
        check_size(entry.path, *header.shape)
        cached_transform = grid_signature.profile.georeference.transform
        assert cached_transform is not None
        transform = Affine.translation(header.corner[0] - east, header.corner[1] - north) @ cached_transform
        check_transform(entry.path, transform)
        global_rect = Rect.from_size(*header.shape, *get_global_offset(transform))
    else:
        source = open_input(entry.path, settings)
        grid_signature, global_rect = (
            GridSignature.from_profile(source.profile),
            get_global_extent(source.profile),
        )
        if not header:
            files = sidecars.add_sidecars([entry.path, *source.files])
        elif grid_signature.grid_key:
            cache[header.signature] = grid_signature, header.corner
    if is_object_url(entry.path):  # GDAL lists each object under its own name for it
        files = list(
            dict.fromkeys(convert_to_gdal_path(file) if is_object_url(file) else file for file in files)
        )
    return InputFile(*entry, grid_signature, global_rect, "", compute_signatures(files))


class _GeotiffHeader(NamedTuple):
    signature: object
    shape: tuple[int, int]
    corner: tuple[float, float]


def _parse_geotiff_header(path: str) -> _GeotiffHeader | None:
    """Return None unless `path` is a north-up GeoTIFF whose header determines its `GridSignature`."""
    header = read_header(path, _TAGS)
    # Without GeoKeys, a .prj sidecar may supply the CRS.
    if not header or not header.values.keys() >= _REQUIRED_TAGS:
        return None
    tags = header.values
    tie_point, shape = tags[_TIE_POINT], (tags[_HEIGHT][0], tags[_WIDTH][0])
    if len(tie_point) != 6 or any(tie_point[:2]) or not all(map(math.isfinite, tie_point)) or not all(shape):
        return None
    metadata, description = (tags.get(code, (b"",))[0] for code in (_GDAL_METADATA, _DESCRIPTION))
    product = Product()
    if max(tags[_BITS], default=0) > 8:
        items = re.sub(r'<Item name="([^"]*)"[^>]*>', r"\1=", metadata.decode(errors="replace"))
        text = html.unescape(html.unescape(items))  # GDAL escapes item values twice
        product = identify_product(path, {"items": text, "description": description.decode(errors="replace")})
        # Only the pixel values show whether a product's offset has already been subtracted.
        if product.calibration or SETTINGS_TAG in text:
            return None
    # Keep band names, scales and offsets, but not the statistics and dates that differ for each file.
    band_metadata = [line for line in metadata.splitlines() if b"role=" in line]
    return _GeotiffHeader((*map(tags.get, _SIGNATURE_TAGS), *band_metadata, product), shape, tie_point[3:5])
