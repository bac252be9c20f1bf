"""The header of a Cloud Optimized GeoTIFF: all IFDs precede the tiles, which start with the smallest level."""

import struct
from collections.abc import Sequence

import numpy as np

from tsdehaze.outputs.geotiff.file_prefix import PREFIX_ALIGNMENT
from tsdehaze.outputs.geotiff.regions import LEADER_SIZE, TRAILER_SIZE, Level
from tsdehaze.outputs.geotiff.tags import Tag

CLASSIC_LIMIT = 2**32

_SHORT, _LONG, _LONG8 = 3, 4, 16
_SUBFILE, _WIDTH, _HEIGHT, _OFFSETS, _BYTE_COUNTS = 254, 256, 257, 324, 325
_REDUCED, _MASK = 1, 4
_TILE_SHAPE = (322, 323)
# Bits, codec, photometric, samples, planar, predictor, tile shape, extra samples, sample format, JPEG tables,
# YCbCr sampling and range, nodata, LERC parameters: what an overview needs in order to be decoded.
_CODING = (258, 259, 262, 277, 284, 317, *_TILE_SHAPE, 338, 339, 347, 530, 532, 42113, 50674)
# One bit, DEFLATE, a transparency mask, one sample, interleaved.
_MASK_CODING = {258: 1, 259: 8, 262: 4, 277: 1, 284: 1}


def compute_file_size(tags: dict[int, Tag], levels: Sequence[Level], is_bigtiff: bool) -> int:
    return _compute_header_size(tags, levels, is_bigtiff) + sum(level.byte_count for level in levels)


def build_header(tags: dict[int, Tag], levels: Sequence[Level], is_bigtiff: bool) -> bytes:
    """Return the bytes before the first tile."""
    size = _compute_header_size(tags, levels, is_bigtiff)
    return _pack_header(tags, levels, is_bigtiff, size).ljust(size, b"\0")


def _compute_header_size(tags: dict[int, Tag], levels: Sequence[Level], is_bigtiff: bool) -> int:
    """With several rows of regions, padding aligns the full-resolution tiles, whether or not the prefix is inserted."""
    size, rows = len(_pack_header(tags, levels, is_bigtiff, 0)), levels[0].byte_ranges
    if rows[0][0].name == rows[-1][0].name:
        return size
    return size + -(size + sum(level.byte_count for level in levels[1:])) % PREFIX_ALIGNMENT


def _pack_header(tags: dict[int, Tag], levels: Sequence[Level], is_bigtiff: bool, data_start: int) -> bytes:
    has_mask = levels[0].sizes.shape[2] == 2
    header = bytearray(b"II+\0\x08\0\0\0" + bytes(8) if is_bigtiff else b"II*\0" + bytes(4))
    offset_format = "Q" if is_bigtiff else "I"
    link_position = len(header) - struct.calcsize(offset_format)
    header += _build_ghost_area(has_mask)
    tables: list[tuple[int, bytes]] = []  # tile tables go last, so that one small read finds every directory
    for directory in _build_directories(tags, levels, is_bigtiff, data_start):
        header += bytes(len(header) % 2)
        struct.pack_into(f"<{offset_format}", header, link_position, len(header))
        header += struct.pack("<Q" if is_bigtiff else "<H", len(directory))
        values: list[tuple[int, bytes]] = []
        for code, tag in sorted(directory.items()):
            header += struct.pack(f"<HH{offset_format}", code, tag.type, tag.length)
            if len(tag.data) > struct.calcsize(offset_format):
                (tables if code in (_OFFSETS, _BYTE_COUNTS) else values).append((len(header), tag.data))
            header += tag.data[: struct.calcsize(offset_format)].ljust(struct.calcsize(offset_format), b"\0")
        link_position = len(header)
        header += bytes(struct.calcsize(offset_format))
        _append_values(header, values, offset_format)
    _append_values(header, tables, offset_format)
    return bytes(header)


def _append_values(header: bytearray, values: list[tuple[int, bytes]], offset_format: str) -> None:
    for pointer, data in values:
        header += bytes(len(header) % 2)
        struct.pack_into(f"<{offset_format}", header, pointer, len(header))
        header += data


def _build_directories(
    tags: dict[int, Tag], levels: Sequence[Level], is_bigtiff: bool, position: int
) -> list[dict[int, Tag]]:
    """In GDAL's order: the image, its mask, the overviews, their masks."""
    coding = {code: tags[code] for code in _CODING if code in tags}
    mask_coding = {code: _create_tag(_SHORT, value) for code, value in _MASK_CODING.items()}
    mask_coding |= {code: tags[code] for code in _TILE_SHAPE}
    images: list[dict[int, Tag]] = []
    masks: list[dict[int, Tag]] = []
    for depth, level in reversed(list(enumerate(levels))):
        ends = position + np.cumsum(level.sizes, dtype=np.int64).reshape(level.sizes.shape)
        position = int(ends.flat[-1])
        for plane in range(level.sizes.shape[2]):
            sizes = level.sizes[..., plane]
            directory = dict(mask_coding if plane else coding if depth else tags)
            directory[_SUBFILE] = _create_tag(_LONG, _REDUCED * bool(depth) + _MASK * plane)
            directory[_WIDTH] = _create_tag(_LONG, level.bounds.width)
            directory[_HEIGHT] = _create_tag(_LONG, level.bounds.height)
            directory[_OFFSETS] = _create_tag(
                _LONG8 if is_bigtiff else _LONG, ends[..., plane] - sizes + LEADER_SIZE
            )
            directory[_BYTE_COUNTS] = _create_tag(_LONG, sizes - LEADER_SIZE - TRAILER_SIZE)
            (masks if plane else images).insert(0, directory)
    return images[:1] + masks[:1] + images[1:] + masks[1:]


def _create_tag(field_type: int, values: int | np.ndarray) -> Tag:
    array = np.asarray(values).astype({_SHORT: "<u2", _LONG: "<u4", _LONG8: "<u8"}[field_type])
    return Tag(field_type, array.size, array.tobytes())


def _build_ghost_area(has_mask: bool) -> bytes:
    """Return the text by which GDAL recognises a COG. The space after NO lets GDAL change it to YES."""
    lines = [
        "LAYOUT=IFDS_BEFORE_DATA\n",
        "BLOCK_ORDER=ROW_MAJOR\n",
        "BLOCK_LEADER=SIZE_AS_UINT4\n",
        "BLOCK_TRAILER=LAST_4_BYTES_REPEATED\n",
        "KNOWN_INCOMPATIBLE_EDITION=NO\n ",
        "MASK_INTERLEAVED_WITH_IMAGERY=YES\n" * has_mask,
    ]
    text = "".join(lines)
    return f"GDAL_STRUCTURAL_METADATA_SIZE={len(text):06} bytes\n{text}".encode()
