"""The validators of an HTTP resource, which rasterio does not expose."""

import base64
import os
from http.client import HTTPException
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from isal.isal_zlib import crc32

from tsdehaze.raster.io.dataset_pool import HTTP_OPTIONS

_HEADER_BYTES = 2**16  # includes the tile offsets of most COGs
_ATTEMPT_COUNT = 4


def fetch_signature(url: str) -> tuple[object, ...] | None:
    """Return the size, ETag, modification time and header checksum, or None if the request fails."""
    parts = urlsplit(url)
    user_info, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl(), headers={"Range": f"bytes=0-{_HEADER_BYTES - 1}"})
    if user_info:
        token = base64.b64encode(unquote(user_info).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    timeout = float(os.environ.get("GDAL_HTTP_LOW_SPEED_TIME", HTTP_OPTIONS["GDAL_HTTP_LOW_SPEED_TIME"]))
    for _ in range(_ATTEMPT_COUNT):
        try:
            with urlopen(request, timeout=timeout) as response:
                headers = response.headers
                size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length")
                return (
                    size,
                    headers.get("ETag"),
                    headers.get("Last-Modified"),
                    crc32(response.read(_HEADER_BYTES)),
                )
        except (OSError, HTTPException, ValueError) as error:
            if getattr(error, "code", 0) < 429:  # only throttling and server errors are transient
                break
    return None
