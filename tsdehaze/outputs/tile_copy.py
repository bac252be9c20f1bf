"""Reusing the JPEG data of an input tile that a job leaves unchanged, since encoding it again would degrade it."""

from pathlib import Path

import cv2

from tsdehaze.core.errors import ReadError
from tsdehaze.outputs.codecs.tiles import SIGNATURE
from tsdehaze.outputs.images import Image
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.raster.tiles.decoding import read_tile_image

MAX_COPIED_DIFFERENCE = 1  # grey levels; a lossy codec would change the tile by more
_JFIF_HEADER = b"\xff\xd8\xff\xe0\x00\x10"


def copy_unchanged_jpeg(profile: RasterProfile, key: tuple[int, int, int], image: Image) -> bytes | None:
    """Return the signed data of the input's JPEG tile at `key` (level, row, column), if its pixels are `image`."""
    if not (path := profile.jpeg_tiles.get(key)):
        return None
    try:
        original, data = read_tile_image(path, image.shape[:2]), Path(path).read_bytes()
    except (ReadError, OSError):  # the output has another tile size
        return None
    if original.shape != image.shape or cv2.norm(original, image, cv2.NORM_INF) > MAX_COPIED_DIFFERENCE:
        return None
    end = data.rfind(b"\xff\xd9")
    if not data.startswith(b"\xff\xd8") or end < 0:  # another codec under a .jpg name
        return None
    start = 20 if data.startswith(_JFIF_HEADER) else 2
    comment = b"\xff\xfe" + (len(SIGNATURE) + 2).to_bytes(2) + SIGNATURE
    return b"".join((data[:start], comment, data[start : end + 2]))
