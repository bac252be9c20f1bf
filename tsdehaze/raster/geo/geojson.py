"""Reading GeoJSON, which unlike other vector formats needs no optional dependency."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely


class MalformedRingError(ValueError):
    """A ring has a vertex that is not two finite numbers."""


def read_geojson(path: Path) -> tuple[np.ndarray, str]:
    """Return one geometry collection for each feature, and the name of the CRS. Raises ValueError or OSError."""
    try:
        document = json.loads(path.read_bytes())
        # RFC 7946 has only longitude and latitude, but QGIS and ogr2ogr still name other CRSs.
        crs = document["crs"]["properties"]["name"] if document.get("crs") else "EPSG:4326"
        features = document["features"] if document["type"] == "FeatureCollection" else [document]
        geometries = [shapely.GeometryCollection(list(_iter_geometries(feature))) for feature in features]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is not GeoJSON: {type(error).__name__}: {error}") from error
    return np.array(geometries, object), "EPSG:4326" if crs.endswith("CRS84") else crs


def _iter_geometries(node: dict[str, Any] | None) -> Iterator[shapely.Geometry]:
    if node is None:
        return
    match node["type"]:
        case "Feature":
            yield from _iter_geometries(node.get("geometry"))
        case "GeometryCollection":
            for member in node["geometries"]:
                yield from _iter_geometries(member)
        case "Polygon" | "MultiPolygon":
            for polygon in [node["coordinates"]] if node["type"] == "Polygon" else node["coordinates"]:
                if rings := [_parse_ring(ring) for ring in polygon if ring]:
                    yield shapely.Polygon(rings[0], rings[1:])
        case _:
            yield shapely.from_geojson(json.dumps(node))


def _parse_ring(ring: list[Any]) -> np.ndarray:
    """Close the ring. One with fewer than 3 vertices is padded, and has no area."""
    try:
        points = np.array([(x, y) for x, y, *_ in ring], float)
    except (TypeError, ValueError):
        raise MalformedRingError from None
    if not np.isfinite(points).all():
        raise MalformedRingError
    return np.concatenate([points, points[:1].repeat(max(4 - len(points), 0), axis=0)])
