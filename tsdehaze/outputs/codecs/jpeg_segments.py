"""Copying the metadata segments of a JPEG file, which GDAL would rewrite with losses or drop."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_START_OF_IMAGE = b"\xff\xd8"
_APP0, _APP1, _APP2, _APP13, _COMMENT, _START_OF_SCAN = 0xE0, 0xE1, 0xE2, 0xED, 0xFE, 0xDA


def read_metadata_segments(path: Path) -> bytes:
    """Return the EXIF, XMP, ICC, IPTC and comment segments. Others describe the encoding or appended images."""
    with path.open("rb") as file:
        return b"".join(
            segment
            for segment in _iter_segments(file)
            if segment[1] in (_APP1, _APP13, _COMMENT)
            or (segment[1] == _APP2 and segment.startswith(b"ICC_PROFILE", 4))
        )


def insert_metadata_segments(source_path: Path, segments: bytes, path: Path) -> None:
    """Copy the JPEG file `source_path`, which has no metadata, to `path` with `segments`."""
    with source_path.open("rb") as source, path.open("wb") as target:
        first = next(_iter_segments(source))
        # EXIF must be the first segment, so it replaces the JFIF segment.
        has_exif = segments.startswith(b"Exif", 4)
        ordered = (segments, first) if first[1] != _APP0 else (segments,) if has_exif else (first, segments)
        target.write(b"".join((_START_OF_IMAGE, *ordered)))
        shutil.copyfileobj(source, target)


def _iter_segments(file: BinaryIO) -> Iterator[bytes]:
    """Yield each segment before the first scan, with its marker and length."""
    if file.read(2) != _START_OF_IMAGE:
        return
    while len(header := file.read(4)) == 4 and header[0] == 0xFF and header[1] != _START_OF_SCAN:
        if header[1] == 0xFF:  # a fill byte
            file.seek(-3, 1)
        else:
            yield header + file.read(max(int.from_bytes(header[2:]) - 2, 0))
