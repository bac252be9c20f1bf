"""Decoding tile files with Pillow and imagecodecs, which open a small file several times faster than GDAL."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from tsdehaze.core.errors import ReadError

_DECODING_ERRORS = (OSError, ValueError, SyntaxError, RuntimeError)


def read_tile_size(path: str) -> tuple[int, int] | None:
    """Return the height and width, or None if `path` is not a readable image."""
    from PIL import Image

    with suppress(*_DECODING_ERRORS, Image.DecompressionBombError), Image.open(path) as image:
        return image.height, image.width
    return None


def read_tile_image(path: str, shape: tuple[int, int]) -> np.ndarray:
    """Return uint8 RGB, or RGBA if the file has transparency. Raises ReadError unless the tile has `shape`."""
    import imagecodecs
    from PIL import Image

    try:
        if path.endswith(".jp2"):
            pixels = imagecodecs.jpeg2k_decode(Path(path).read_bytes(), numthreads=1)
            if pixels.dtype != np.uint8:
                raise ValueError(f"it is {pixels.dtype}, not 8-bit")
            pixels = np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels
        else:
            with Image.open(path) as image:
                if image.mode.startswith(("I", "F")):
                    raise ValueError("it is not 8-bit")
                mode = "RGBA" if image.has_transparency_data else "RGB"
                pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        if pixels.shape[:2] != shape:
            raise ValueError(f"it is {pixels.shape[1]} x {pixels.shape[0]} px, not {shape[1]} x {shape[0]}")
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise ReadError(
            f"The tile {path} cannot be read ({error}); download it again, or delete it."
        ) from error
    return pixels
