"""The digest of a file's content. It equals the S3 ETag that the file gets from `aws s3 cp` or `upload_object`."""

import hashlib
import os

_MIN_PART_BYTES = 2**23
_MAX_PART_COUNT = 10_000


def choose_part_size(size: int) -> int | None:
    """Return the part size of a multipart upload of `size` bytes, or None for a single request."""
    part_size = _MIN_PART_BYTES
    while size > part_size * _MAX_PART_COUNT:
        part_size *= 2
    return part_size if size >= _MIN_PART_BYTES else None


def compute_content_digest(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:  # noqa: PTH123 (pathlib is too slow for large batches)
        if (part_size := choose_part_size(os.fstat(file.fileno()).st_size)) is None:
            return hashlib.md5(file.read(), usedforsecurity=False).hexdigest()
        parts = [
            hashlib.md5(part, usedforsecurity=False).digest()
            for part in iter(lambda: file.read(part_size), b"")
        ]
    return f"{hashlib.md5(b''.join(parts), usedforsecurity=False).hexdigest()}-{len(parts)}"
