"""DirectDraw Surface files with BC1 or BC3 blocks and a complete mipmap chain."""

import struct
from collections.abc import Iterator

import cv2
import imagecodecs
import numpy as np

from tsdehaze.outputs.images import Image, add_alpha, dilate_colour, downsample_image, is_opaque

MAGIC = b"DDS "
# Magic, size, flags, height, width, linear size, depth, level count, reserved; pixel format; capabilities.
_HEADER = struct.Struct("<4s7I44s2I4s20xI16x")
_HEADER_FLAGS = 0xA1007  # CAPS, HEIGHT, WIDTH, PIXELFORMAT, MIPMAPCOUNT and LINEARSIZE
_FOURCC_FLAG = 4
# TEXTURE and MIPMAP. X-Plane's DDSTool sets COMPLEX only to mark a gamma of 1.8.
_CAPABILITIES = 0x401000
_BC1, _BC3 = b"DXT1", b"DXT5"
_BLOCK_BYTES = {_BC1: 8, _BC3: 16}
_STRIP_HEIGHT = 256  # rows downsampled at a time


def build_dds(image: Image, software: bytes) -> bytes:
    """Encode RGB as BC1 and RGBA as BC3, top row first. Both sides of `image` must be powers of two."""
    fourcc = _BC1 if is_opaque(image) else _BC3
    levels = [_compress_level(level, fourcc) for level in iter_mipmaps(image)]
    sizes = (*image.shape[:2], len(levels[0]), 0, len(levels))
    header = _HEADER.pack(
        MAGIC, 124, _HEADER_FLAGS, *sizes, software, 32, _FOURCC_FLAG, fourcc, _CAPABILITIES
    )
    return b"".join((header, *levels))


def iter_mipmaps(image: Image) -> Iterator[Image]:
    """Yield the RGBA levels down to 1x1, with the colour of visible pixels dilated into transparent ones."""
    level = add_alpha(dilate_colour(image))
    yield level
    while max(level.shape[:2]) > 1:
        level = _halve_level(level, has_alpha=not is_opaque(image))
        yield level


def _halve_level(level: Image, *, has_alpha: bool) -> Image:
    """Average 2x2 squares. Where their alpha varies, the colour is weighted by it."""
    if 1 in level.shape[:2]:
        level = level.repeat(2, axis=level.shape.index(1))
    result = cv2.resize(level, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    for top in range(0, len(result) if has_alpha else 0, _STRIP_HEIGHT):
        strip = result[top : top + _STRIP_HEIGHT]
        is_translucent = cv2.inRange(cv2.extractChannel(strip, 3), 1, 254)  # type: ignore[call-overload]
        if (points := cv2.findNonZero(is_translucent)) is not None:
            columns, rows = points.reshape(-1, 2).T
            squares = level[2 * top : 2 * (top + _STRIP_HEIGHT)].reshape(len(strip), 2, -1, 2, 4)
            strip[rows, columns] = downsample_image(squares[rows, :, columns].reshape(-1, 2, 4))[:, 0]
    return result


def _compress_level(level: Image, fourcc: bytes) -> bytes:
    import ispc_texcomp

    height, width = (max(length, 4) for length in level.shape[:2])
    if (height, width) != level.shape[:2]:  # a block is 4x4
        level = np.tile(level, (height // level.shape[0], width // level.shape[1], 1))
    level = np.ascontiguousarray(level)
    compress = ispc_texcomp.compress_blocks_bc1 if fourcc == _BC1 else ispc_texcomp.compress_blocks_bc3
    blocks = compress(ispc_texcomp.RGBASurface(level.data, width, height))
    return blocks[: height * width // 16 * _BLOCK_BYTES[fourcc]]  # for BC1, the second half is unused


def has_alpha_blocks(data: bytes) -> bool:
    return data[84:88] == _BC3


def decode_dds(data: bytes) -> Image:
    """Return the first level. Raise ValueError unless `data` is BC1 or BC3 with every mipmap level."""
    if len(data) < _HEADER.size:
        raise ValueError("the header is truncated")
    _, _, _, height, width, _, _, level_count, _, _, _, fourcc, _ = _HEADER.unpack_from(data)
    if fourcc not in _BLOCK_BYTES:
        raise ValueError("it is neither BC1 nor BC3")
    if level_count != (expected_count := max(height, width).bit_length()):
        raise ValueError(f"it has {level_count} mipmap levels, not {expected_count}")
    sizes = [
        max(height >> level + 2, 1) * max(width >> level + 2, 1) * _BLOCK_BYTES[fourcc]
        for level in range(level_count)
    ]
    if len(data) != _HEADER.size + sum(sizes):
        raise ValueError(f"it has {len(data):,} bytes, not {_HEADER.size + sum(sizes):,}")
    blocks = memoryview(data)[_HEADER.size :][: sizes[0]]
    pixels = imagecodecs.bcn_decode(blocks, 1 if fourcc == _BC1 else 3, shape=(height, width, 4))
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB) if fourcc == _BC1 else pixels
