"""Reading a TIFF's first IFD, about fifty times faster than GDAL opens the file."""

import os
import struct
from typing import BinaryIO, NamedTuple

from tsdehaze.core.object_clients import has_object_client
from tsdehaze.core.object_storage import fetch_object_info, is_object_url, open_object

_FORMATS = {1: "B", 2: "s", 3: "H", 4: "I", 12: "d", 16: "Q"}
_MAX_VALUE_COUNT = 2**26


class Header(NamedTuple):
    file_size: int
    values: dict[int, tuple]  # by tag; text is one value of bytes


def read_header(path: str, codes: frozenset[int]) -> Header | None:
    """Return the values of the tags in `codes`, or None if `path` is not a readable TIFF."""
    try:
        if is_object_url(path):
            info = fetch_object_info(path) if has_object_client() else None
            return info and Header(info.size, _read_tags(open_object(path, info.size), codes))
        with open(path, "rb") as file:  # noqa: PTH123
            return Header(os.fstat(file.fileno()).st_size, _read_tags(file, codes))
    except (OSError, ValueError, KeyError, OverflowError, struct.error):
        return None


def _read_tags(file: BinaryIO, codes: frozenset[int]) -> dict[int, tuple]:
    prefix = file.read(16)
    byte_order = {b"II": "<", b"MM": ">"}[prefix[:2]]
    offset_format, count_format, offset_position = {42: ("I", "H", 4), 43: ("Q", "Q", 8)}[
        struct.unpack_from(byte_order + "H", prefix, 2)[0]
    ]
    file.seek(struct.unpack_from(byte_order + offset_format, prefix, offset_position)[0])
    (count,) = struct.unpack(byte_order + count_format, file.read(struct.calcsize(count_format)))
    entry = struct.Struct(f"{byte_order}HH{offset_format}{struct.calcsize(offset_format)}s")
    values = {}
    for code, field_type, length, inline in entry.iter_unpack(file.read(min(count, 4096) * entry.size)):
        if code in codes:
            value_format = f"{byte_order}{min(length, _MAX_VALUE_COUNT)}{_FORMATS[field_type]}"
            if (size := struct.calcsize(value_format)) > len(inline):
                file.seek(struct.unpack(byte_order + offset_format, inline)[0])
                inline = file.read(size)
            values[code] = struct.unpack_from(value_format, inline)
    return values
