"""EXIF and TIFF orientation, which GDAL does not apply."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio.io import DatasetReader

from tsdehaze.core.rect import Rect

ORIENTATION_KEY = "EXIF_Orientation"
_ORIENTATION_TAG = 274


class Orientation(NamedTuple):
    """From stored to displayed pixels: the flips come first, then the transposition."""

    flip_rows: bool = False
    flip_columns: bool = False
    transpose: bool = False

    def orient_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        return (shape[1], shape[0]) if self.transpose else shape

    def orient_array(self, stored: np.ndarray) -> np.ndarray:
        flipped = stored[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]
        return np.ascontiguousarray(flipped.swapaxes(0, 1) if self.transpose else flipped)

    def restore_array(self, displayed: np.ndarray) -> np.ndarray:
        """Invert `orient_array`."""
        flipped = displayed.swapaxes(0, 1) if self.transpose else displayed
        return np.ascontiguousarray(
            flipped[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]
        )

    def to_stored_rect(self, rect: Rect, displayed_shape: tuple[int, int]) -> Rect:
        return self._flip_rect(self._transpose_rect(rect), self.orient_shape(displayed_shape))

    def to_displayed_rect(self, rect: Rect, stored_shape: tuple[int, int]) -> Rect:
        return self._transpose_rect(self._flip_rect(rect, stored_shape))

    def _transpose_rect(self, rect: Rect) -> Rect:
        return rect.transpose() if self.transpose else rect

    def _flip_rect(self, rect: Rect, shape: tuple[int, int]) -> Rect:
        top = shape[0] - rect.bottom if self.flip_rows else rect.top
        left = shape[1] - rect.right if self.flip_columns else rect.left
        return Rect.from_size(*rect.shape, top, left)


IDENTITY = Orientation()
_BY_EXIF_VALUE = {
    "2": Orientation(flip_columns=True),
    "3": Orientation(flip_rows=True, flip_columns=True),
    "4": Orientation(flip_rows=True),
    "5": Orientation(transpose=True),
    "6": Orientation(flip_rows=True, transpose=True),
    "7": Orientation(flip_rows=True, flip_columns=True, transpose=True),
    "8": Orientation(flip_columns=True, transpose=True),
}


def read_orientation(dataset: DatasetReader) -> Orientation:
    value = dataset.tags().get(ORIENTATION_KEY)
    if value is None and dataset.driver in ("GTiff", "PNG", "WEBP") and Path(dataset.name).is_file():
        with suppress(OSError, ValueError, TypeError, SyntaxError, struct.error):  # a corrupt tag is ignored
            value = _read_orientation_tag(dataset)
    return _BY_EXIF_VALUE.get(str(value).strip(), IDENTITY)


def _read_orientation_tag(dataset: DatasetReader) -> int | None:
    """For the formats whose tag GDAL does not expose."""
    if dataset.driver == "GTiff":
        from tifffile import TiffFile

        with TiffFile(dataset.name) as tiff:
            return int(tiff.pages.first.tags.valueof(_ORIENTATION_TAG, 1))
    from PIL import Image, PngImagePlugin, WebPImagePlugin

    # Unlike Image.open, these have no limit on the pixel count.
    image_class = PngImagePlugin.PngImageFile if dataset.driver == "PNG" else WebPImagePlugin.WebPImageFile
    with image_class(dataset.name) as image:
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))  # getexif() would decode all pixels
        return exif.get(_ORIENTATION_TAG)
