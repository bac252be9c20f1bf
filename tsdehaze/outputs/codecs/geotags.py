"""The GeoTIFF tags that georeference a north-up image in WGS 84."""

from affine import Affine

_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC_CRS, _ANGULAR_UNIT = 1024, 1025, 2048, 2054
_KEYS = {_MODEL_TYPE: 2, _RASTER_TYPE: 1, _GEOGRAPHIC_CRS: 4326, _ANGULAR_UNIT: 9102}  # PixelIsArea, degrees


def build_wgs84_tags(transform: Affine) -> list[tuple[int, str, int, tuple[float, ...], bool]]:
    """Return the tags in the form of tifffile's `extratags`."""
    directory = (1, 1, 0, len(_KEYS), *(n for key, value in _KEYS.items() for n in (key, 0, 1, value)))
    return [
        (33550, "d", 3, (transform.a, -transform.e, 0.0), True),
        (33922, "d", 6, (0.0, 0.0, 0.0, transform.c, transform.f, 0.0), True),
        (34735, "H", len(directory), directory, True),
    ]
