"""Encoding and decoding tiles.

Each tile carries `SIGNATURE` in a comment field. It distinguishes the tiles that tsdehaze wrote from those of other
programs, without a list of millions of paths.
"""

import struct

import cv2
import imagecodecs
import numpy as np
from affine import Affine

from tsdehaze.outputs.codecs import dds, fill_mask, jp2
from tsdehaze.outputs.codecs.png import build_png
from tsdehaze.outputs.images import Image, add_alpha, dilate_colour, is_opaque

SIGNATURE = b"tsdehaze tile 1."  # the number is the version of this convention
EXTENSIONS = {"png": "png", "png16": "png", "jpeg": "jpg", "webp": "webp", "jp2": "jp2", "dds": "dds"}
_MAGIC = {"png": b"\x89PNG", "jpg": b"\xff\xd8\xff", "webp": b"RIFF", "jp2": jp2.MAGIC, "dds": dds.MAGIC}
_TRAILERS = {"png": b"IEND\xaeB`\x82", "jpg": b"\xff\xd9"}
_UNSIGNED_JP2_SOFTWARE = b"tifffile.py"  # identifies the CDB tiles of the first release


def encode_png(image: Image) -> bytes:
    return build_png(image, SIGNATURE)


def encode_png16(image: Image) -> bytes:
    return build_png(add_alpha(image), SIGNATURE, depth=16)


def encode_jpeg(image: Image, quality: int) -> bytes:
    data = imagecodecs.jpeg8_encode(image, level=quality)
    comment = b"\xff\xfe" + struct.pack(">H", len(SIGNATURE) + 2) + SIGNATURE
    return b"".join((data[:20], comment, memoryview(data)[20:]))  # after the JFIF segment


def encode_webp(image: Image, quality: int) -> bytes:
    data = imagecodecs.webp_encode(np.ascontiguousarray(image), level=quality, lossless=False, method=2)
    chunks = bytes(data[12:])
    if not chunks.startswith(b"VP8X"):  # only the extended file format permits custom chunks
        canvas_size = b"".join((length - 1).to_bytes(3, "little") for length in image.shape[1::-1])
        chunks = b"VP8X" + struct.pack("<II", 10, 0) + canvas_size + chunks
    body = b"WEBP" + chunks + b"tsdh" + struct.pack("<I", len(SIGNATURE)) + SIGNATURE
    return b"RIFF" + struct.pack("<I", len(body)) + body


def encode_jp2(image: Image, quality: int, transform: Affine) -> bytes:
    return jp2.build_jp2(image, quality, transform, SIGNATURE)


def encode_image(image: Image, tile_format: str, quality: int) -> bytes:
    """Encode as `tile_format`. JPEG has no alpha, so an image with transparency is encoded as PNG instead."""
    if tile_format == "jpeg" and is_opaque(image):
        return encode_jpeg(image, quality)
    if tile_format == "dds":
        return dds.build_dds(image, SIGNATURE)
    image = dilate_colour(image)
    if tile_format == "webp":
        return encode_webp(image, quality)
    return encode_png16(image) if tile_format == "png16" else encode_png(image)


def is_signed(data: bytes) -> bool:
    if data.startswith(jp2.MAGIC):  # the Software tag in the GeoJP2 box
        geojp2_box = data[:1024].partition(jp2.GEOJP2_UUID)[2]
        return SIGNATURE in geojp2_box or _UNSIGNED_JP2_SOFTWARE in geojp2_box
    return SIGNATURE in data[:128] or data.endswith(SIGNATURE)


def may_have_alpha(data: bytes) -> bool:
    """Return whether `decode_image` can give an alpha band, from the headers alone."""
    match detect_extension(data):
        case "png":
            return data[25:26] not in (b"\0", b"\2")  # the colour type
        case "webp":
            return data[12:16] != b"VP8X" or bool(int.from_bytes(data[20:21]) & 0x10)  # the alpha flag
        case "dds":
            return dds.has_alpha_blocks(data)
        case "jpg" | "jp2":
            return bool(fill_mask.read_payload(data)) or _has_unrecorded_fill(data)
    return False


def _has_unrecorded_fill(data: bytes) -> bool:
    """Whether `data` is a CDB tile of release 0.1.0. Later ones have a fill payload, empty if they are opaque."""
    return data.startswith(jp2.MAGIC) and is_signed(data) and fill_mask.read_payload(data) is None


def detect_extension(data: bytes) -> str | None:
    return next((extension for extension, magic in _MAGIC.items() if data.startswith(magic)), None)


def decode_image(data: bytes, shape: tuple[int, int]) -> Image:
    """Decode a tile of the given (height, width), with flat fill as transparency.

    The message of a ValueError follows the tile's name.
    """
    extension = detect_extension(data)
    if extension is None:
        raise ValueError("is not an image")
    if not data.endswith(_TRAILERS.get(extension, b"")):  # the JPEG decoder accepts truncated data
        raise ValueError("is truncated")
    try:
        codec = {"jpg": "jpeg8", "jp2": "jpeg2k"}.get(extension, extension)
        pixels = dds.decode_dds(data) if codec == "dds" else getattr(imagecodecs, f"{codec}_decode")(data)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"cannot be decoded ({error})") from error
    if pixels.shape[:2] != shape:
        raise ValueError(f"is {pixels.shape[1]} x {pixels.shape[0]} px, not {shape[1]} x {shape[0]}")
    if extension == "png" and pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (3,)) + ((4,),) * (extension != "jp2"):
        raise ValueError("is neither 8-bit grey nor colour")
    image = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels
    if _has_unrecorded_fill(data):
        return fill_mask.mask_grey_fill(image)
    payload = fill_mask.read_payload(data) if extension in ("jpg", "jp2") else None
    return fill_mask.restore_alpha(image, payload) if payload else image
