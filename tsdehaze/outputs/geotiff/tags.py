"""The TIFF tags of a raster profile, taken from an empty file that GDAL writes for it."""

import io
from pathlib import Path
from typing import NamedTuple

import rasterio
import tifffile
from rasterio.crs import CRS
from rasterio.enums import ColorInterp
from rasterio.io import DatasetWriter

from tsdehaze.outputs.geotiff.codec import TileCodec
from tsdehaze.raster.profile import XMP, RasterProfile, Tags

_XMP_TAG, _BYTE = 700, 1


class Tag(NamedTuple):
    type: int
    length: int  # in values
    data: bytes  # little-endian


class TiffMetadata(NamedTuple):
    tags: dict[int, Tag]
    sidecar: bytes | None  # an .aux.xml file with what GeoTIFF cannot store, such as a rare CRS


def build_tags(raster_profile: RasterProfile, codec: TileCodec, directory: Path) -> TiffMetadata:
    template, sidecar = directory / "template.tif", directory / "template.tif.aux.xml"
    template.unlink(missing_ok=True)
    sidecar.unlink(missing_ok=True)
    profile = codec.get_gdal_profile() | {"SPARSE_OK": "YES", "nodata": raster_profile.nodata}
    profile |= {"crs": raster_profile.georeference.crs, "transform": raster_profile.georeference.transform}
    with rasterio.Env(GDAL_PAM_ENABLED="YES"), rasterio.open(template, "w", **profile) as dataset:
        _write_metadata(dataset, raster_profile)
    content = template.read_bytes()
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        tags = {
            tag.code: Tag(int(tag.dtype), tag.count, content[tag.valueoffset :][: tag.valuebytecount])
            for tag in tiff.pages.first.tags.values()
        }
    if XMP in raster_profile.tags:
        document = raster_profile.tags[XMP][XMP].encode()
        tags[_XMP_TAG] = Tag(_BYTE, len(document), document)
    return TiffMetadata(tags, sidecar.read_bytes() if sidecar.exists() else None)


def _write_metadata(dataset: DatasetWriter, profile: RasterProfile) -> None:
    if profile.georeference.gcps and profile.georeference.transform is None:  # GeoTIFF holds one or the other
        dataset.gcps = (list(profile.georeference.gcps), profile.georeference.gcp_crs or CRS())
    dataset.colorinterp = [ColorInterp[band.color_interpretation] for band in profile.bands]
    if any(band.scale != 1 or band.offset for band in profile.bands):
        dataset.scales = [band.scale for band in profile.bands]
        dataset.offsets = [band.offset for band in profile.bands]
    for band_number, band in enumerate(profile.bands, 1):
        if band.description:
            dataset.set_band_description(band_number, band.description)
        if band.unit:
            dataset.set_band_unit(band_number, band.unit)
        dataset.update_tags(band_number, **_escape_keywords(band.tags))
    for domain, tags in profile.tags.items():
        if domain != XMP:
            dataset.update_tags(ns=domain or None, **_escape_keywords(tags))


def _escape_keywords(tags: Tags) -> dict[str, str]:
    """Upper-case the keys that collide with parameters of `update_tags`; GDAL's keys ignore case."""
    return {key.upper() if key in ("ns", "bidx") else key: value for key, value in tags.items()}
