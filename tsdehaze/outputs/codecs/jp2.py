"""JPEG 2000 files (ISO/IEC 15444-1) with a GeoJP2 box."""

import io
import struct
from collections.abc import Iterator

import imagecodecs
import numpy as np
from affine import Affine

from tsdehaze.outputs.codecs.geotags import build_wgs84_tags
from tsdehaze.outputs.images import Image

MAGIC = b"\0\0\0\x0cjP  "
GEOJP2_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_COMMENT_MARKER, _TILE_MARKER = 0xFF64, 0xFF90
_EMPTY_COMMENT_SIZE = 6  # marker, length and registration value


def build_jp2(image: Image, quality: int, transform: Affine, software: bytes) -> bytes:
    """Quality 100 is lossless; lower values target a PSNR of 25 + quality / 5 dB."""
    import tifffile

    is_lossless = quality == 100 or len(image) < 64  # lossy coding shifts the colour of a tiny tile
    level = None if is_lossless else 25 + quality // 5
    data = imagecodecs.jpeg2k_encode(
        np.ascontiguousarray(image), level, codecformat="jp2", reversible=is_lossless, numthreads=1
    )
    geotiff = io.BytesIO()
    tifffile.imwrite(
        geotiff,
        np.zeros((1, 1), np.uint8),
        extratags=build_wgs84_tags(transform),
        metadata=None,
        software=software,
    )
    return insert_uuid_box(remove_empty_comment(bytes(data)), GEOJP2_UUID, geotiff.getvalue())


def insert_uuid_box(data: bytes, uuid: bytes, content: bytes) -> bytes:
    """Insert a box just before the codestream."""
    offset = _find_codestream_box(data)
    header = struct.pack(">I4s", 8 + len(uuid) + len(content), b"uuid")
    return b"".join((data[:offset], header, uuid, content, memoryview(data)[offset:]))


def read_uuid_box(data: bytes, uuid: bytes) -> bytes | None:
    for box_type, start, end in _iter_boxes(data):
        if box_type == b"uuid" and data.startswith(uuid, start + 8):
            return data[start + 8 + len(uuid) : end]
    return None


def find_empty_comment(data: bytes) -> int | None:
    """Return the offset of a comment marker without text in the main header, which section A.9.2 forbids."""
    offset = data.find(b"\xff\x4f\xff\x51", _find_codestream_box(data)) + 2  # after SOC
    while 2 <= offset <= len(data) - 4:
        marker, length = struct.unpack_from(">HH", data, offset)
        if marker == _TILE_MARKER:
            break
        if marker == _COMMENT_MARKER and length + 2 == _EMPTY_COMMENT_SIZE:
            return offset
        offset += length + 2
    return None


def remove_empty_comment(data: bytes) -> bytes:
    """imagecodecs writes one. The coded pixels are unchanged."""
    if (offset := find_empty_comment(data)) is None:
        return data
    result, box_offset = bytearray(data), _find_codestream_box(data)
    del result[offset : offset + _EMPTY_COMMENT_SIZE]
    (box_size,) = struct.unpack_from(">I", data, box_offset)
    if box_size > 1:  # 0 extends to the end of the file
        struct.pack_into(">I", result, box_offset, box_size - _EMPTY_COMMENT_SIZE)
    return bytes(result)


def _find_codestream_box(data: bytes) -> int:
    return next((start for box_type, start, _ in _iter_boxes(data) if box_type == b"jp2c"), len(data))


def _iter_boxes(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, start and end of each top-level box, up to the first without a 32-bit size."""
    offset = 0
    while offset + 8 <= len(data):
        size, box_type = struct.unpack_from(">I4s", data, offset)
        yield box_type, offset, offset + size
        if size < 8:
            return
        offset += size
