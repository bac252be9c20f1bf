"""The `Raster` protocol, with its profile and block types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.value_range import ValueRange

if TYPE_CHECKING:
    from affine import Affine
    from rasterio.control import GroundControlPoint
    from rasterio.crs import CRS

    from tsdehaze.raster.display_curve import DisplayCurve
    from tsdehaze.raster.grade import Grade
    from tsdehaze.raster.io.orientation import Orientation

type Tags = Mapping[str, str]
XMP = "xml:XMP"  # a metadata domain, and its only key


@dataclass(frozen=True)
class Band:
    """The metadata of one band. `color_interpretation` is the name of a rasterio `ColorInterp`."""

    color_interpretation: str = "undefined"
    description: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    unit: str | None = None
    tags: Tags = field(default_factory=dict)


class Calibration(NamedTuple):
    """From a provider's metadata: reflectance = (value - `black_level`) * `scale`."""

    scale: float
    black_level: float


class ProductInfo(NamedTuple):
    """Of a provider's product. `cloud_flags` is 255 where its mask has cloud, on the mask's own grid."""

    description: str
    cloud_flags: Raster | None = None


class JpegOrigin(NamedTuple):
    """The JPEG file that a raster's pixels come from, and the orientation that was applied to them."""

    path: str
    orientation: Orientation


@dataclass(frozen=True)
class Georeference:
    """An affine transform or GCPs. RPCs are in `RasterProfile.tags`, in the domain "RPC"."""

    crs: CRS | None = None
    transform: Affine | None = None
    gcps: tuple[GroundControlPoint, ...] = ()
    gcp_crs: CRS | None = None


@dataclass(frozen=True)
class RasterProfile:
    """The metadata of a raster. Band indices are 0-based."""

    height: int
    width: int
    dtype: str
    bands: tuple[Band, ...]
    colour_bands: tuple[int, ...]  # red, green and blue, or grey alone
    alpha_band: int | None = None
    opaque_alpha: float = 255  # the alpha of a fully visible pixel
    nodata: float | None = None
    has_mask_band: bool = False  # whether validity needs a mask band to be stored
    nbits: int | None = None
    value_range: ValueRange = field(default_factory=ValueRange)  # above 8 bits, set by the statistics stage
    georeference: Georeference = field(default_factory=Georeference)
    tags: Mapping[str, Tags] = field(default_factory=dict)  # by GDAL metadata domain; "" is the default
    calibration: Calibration | None = None  # unlike the bands' scale and offset, not written to the output
    is_nodata_inferred: bool = False
    valid_range: tuple[float, float] | None = None  # colour values outside are fill, whatever `nodata` is
    candidate_ranges: tuple[tuple[str, ValueRange], ...] = ()  # by label, if an offset is suspected
    product: ProductInfo | None = field(default=None, compare=False, repr=False)
    jpeg_origin: JpegOrigin | None = field(default=None, compare=False)
    # The paths of a tile directory's JPEG files, by level, row and column.
    jpeg_tiles: Mapping[tuple[int, int, int], str] = field(default_factory=dict, compare=False, repr=False)
    display_curve: DisplayCurve | None = None  # to 8 bits; None maps `value_range` linearly
    grade: Grade | None = None  # applied with the correction

    @property
    def units(self) -> tuple[tuple[float, float], ...]:
        """The effective scale and offset of each band."""
        if self.calibration and self.calibration.black_level:
            scale, black_level = self.calibration
            return ((scale, -black_level * scale),) * len(self.bands)
        return tuple((band.scale, band.offset) for band in self.bands)

    @property
    def bounds(self) -> Rect:
        return Rect.from_size(self.height, self.width)

    @property
    def pixel_bytes(self) -> int:
        return len(self.bands) * np.dtype(self.dtype).itemsize

    @property
    def raw_bytes(self) -> int:
        return self.bounds.area * self.pixel_bytes

    @property
    def supports_nodata(self) -> bool:
        """Whether the raster can mark a pixel invalid, by mask band, alpha or nodata."""
        return self.has_mask_band or self.alpha_band is not None or self.nodata is not None

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and highest value that a sample can hold."""
        if np.dtype(self.dtype).kind == "f":
            return -np.inf, np.inf
        info = np.iinfo(self.dtype)
        return info.min, 2**self.nbits - 1 if self.nbits else info.max

    def can_represent(self, value: float) -> bool:
        low, high = self.limits
        return np.dtype(self.dtype).kind == "f" or (low <= value <= high and value == int(value))

    @property
    def region_size(self) -> int:
        """The side length of one task's region. It shrinks as `pixel_bytes` grows, to bound memory."""
        return 2048 if self.pixel_bytes <= 8 else 1024 if self.pixel_bytes <= 32 else 512

    def create_empty_block(self, rect: Rect) -> Block:
        """Return a new block in which every pixel is invalid."""
        pixels = np.zeros((*rect.shape, len(self.bands)), self.dtype)
        fill_value = np.nan if self.nodata is None and pixels.dtype.kind == "f" else self.nodata
        if fill_value:
            pixels.fill(fill_value)
            if self.alpha_band is not None:
                pixels[..., self.alpha_band] = 0
        return Block(pixels, np.zeros(rect.shape, bool))


class Block(NamedTuple):
    """Pixels as (row, column, band), the order that OpenCV and the codecs use.

    `valid` (row, column) combines nodata, NaN, alpha and mask; None means that every pixel is valid.
    """

    pixels: np.ndarray
    valid: np.ndarray | None = None

    @property
    def is_empty(self) -> bool:
        return self.valid is not None and not self.valid.any()

    def get_view(self, index: tuple[slice, slice]) -> Block:
        valid = None if self.valid is None or self.valid[index].all() else self.valid[index]
        return Block(self.pixels[index], valid)


class Raster(Protocol):
    """A picklable raster that any thread or process may read in any order."""

    @property
    def profile(self) -> RasterProfile: ...

    def read(self, rect: Rect) -> Block:
        """Return new, contiguous arrays for `rect`, which must lie within the bounds."""
