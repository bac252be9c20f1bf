"""Map coordinates for the pages: under the pointer, and of the footprints of a batch."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.raster.geo.coordinates import PixelTransformer, wrap_longitude
from tsdehaze.raster.geo.footprint import WGS84
from tsdehaze.raster.profile import RasterProfile

MAP_SIZE = 1200, 480  # width and height, in CSS pixels
_MESH_SIZE = 33


class FootprintMap(NamedTuple):
    points: list[str | None]  # of each footprint's SVG polygon
    grid: dict[str, float]  # the degrees at the map's corner, and per pixel


def compute_degree_mesh(profile: RasterProfile, size: int) -> np.ndarray | None:
    """Return longitudes and latitudes, (2, size, size), across the raster. Longitudes continue beyond 180."""
    with suppress(InputError):
        pixels = np.meshgrid(np.linspace(0, profile.width, size), np.linspace(0, profile.height, size))
        longitudes, latitudes = PixelTransformer(profile, WGS84).to_map(*pixels)
        if np.isfinite(longitudes).all():
            return np.stack([wrap_longitude(longitudes, longitudes[size // 2, size // 2], 360), latitudes])
    return None


def describe_georeference(profile: RasterProfile) -> dict[str, object]:
    """Return what page.js needs to convert a pixel position to map coordinates."""
    crs, transform = profile.georeference.crs, profile.georeference.transform
    mesh = compute_degree_mesh(profile, _MESH_SIZE)
    description: dict[str, object] = {"width": profile.width, "height": profile.height}
    if transform is not None and not (crs and crs.is_geographic):
        name = "no CRS" if not crs else ":".join(crs.to_authority() or ("custom CRS",))
        description["projected"] = {"name": name, "transform": transform[:6]}
    return description | {"degrees": None if mesh is None else mesh.round(8).tolist()}


def compute_outline(profile: RasterProfile) -> np.ndarray | None:
    """Return the longitudes and latitudes, (2, 8), of the raster's corners and edge midpoints."""
    mesh = compute_degree_mesh(profile, 3)
    return None if mesh is None else mesh[:, [0, 0, 0, 1, 2, 2, 2, 1], [0, 1, 2, 2, 2, 1, 0, 0]]


def project_outlines(outlines: Sequence[np.ndarray | None]) -> FootprintMap | None:
    """Fit the outlines into an equirectangular map of MAP_SIZE. Return None if all are None."""
    if not (known := [outline for outline in outlines if outline is not None]):
        return None
    longitudes, latitudes = np.stack(known, axis=1)
    centres = longitudes.mean(axis=1, keepdims=True)
    mean_longitude = np.angle(np.exp(1j * np.radians(centres)).sum(), deg=True)
    longitudes += wrap_longitude(centres, mean_longitude, 360) - centres
    longitude, latitude = ((values.min() + values.max()) / 2 for values in (longitudes, latitudes))
    (width, height), aspect = MAP_SIZE, max(np.cos(np.radians(latitude)), 0.01)
    y_step = 1.06 * max(np.ptp(longitudes) * aspect / width, np.ptp(latitudes) / height, 1e-12)
    x_step = y_step / aspect
    west, north = longitude - x_step * width / 2, latitude + y_step * height / 2
    vertices = np.dstack([(longitudes - west) / x_step, (north - latitudes) / y_step]).round(4)
    texts = (" ".join(map(str, row)) for row in vertices.reshape(len(known), -1).tolist())
    points = [None if outline is None else next(texts) for outline in outlines]
    return FootprintMap(points, {"west": west, "north": north, "xStep": x_step, "yStep": y_step})
