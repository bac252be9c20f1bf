"""Reading the polygons of a vector file. pyogrio and shapely are imported on first use."""

from __future__ import annotations

import os
import re
import warnings
import zipfile
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from rasterio.crs import CRS

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.extras import describe_install
from tsdehaze.core.redaction import is_virtual_path
from tsdehaze.raster.io.signature import Signature, get_file_signature

if TYPE_CHECKING:
    from shapely import STRtree

_VECTOR_SUFFIXES = (".json", ".geojson", ".shp", ".fgb", ".kml")
_CONTAINER_SUFFIXES = (".gpkg", ".zip")  # these may hold rasters instead
_SHAPEFILE_SIDECARS = (".shx", ".dbf", ".prj", ".cpg")


class PolygonLayer(NamedTuple):
    """`tree` holds single polygons. `feature_indices` gives the index of each one's feature in the layer."""

    crs: CRS
    tree: STRtree
    feature_indices: np.ndarray


class _LayerInfo(NamedTuple):
    dataset: str
    name: str
    geometry_type: str


def check_has_pyogrio(purpose: str) -> None:
    if find_spec("pyogrio") is None:
        raise OptionError(f"{purpose} needs pyogrio; {describe_install('vector')}.")


def is_vector_path(path: Path | str) -> bool:
    file, layer_name = _split_layer_name(path)
    if layer_name or _get_suffix(file) in _VECTOR_SUFFIXES:
        return True
    try:
        return _get_suffix(file) in _CONTAINER_SUFFIXES and bool(_list_layers(file))
    except InputError:
        return False


def list_vector_files(path: Path | str) -> list[str]:
    """Return the file and its sidecars."""
    file = _split_layer_name(path)[0]
    if is_virtual_path(file):
        return [file]
    if not Path(file).exists():
        raise InputError(f"{file} does not exist; check its name.")
    suffixes = _SHAPEFILE_SIDECARS if _get_suffix(file) == ".shp" else ()
    sidecars = [Path(file).with_suffix(case) for suffix in suffixes for case in (suffix, suffix.upper())]
    return [file, *(str(sidecar) for sidecar in sidecars if sidecar.is_file())]


def read_polygon_layer(path: Path | str) -> PolygonLayer:
    """`path` is FILE, or FILE:LAYER if the file has several polygon layers. The result is cached."""
    signatures = tuple(map(get_file_signature, list_vector_files(path)))
    return _read_polygon_layer(*_split_layer_name(path), signatures)


def _split_layer_name(path: Path | str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.+\.(?:gpkg|zip|kml)):([^/\\]+)", os.fspath(path), re.IGNORECASE)
    return (match[1], match[2]) if match and not os.path.lexists(path) else (os.fspath(path), None)


def _get_suffix(file: str) -> str:
    return Path(file.partition("?")[0] if is_virtual_path(file) else file).suffix.lower()


