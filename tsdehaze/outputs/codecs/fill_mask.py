"""Flat fill in codecs without alpha.

A partly covered tile is flattened over a colour. Its alpha and that colour are embedded where readers ignore them, so a
later merge can replace the fill with imagery. The payload is three colour bytes and the zlib stream of the alpha band.
"""

import struct
from collections.abc import Iterator

import cv2
import numpy as np
from isal import isal_zlib

from tsdehaze.outputs.codecs import jp2
from tsdehaze.outputs.images import Image, add_alpha, composite_over, create_solid_image

GREY = (128, 128, 128)  # what a CDB reader shows where there is no tile
_JP2_UUID = bytes.fromhex("6f1c0b7e52a94d3f8b64e0d97a35c218")
_JP2_BOX_VERSION = b"\1"  # precedes the payload, since a box must not be empty
_JPEG_MARKER, _JPEG_IDENTIFIER = 0xFFEF, b"tsdehaze fill\0"  # APP15
_JPEG_CHUNK_SIZE = 65000
_MIN_GREY_SIZE = 7  # side length of the smallest uniform square that `mask_grey_fill` takes for fill


def flatten_image(image: Image, colour: tuple[int, ...]) -> tuple[Image, bytes]:
    """Return the RGBA `image` over `colour`, and the payload from which `restore_alpha` inverts that."""
    flattened = composite_over(image, create_solid_image(colour, image.shape[:2]))
    return flattened, bytes(colour) + isal_zlib.compress(cv2.extractChannel(image, 3).data, 3)


def restore_alpha(flattened: Image, payload: bytes) -> Image:
    try:
        alpha = np.frombuffer(isal_zlib.decompress(payload[3:]), np.uint8).reshape(flattened.shape[:2])
    except (isal_zlib.error, ValueError) as error:  # type: ignore[misc]
        raise ValueError(f"has a damaged fill mask ({error})") from error
    image, is_translucent = add_alpha(flattened), (alpha > 0) & (alpha < 255)
    colour, opacity = np.frombuffer(payload[:3], np.uint8), alpha[is_translucent, None] / np.float32(255)
    restored = colour + (flattened[is_translucent].astype(np.float32) - colour) / opacity
    image[is_translucent, :3] = np.rint(restored).clip(0, 255)
    image[..., 3] = alpha
    return image


def mask_grey_fill(image: Image) -> Image:
    """Return RGBA in which uniform areas of `GREY` are transparent. Release 0.1.0 did not record its fill."""
    kernel = np.ones((_MIN_GREY_SIZE, _MIN_GREY_SIZE), np.uint8)
    is_fill = cv2.morphologyEx(cv2.inRange(image, GREY, GREY), cv2.MORPH_OPEN, kernel)  # type: ignore[call-overload]
    result = add_alpha(image)
    result[..., 3] = ~is_fill
    return result


def embed_payload(data: bytes, payload: bytes) -> bytes:
    """Add `payload` to a JPEG 2000 or JPEG file. In JPEG 2000, an empty one records the absence of fill."""
    if data.startswith(jp2.MAGIC):
        return jp2.insert_uuid_box(data, _JP2_UUID, _JP2_BOX_VERSION + payload)
    offset = next(start for marker, start, _ in _iter_jpeg_segments(data) if marker not in (0xFFE0, 0xFFFE))
    chunks = (
        _JPEG_IDENTIFIER + payload[start : start + _JPEG_CHUNK_SIZE]
        for start in range(0, len(payload), _JPEG_CHUNK_SIZE)
    )
    segments = (struct.pack(">HH", _JPEG_MARKER, len(chunk) + 2) + chunk for chunk in chunks)
    return b"".join((data[:offset], *segments, memoryview(data)[offset:]))


def read_payload(data: bytes) -> bytes | None:
    """Return the payload of a JPEG 2000 or JPEG file, or None if it has none."""
    if data.startswith(jp2.MAGIC):
        content = jp2.read_uuid_box(data, _JP2_UUID)
        return None if content is None else content[len(_JP2_BOX_VERSION) :]
    chunks = [
        data[start + 4 + len(_JPEG_IDENTIFIER) : end]
        for marker, start, end in _iter_jpeg_segments(data)
        if marker == _JPEG_MARKER and data.startswith(_JPEG_IDENTIFIER, start + 4)
    ]
    return b"".join(chunks) if chunks else None


def _iter_jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment before the scan."""
    offset = 2
    while offset + 4 <= len(data):
        marker, length = struct.unpack_from(">HH", data, offset)
        if marker == 0xFFDA or marker < 0xFF00:
            return
        yield marker, offset, offset + length + 2
        offset += length + 2
