"""Reporting a datum transformation that is less accurate than a pixel."""

import logging
import threading
import warnings
from contextlib import suppress

import numpy as np
import pyproj
from rasterio.crs import CRS

from tsdehaze.raster.geo.coordinates import PixelTransformer, get_source_crs, get_transformer
from tsdehaze.raster.geo.footprint import WGS84
from tsdehaze.raster.profile import RasterProfile

_WARNING_FILTER_LOCK = threading.Lock()  # `catch_warnings` changes global state

log = logging.getLogger(__name__)


def report_datum_accuracy(profile: RasterProfile, crs: CRS) -> dict[str, object]:
    """Log the accuracy of reprojecting `profile` to `crs` if it is worse than a pixel, and return report fields.

    The accuracy is the one that the EPSG registry states for the operation used at the raster's centre.
    """
    source_crs = get_source_crs(profile)
    source, target = pyproj.CRS(source_crs.wkt), pyproj.CRS(crs.wkt)
    if _get_datum_name(source) == _get_datum_name(target):
        return {}
    columns, rows = profile.width / 2 + np.array([0.0, 1.0]), profile.height / 2 + np.array([0.0, 1.0])
    longitudes, latitudes = PixelTransformer(profile, WGS84).to_map(columns, rows)
    if not np.isfinite(longitudes + latitudes).all():
        return {}
    pixel_size = pyproj.Geod(ellps="WGS84").line_length(longitudes, latitudes) / 2**0.5
    transformer = get_transformer(source_crs.wkt, crs.wkt)
    transformer.transform(*PixelTransformer(profile, source_crs).to_map(columns[:1], rows[:1]))
    accuracy = _get_accuracy(transformer)
    if accuracy <= pixel_size:
        return {}
    area = pyproj.transformer.AreaOfInterest(longitudes[0], latitudes[0], longitudes[0], latitudes[0])
    with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore"):  # about the missing grids
        operations = pyproj.transformer.TransformerGroup(source, target, area_of_interest=area)
    better = [
        operation for operation in operations.unavailable_operations if 0 <= operation.accuracy < accuracy
    ]
    description = f"an accuracy of {accuracy:g} m" if np.isfinite(accuracy) else "an unknown accuracy"
    message = (
        f"The transformation from {source.name} to {target.name} has {description}, "
        f"and a pixel is {pixel_size:.2g} m"
    )
    if better:
        best = min(better, key=lambda operation: (operation.accuracy, len([*operation.grids])))
        commands = " and ".join(
            f"`pyproj sync --file {grid.short_name}`" for grid in best.grids if not grid.available
        )
        log.warning("%s; for %g m, run %s, and write the output again.", message, best.accuracy, commands)
    else:
        level = logging.INFO if np.isfinite(accuracy) else logging.WARNING
        log.log(level, "%s; `pyproj sync` has no grid that would improve it.", message)
    return {"datum_accuracy_m": accuracy if np.isfinite(accuracy) else None}


def _get_datum_name(crs: pyproj.CRS) -> str:
    datum = (crs.geodetic_crs or crs).datum
    return datum.name.removesuffix(" ensemble") if datum else ""


def _get_accuracy(transformer: pyproj.Transformer) -> float:
    """Return the accuracy in metres of the last transformation in this thread; infinite if it is unknown."""
    accuracy = transformer.accuracy
    if accuracy < 0:  # PROJ chooses among several operations by location
        with suppress(pyproj.exceptions.ProjError):
            accuracy = transformer.get_last_used_operation().accuracy
    return accuracy if accuracy >= 0 else np.inf
