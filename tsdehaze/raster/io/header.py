"""Reads a dataset's profile and checks it against the input limits."""

from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import MaskFlags
from rasterio.errors import CRSError
from rasterio.io import DatasetReader

from tsdehaze.core.errors import InputError
from tsdehaze.raster.profile import XMP, Band, Georeference, RasterProfile

MAX_SIDE_LENGTH = 2**24
MAX_PIXELS = 2**41
MAX_BANDS = 512
MAX_BLOCK_BYTES = 2**31  # GDAL decodes a stored tile or strip in one buffer

# These domains describe the file's storage, not its content.
_FILE_DOMAINS = {"IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "rio_creation_kwds", "rio_overview"}


def check_size(name: str, height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE_LENGTH or height * width > MAX_PIXELS:
        raise InputError(
            f"{name} is {width:,} x {height:,} px, past the limits of {MAX_SIDE_LENGTH:,} px a side and "
            f"{MAX_PIXELS:,} px in all; use tsdehaze batch on smaller sheets."
        )


def check_transform(name: str, transform: Affine) -> None:
    terms = [*transform, *(() if transform.is_degenerate else ~transform)]
    if not all(abs(term) < 2**50 for term in terms):  # also rejects NaN
        raise InputError(
            f"{name} has an impossible position or pixel size; correct it with rio edit-info --transform."
        )


def check_limits(name: str, dataset: DatasetReader) -> None:
    if not dataset.count:
        subdatasets = dataset.subdatasets
        remedy = f"name one of its subdatasets, such as {subdatasets[0]}" if subdatasets else "give a raster"
        raise InputError(f"{name} has no bands; {remedy}.")
    if len(pages := dataset.subdatasets) > 1:
        descriptions = dataset.tags(ns="SUBDATASETS")
        listing = "; ".join(
            descriptions.get(f"SUBDATASET_{index + 1}_DESC", page) for index, page in enumerate(pages[:8])
        )
        raise InputError(
            f"{name} has {len(pages)} pages: {listing}; select one by giving {pages[0]} or {pages[1]} as the input."
        )
    check_size(name, *dataset.shape)
    check_transform(name, dataset.transform)
    if dataset.count > MAX_BANDS:
        raise InputError(
            f"{name} has {dataset.count:,} bands, past the limit of {MAX_BANDS}; "
            "select the ones to keep with gdal_translate -b."
        )
    types = set(dataset.dtypes)
    if len(types) > 1 or dataset.dtypes[0].startswith("complex"):
        raise InputError(
            f"{name} has bands of type {' and '.join(sorted(types))}, not of one real type; "
            "convert it with gdal_translate -ot."
        )
    height, width = dataset.block_shapes[0]
    if height * width * dataset.count * np.dtype(dataset.dtypes[0]).itemsize > MAX_BLOCK_BYTES:
        raise InputError(
            f"{name} is stored in blocks of {width:,} x {height:,} px, past the limit of 2 GiB a block; "
            "rewrite it with gdal_translate -co TILED=YES."
        )


def read_profile(dataset: DatasetReader) -> RasterProfile:
    bands = tuple(
        Band(interpretation.name, description, scale, offset, unit, _drop_statistics(dataset.tags(number)))
        for number, interpretation, description, scale, offset, unit in zip(
            dataset.indexes,
            dataset.colorinterp,
            dataset.descriptions,
            dataset.scales,
            dataset.offsets,
            dataset.units,
            strict=True,
        )
    )
    gcps, gcp_crs = dataset.gcps
    transform = None if dataset.transform.is_identity and not dataset.crs else dataset.transform
    domains = {"", "COLOR_PROFILE", *dataset.tag_namespaces()} - _FILE_DOMAINS
    # XMP is the only document domain that GeoTIFF can store.
    domains = {domain for domain in domains if domain == XMP or not domain.startswith(("xml:", "json:"))}
    tags = {domain: items for domain in sorted(domains) if (items := dataset.tags(ns=domain or None))}
    tags.get("", {}).pop("NODATA_VALUES", None)  # it becomes a mask, since a valid pixel may come to match it
    dtype = dataset.dtypes[0]
    nbits = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0)) if dtype.startswith("uint") else 0
    georeference = Georeference(dataset.crs, transform, tuple(gcps), gcp_crs)
    return RasterProfile(
        dataset.height,
        dataset.width,
        dtype,
        bands,
        (0,),
        nodata=None if _has_per_band_nodata(dataset) else dataset.nodata,
        nbits=nbits or None,
        georeference=georeference,
        tags=tags,
    )


def read_prj_sidecar(name: str) -> tuple[CRS, str] | None:
    """The CRS in the .prj file beside `name`, which GDAL ignores for most image formats, and that file's path."""
    image = Path(name)
    for path in (
        image.with_name(stem + suffix) for stem in (image.stem, image.name) for suffix in (".prj", ".PRJ")
    ):
        if path.is_file():
            try:
                text = path.read_text("utf-8-sig", "replace").strip()
                crs = CRS.from_string(text) if text.upper().startswith(("+", "EPSG:")) else CRS.from_wkt(text)
            except (OSError, CRSError) as error:
                raise InputError(
                    f"{path} is not a readable CRS ({error}); replace it with WKT, or remove it."
                ) from error
            code = crs.to_epsg(confidence_threshold=90)  # Esri WKT has no authority code
            return CRS.from_epsg(code) if code else crs, str(path)
    return None


def _drop_statistics(tags: dict[str, str]) -> dict[str, str]:
    """Drop band statistics, which viewers would use to stretch the dehazed pixels."""
    return {key: value for key, value in tags.items() if not key.startswith("STATISTICS_")}


def find_mask_bands(dataset: DatasetReader) -> tuple[int, ...]:
    """Return the 1-based bands whose masks add to alpha and nodata. A pixel is valid if any mask says so."""
    if _has_per_band_nodata(dataset):
        return dataset.indexes
    return (1,) if dataset.mask_flag_enums[0] == [MaskFlags.per_dataset] else ()


def _has_per_band_nodata(dataset: DatasetReader) -> bool:
    values = {str(value) for value in dataset.nodatavals if value is not None}
    return len(values) > 1 or {MaskFlags.per_dataset, MaskFlags.nodata} <= set(dataset.mask_flag_enums[0])