def _list_layers(file: str) -> list[_LayerInfo]:
    """Return the layers that have geometry, including those in subdirectories of a local ZIP archive."""
    check_has_pyogrio(file)
    import pyogrio

    datasets = [file]
    try:
        if _get_suffix(file) == ".zip" and not is_virtual_path(file):
            with zipfile.ZipFile(file) as archive:
                datasets = [
                    f"/vsizip/{{{Path(file).absolute()}}}/{member}"
                    for member in archive.namelist()
                    if _get_suffix(member) in (".shp", ".geojson", ".gpkg") and "__MACOSX/" not in member
                ]
        with warnings.catch_warnings(action="ignore"):
            return [
                _LayerInfo(dataset, name, geometry_type)
                for dataset in datasets
                for name, geometry_type in pyogrio.list_layers(dataset)
                if geometry_type
            ]
    except (OSError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
        raise _create_read_error(file, error) from None


def _create_read_error(file: str, error: Exception) -> InputError:
    detail = str(error).partition("; It might help")[0].rstrip(".")
    return InputError(
        f"{file} cannot be used ({detail}); give GeoJSON, a GeoPackage or a complete Shapefile."
    )


def _select_layer(file: str, layer_name: str | None) -> _LayerInfo:
    layers = _list_layers(file)
    if layer_name:
        candidates = [layer for layer in layers if layer.name == layer_name]
    else:
        candidates = [layer for layer in layers if not re.search("Point|Line", layer.geometry_type)]
        candidates = candidates or layers[:1]
    if len(candidates) == 1:
        return candidates[0]
    if not layers:
        raise InputError(f"{file} contains no polygon; draw the areas as polygons.")
    problem = "several polygon layers" if candidates else f"no layer {layer_name}"
    names = ", ".join(layer.name for layer in candidates or layers)
    raise InputError(f"{file} has {problem}; select one of {names} as {Path(file).name}:LAYER.")


def _read_geometries(file: str, layer_name: str | None) -> tuple[np.ndarray | None, str | None]:
    """Return the geometry of each feature, or None if one is malformed, and the CRS."""
    import shapely

    from tsdehaze.raster.geo.geojson import MalformedRingError, read_geojson

    try:
        if _get_suffix(file).endswith("json") and not is_virtual_path(file):
            return read_geojson(Path(file))
        layer = _select_layer(file, layer_name)
        import pyogrio.raw

        # GDAL reports a malformed geometry only as a warning, and drops it.
        with warnings.catch_warnings(record=True, action="always") as messages:
            metadata, _ids, wkb, _fields = pyogrio.raw.read(
                layer.dataset, layer.name, columns=[], force_2d=True
            )
            geometries = shapely.from_wkb(wkb, on_invalid="fix")
    except MalformedRingError:
        return None, None
    except (OSError, RuntimeError, ValueError, shapely.errors.ShapelyError) as error:
        raise _create_read_error(file, error) from None
    is_dropped = shapely.is_missing(geometries) & (np.not_equal(wkb, np.array(None)) | bool(messages))
    return None if is_dropped.any() else geometries, metadata["crs"]


@lru_cache(4)
def _read_polygon_layer(file: str, layer_name: str | None, _: tuple[Signature, ...]) -> PolygonLayer:
    import shapely

    geometries, crs_name = _read_geometries(file, layer_name)
    if geometries is None or not np.isfinite(shapely.get_coordinates(geometries)).all():
        raise InputError(
            f"{file} has a ring with a null or non-finite vertex, or fewer than 3; repair the polygon."
        )
    parts, indices = _split_collections(geometries, np.arange(len(geometries)))
    if len(others := parts[shapely.get_dimensions(parts) < 2]):
        raise InputError(
            f"{file} has a {others[0].geom_type}, and a {others[0].geom_type} has no area; give polygons "
            "(QGIS's Polygonize converts lines)."
        )
    is_invalid = ~shapely.is_valid(parts)
    parts[is_invalid] = shapely.make_valid(parts[is_invalid], method="structure", keep_collapsed=False)
    parts, indices = _split_collections(parts, indices)
    if not len(parts):
        raise InputError(
            f"{file} contains no polygon, or only rings of fewer than 3 vertices; draw the areas as polygons."
        )
    try:
        crs = CRS.from_user_input(crs_name) if crs_name else CRS()
    except ValueError as error:
        raise _create_read_error(file, error) from None
    if not (crs.is_geographic or crs.is_projected) or "Undefined geographic" in crs.wkt:
        raise InputError(f"{file} has no CRS; restore its .prj file, or assign one with ogr2ogr -a_srs.")
    if crs.is_geographic and np.abs(shapely.total_bounds(parts)[1::2]).max() * crs.units_factor[1] > 1.5709:
        raise InputError(
            f"{file} has latitudes past 90 degrees; save it in longitude and latitude (EPSG:4326)."
        )
    return PolygonLayer(crs, shapely.STRtree(parts), indices)


def _split_collections(geometries: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-empty single geometries, each with the element of `indices` that it belongs to."""
    import shapely

    while True:
        geometries, parents = shapely.get_parts(geometries, return_index=True)
        indices = indices[parents]
        if (shapely.get_type_id(geometries) < shapely.GeometryType.MULTIPOINT).all():
            is_present = ~shapely.is_empty(geometries)
            return geometries[is_present], indices[is_present]
