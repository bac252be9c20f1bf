"""Tiled GeoTIFF, by default without overviews."""

from functools import partial

from tsdehaze.outputs.geotiff.writer import plan_geotiff

plan = partial(plan_geotiff, has_overviews=False)
