"""`--save-seamlines`: the acquisitions within a job's inputs, as polygons that `--seamlines` reads."""

import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.features import shapes

from tsdehaze.core.errors import OptionError
from tsdehaze.core.files import write_atomically
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.mosaic.layers import Layer
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.profile import RasterProfile

_DRIVERS = {".geojson": "GeoJSON", ".json": "GeoJSON", ".gpkg": "GPKG"}
_TILE_SIZE = 512  # pixels; only tiles with several labels are polygonised


def check_seamline_output(path: Path, profile: RasterProfile) -> None:
    if path.suffix.lower() not in _DRIVERS:
        raise OptionError(f"--save-seamlines {path} has an unknown suffix; use one of {', '.join(_DRIVERS)}.")
    if profile.georeference.crs is None or profile.georeference.transform is None:
        raise OptionError(
            "--save-seamlines needs an input with a CRS and a transform; set both with `rio edit-info`."
        )


def save_seamlines(path: Path, layers: Sequence[Layer], profile: RasterProfile, runner: Runner) -> None:
    """Write one feature for each label of `layers`. If they have none, write the extent of `profile`."""
    import pyogrio.raw
    import shapely

    extent, crs, transform = (
        get_global_extent(profile),
        profile.georeference.crs,
        profile.georeference.transform,
    )
    assert crs is not None
    assert transform is not None
    tasks = [(layer, chunk) for layer in layers if layer.labels for chunk in layer.local_chunks]
    parts: dict[int, list[object]] = defaultdict(list)
    for label, polygon in (
        pair for pairs in runner.map("polygons", _polygonise_chunk, tasks) for pair in pairs
    ):
        parts[label].append(polygon)
    parts = parts or {1: [shapely.box(extent.left, extent.top, extent.right, extent.bottom)]}
    labels, to_map = sorted(parts), transform @ Affine.translation(-extent.left, -extent.top)
    geometries = shapely.transform(
        [shapely.union_all(parts[label]).simplify(0) for label in labels],
        lambda points: np.column_stack(to_map @ tuple(points.T)),
    )
    driver = _DRIVERS[path.suffix.lower()]
    if driver == "GeoJSON":  # RFC 7946 has no other CRS, and a long edge curves in this one
        from pyproj import Transformer

        to_degrees = Transformer.from_crs(crs.wkt, "EPSG:4326", always_xy=True).transform
        geometries = shapely.segmentize(geometries, _TILE_SIZE * abs(transform.determinant) ** 0.5)
        geometries = shapely.transform(geometries, lambda points: np.column_stack(to_degrees(*points.T)))
    buffer = io.BytesIO()
    pyogrio.raw.write(
        buffer,
        shapely.to_wkb(geometries),
        [np.array(labels, np.int32)],
        ["acquisition"],
        layer="seamlines",
        driver=driver,
        geometry_type="MultiPolygon",
        crs="EPSG:4326" if driver == "GeoJSON" else crs.wkt,
        promote_to_multi=True,
    )
    write_atomically(path, buffer.getvalue())


def _polygonise_chunk(task: tuple[Layer, Rect]) -> list[tuple[int, object]]:
    """Return labels with their polygons, in global pixel coordinates."""
    import shapely

    layer, chunk = task
    assert layer.labels is not None
    pairs: list[tuple[int, object]] = []
    for tile in chunk.split_on_grid(_TILE_SIZE):
        labels, (top, left, bottom, right) = layer.labels.read(tile), tile.translate(*layer.rect[:2])
        if isinstance(labels, int):
            pairs.append((labels, shapely.box(left, top, right, bottom)))
        else:
            outlines = shapes(
                np.ascontiguousarray(labels), transform=Affine.translation(left + 0.0, top + 0.0)
            )
            pairs += [(int(label), shapely.geometry.shape(outline)) for outline, label in outlines]
    return pairs
