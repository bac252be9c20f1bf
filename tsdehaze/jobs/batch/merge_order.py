"""The order in which a batch merges layers into one store: coarsest first, and the same in every rerun."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from rasterio.transform import array_bounds
from rasterio.warp import transform_bounds

from tsdehaze.jobs.batch.adjacency import Overlaps
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.raster.geo.global_grid import compute_ground_resolution


def sort_by_resolution(layers: Sequence[list[InputFile]]) -> list[list[InputFile]]:
    """Sort `layers` from coarse to fine. Those of similar resolution keep their order, which is by name."""
    return sorted(
        layers,
        key=lambda layer: (
            -round(4 * np.log2(compute_ground_resolution(layer[0].grid_signature.profile) or 1))
        ),
    )


def find_overlaps(layers: Sequence[Sequence[InputFile]]) -> Overlaps:
    """Return, by path, the sheets of later `layers` whose bounding boxes intersect that of each sheet."""
    if len(layers) < 2:
        return {}
    sheets = [sheet for layer in layers for sheet in layer]
    ranks = np.repeat(np.arange(len(layers)), list(map(len, layers)))
    boxes = np.array(list(map(_compute_geographic_bounds, sheets)))
    order = np.argsort(boxes[:, 0], kind="stable")
    stops = np.searchsorted(boxes[order, 0], boxes[order, 2])
    overlaps = defaultdict(list)
    for position, index in enumerate(order):  # a sweep from west to east
        others = order[position + 1 : stops[position]]
        intersects = (boxes[others, 1] < boxes[index, 3]) & (boxes[others, 3] > boxes[index, 1])
        for other in others[intersects & (ranks[others] != ranks[index])]:
            overlaps[sheets[min(index, other)].path].append(sheets[max(index, other)])
    return overlaps


def _compute_geographic_bounds(sheet: InputFile) -> np.ndarray:
    """Return west, south, east and north in degrees: all longitudes across the antimeridian, the globe if unknown."""
    profile = sheet.grid_signature.create_profile(sheet.global_rect)
    if compute_ground_resolution(profile) is None or profile.georeference.transform is None:
        return np.array([-180, -90, 180, 90])
    try:
        west, south, east, north = transform_bounds(
            profile.georeference.crs,
            "EPSG:4326",
            *array_bounds(*sheet.global_rect.shape, profile.georeference.transform),
        )
    except Exception:  # the writer reports it for this input alone
        return np.array([-180, -90, 180, 90])
    west, east = (west, east) if west < east else (-180, 180)
    return np.array([west, min(south, north), east, max(south, north)])
