"""Polygons in the pixel coordinates of a raster, and their rasterisation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from affine import Affine

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.raster.geo.coordinates import PixelTransformer, get_longitude_period
from tsdehaze.raster.geo.footprint import find_footprint
from tsdehaze.raster.geo.vector_file import read_polygon_layer
from tsdehaze.raster.profile import RasterProfile

UNCOVERED = -1
_MARGIN = 256  # pixels beyond the raster within which polygons are kept
_MAX_EDGE_LENGTH = 128  # pixels; straight edges curve under reprojection


@dataclass(frozen=True)
class PixelPolygons:
    """Shapely `geometries` in (column, row), in the file's order, with the index of each one's feature."""

    geometries: np.ndarray
    feature_indices: np.ndarray
    index: RectIndex

    def rasterise_features(self, rect: Rect, *, all_touched: bool = False) -> np.ndarray | int:
        """Return the index of the last feature over each pixel's centre, or UNCOVERED. An int if uniform."""
        import shapely
        from rasterio.features import rasterize

        candidates, window = self.index.find_intersecting(rect), rect.pad(1)
        clipped = shapely.clip_by_rect(
            self.geometries[candidates], window.left, window.top, window.right, window.bottom
        )
        areas = shapely.area(clipped)
        shapes = list(
            zip(clipped[areas > 0], self.feature_indices[candidates][areas > 0].tolist(), strict=True)
        )
        if not shapes:
            return UNCOVERED
        if areas[areas > 0][-1] >= window.area:
            return int(shapes[-1][1])
        transform = Affine.translation(rect.left, rect.top)
        return rasterize(
            shapes, rect.shape, UNCOVERED, transform=transform, all_touched=all_touched, dtype="int32"
        )


def project_polygons(path: Path | str, profile: RasterProfile) -> PixelPolygons:
    """Read the polygons of a vector file that are near the raster, and project them to its pixels."""
    import shapely

    layer = read_polygon_layer(path)
    transformer, footprint = PixelTransformer(profile, layer.crs), find_footprint(profile, layer.crs)
    margin, period = _MARGIN * max(footprint.step, footprint.min_x_step), get_longitude_period(layer.crs.wkt)
    parts, indices = [], []
    for shift in (-period, 0, period) if period else (0,):
        # Clipping keeps a large polygon within the domain of the raster's CRS.
        bounds = np.add(footprint.bounds, (shift - margin, -margin, shift + margin, margin))
        indices.append(layer.tree.query(shapely.box(*bounds)))
        parts.append(shapely.clip_by_rect(layer.tree.geometries[indices[-1]], *bounds))
    order = np.argsort(np.concatenate(indices))
    geometries, feature_indices = (
        np.concatenate(parts)[order],
        layer.feature_indices[np.concatenate(indices)[order]],
    )
    geometries = shapely.segmentize(geometries, _MAX_EDGE_LENGTH * footprint.step)
    points, owners = shapely.get_coordinates(geometries, return_index=True)
    points = np.column_stack(transformer.to_pixels(*points.T))
    geometries = shapely.set_coordinates(geometries, np.nan_to_num(points))
    is_kept = ~shapely.is_empty(geometries)
    is_kept[owners[~np.isfinite(points).all(axis=1)]] = False
    boxes = [
        Rect(top, left, bottom, right).pad(2)
        for left, top, right, bottom in shapely.bounds(geometries[is_kept]).astype(int).tolist()
    ]
    return PixelPolygons(geometries[is_kept], feature_indices[is_kept], RectIndex(boxes))
