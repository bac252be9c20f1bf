"""Cloud Optimized GeoTIFF."""

from functools import partial

from tsdehaze.outputs.geotiff.writer import plan_geotiff

plan = partial(plan_geotiff, has_overviews=True)
