"""Transformation between pixel coordinates and any CRS."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from rasterio.transform import GCPTransformer

from tsdehaze.core.errors import InputError
from tsdehaze.raster.profile import RasterProfile

if TYPE_CHECKING:
    from affine import Affine
    from pyproj import Transformer
    from rasterio.crs import CRS

type Points = tuple[np.ndarray, np.ndarray]
_CYLINDRICAL = ("Mercator", "Popular Visualisation", "Equidistant Cylindrical", "Miller")


def get_source_crs(profile: RasterProfile) -> CRS:
    """Return the CRS of the raster's affine transform or of its GCPs."""
    georeference = profile.georeference
    if georeference.crs and georeference.transform is not None and not georeference.transform.is_degenerate:
        return georeference.crs
    if georeference.gcp_crs and len(georeference.gcps) >= 3:
        return georeference.gcp_crs
    if profile.tags.get("RPC"):
        raise InputError(
            "The input is georeferenced only by RPCs, which need a terrain model; "
            "orthorectify it first, as with `gdalwarp -rpc -to RPC_DEM=dem.tif`."
        )
    raise InputError(
        "The input is not georeferenced: it lacks a CRS or an invertible transform; "
        "set both with `rio edit-info`, or write a plain GeoTIFF."
    )


class PixelTransformer:
    """Pixel coordinates start at the raster's outer corner. A point that cannot be transformed becomes NaN.

    CRSs are stored as WKT, because GDAL's objects are not thread-safe.
    """

    def __init__(self, profile: RasterProfile, crs: CRS | None) -> None:
        georeference = profile.georeference
        is_same_space = crs is None and georeference.transform is not None  # a shared grid needs no CRS
        self._source_wkt = "" if is_same_space else get_source_crs(profile).wkt
        self._target_wkt = self._source_wkt if crs is None else crs.wkt
        self._transform = georeference.transform if is_same_space or georeference.crs else None
        self._gcps = georeference.gcps
        self._period = get_longitude_period(self._source_wkt) if self._source_wkt else None
        corners = np.array([[0, 1, 0, 1], [0, 0, 1, 1]]) * [[profile.width], [profile.height]]
        x, y = self._to_source_crs(corners[0], corners[1])
        self._centre, self._radius = (x.mean(), y.mean()), max(np.ptp(x), np.ptp(y))
        if self._source_wkt != self._target_wkt:
            get_transformer(self._source_wkt, self._target_wkt)  # fail early if no transformation exists

    def to_map(self, columns: np.ndarray, rows: np.ndarray) -> Points:
        return transform_points(self._source_wkt, self._target_wkt, *self._to_source_crs(columns, rows))

    def to_pixels(self, x: np.ndarray, y: np.ndarray) -> Points:
        x, y = transform_points(self._target_wkt, self._source_wkt, x, y)
        if self._period:
            x = wrap_longitude(x, self._centre[0], self._period)
        if self._transform is not None:
            return apply_affine(~self._transform, x, y)
        # Far from the GCPs, the polynomial maps back onto the raster.
        x, y = (
            np.clip(v, c - self._radius, c + self._radius) for v, c in zip((x, y), self._centre, strict=True)
        )
        is_finite = np.isfinite(x + y)
        rows, columns = np.full((2, *x.shape), np.nan)
        if is_finite.any():
            with GCPTransformer(list(self._gcps)) as polynomial:
                rows[is_finite], columns[is_finite] = polynomial.rowcol(
                    x[is_finite], y[is_finite], op=np.positive
                )
        return columns, rows

    def _to_source_crs(self, columns: np.ndarray, rows: np.ndarray) -> Points:
        if self._transform is not None:
            return apply_affine(self._transform, columns, rows)
        try:
            with GCPTransformer(list(self._gcps)) as polynomial:
                x, y = polynomial.xy(rows.ravel(), columns.ravel(), offset="ul")
        except Exception as error:  # rasterio passes on GDAL's exception classes, which are private
            raise InputError(
                f"The input's control points define no transform ({error}); add points that are not collinear."
            ) from error
        return np.reshape(x, rows.shape), np.reshape(y, rows.shape)


def apply_affine(transform: Affine, x: np.ndarray, y: np.ndarray) -> Points:
    a, b, c, d, e, f = transform[:6]
    return a * x + b * y + c, d * x + e * y + f


def wrap_longitude(x: np.ndarray, centre: float | np.ndarray, period: float) -> np.ndarray:
    """Return `x` plus the multiple of `period` that brings it nearest to `centre`."""
    return x - np.round((x - centre) / period) * period


def transform_points(source: str, target: str, x: np.ndarray, y: np.ndarray) -> Points:
    """Transform points from the CRS `source` to `target`, with easting or longitude first."""
    if source == target:
        return x, y
    x, y = get_transformer(source, target).transform(x, y)
    is_finite = np.isfinite(x) & np.isfinite(y)
    return np.where(is_finite, x, np.nan), np.where(is_finite, y, np.nan)


@lru_cache(64)
def get_transformer(source: str, target: str) -> Transformer:
    import pyproj

    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        names = " to ".join(repr(pyproj.CRS(crs).name) for crs in (source, target))
        raise InputError(
            f"There is no transformation from {names}; give the input a terrestrial CRS, or write a plain GeoTIFF."
        ) from error


@lru_cache(64)
def get_longitude_period(wkt: str) -> float | None:
    """Return the period of x for a CRS that wraps at the antimeridian, else None."""
    import pyproj

    crs = pyproj.CRS(wkt)
    crs = crs.sub_crs_list[0] if crs.is_compound else crs
    crs = crs.source_crs if crs.is_bound and crs.source_crs else crs
    if crs.is_geographic:
        return round(2 * np.pi / crs.axis_info[0].unit_conversion_factor, 6)
    if crs.coordinate_operation and crs.coordinate_operation.method_name.startswith(_CYLINDRICAL):
        x, _ = pyproj.Proj(crs)(np.array([0.0, 1.0, 2.0]), np.zeros(3))
        return 360 * float(np.abs(np.diff(x)).min())
    return None
