"""Compressing one tile. DEFLATE, ZSTD and JPEG have fast paths; GDAL encodes every other codec."""

import io
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import rasterio
import tifffile
from isal import isal_zlib
from rasterio.io import MemoryFile

from tsdehaze.outputs.codecs.deflate import compress_rows
from tsdehaze.outputs.geotiff.creation_options import CreationOptions
from tsdehaze.raster.bands import RGB
from tsdehaze.raster.io.deflate_tiles import TileLayout
from tsdehaze.raster.profile import Band, RasterProfile

_DEFAULT_ZSTD_LEVEL = 1  # on dehazed imagery, twelve times as fast as GDAL's 9, and 7% larger


@dataclass(frozen=True)
class TileCodec:
    creation_options: CreationOptions
    dtype: str
    band_count: int
    photometric: str

    @classmethod
    def from_options(cls, creation_options: CreationOptions, profile: RasterProfile) -> "TileCodec":
        interpretations = tuple(band.color_interpretation for band in profile.bands)
        if (
            creation_options.compress == "JPEG"
            and len(interpretations) == 3
            and profile.colour_bands == (0, 1, 2)
        ):
            photometric = "YCBCR"
        else:
            photometric = (
                "RGB" if interpretations[:3] == RGB or creation_options.compress == "WEBP" else "MINISBLACK"
            )
        return cls(creation_options, profile.dtype, len(interpretations), photometric)

    @property
    def copyable_layout(self) -> TileLayout | None:
        """The layout of an input whose unchanged tiles need not be encoded again."""
        options = self.creation_options
        if options.compress != "DEFLATE" or options.level or options.nbits or self.dtype != "uint8":
            return None
        return TileLayout(options.block_size, options.block_size, self.band_count, options.predictor)

    def get_gdal_profile(self) -> dict[str, object]:
        """Return the arguments of `rasterio.open` that create a GeoTIFF of one tile."""
        tile_size = self.creation_options.block_size
        shape = {"width": tile_size, "height": tile_size, "count": self.band_count, "dtype": self.dtype}
        return {
            "driver": "GTiff",
            **shape,
            "PHOTOMETRIC": self.photometric,
            **self.creation_options.to_gtiff_options(),
        }

    def encode(self, pixels: np.ndarray) -> bytes:
        """`pixels` smaller than a tile are padded at the right and the bottom."""
        first_pixel = pixels[0, 0].tobytes()
        if pixels[-1, -1].tobytes() == first_pixel and pixels.tobytes() == first_pixel * pixels[..., 0].size:
            return _encode_constant_tile(self, first_pixel)
        # Lossy codecs would ring at a step to black.
        return self._encode_full_tile(
            _pad_tile(
                pixels,
                self.creation_options.block_size,
                "edge" if self.creation_options.is_lossy else "constant",
            )
        )

    def encode_mask(self, valid: np.ndarray | None) -> bytes:
        tile_size = self.creation_options.block_size
        if valid is None:
            return isal_zlib.compress(b"\xff" * (tile_size * tile_size // 8))
        return isal_zlib.compress(np.packbits(_pad_tile(valid[..., None], tile_size, "constant")).data)

    def _encode_full_tile(self, tile: np.ndarray) -> bytes:
        creation_options = self.creation_options
        if creation_options.compress == "DEFLATE" and not (creation_options.level or creation_options.nbits):
            return compress_rows(_apply_predictor(tile, creation_options.predictor))
        if creation_options.compress == "ZSTD" and not creation_options.nbits:
            from imagecodecs import zstd_encode

            rows = _apply_predictor(tile, creation_options.predictor)
            return bytes(zstd_encode(rows, creation_options.level or _DEFAULT_ZSTD_LEVEL))
        if self.photometric == "YCBCR":
            from imagecodecs import jpeg8_encode  # six times as fast as a tile through GDAL

            return bytes(
                jpeg8_encode(np.ascontiguousarray(tile), creation_options.quality, subsampling="420")
            )
        with rasterio.Env(), MemoryFile() as memory:
            with memory.open(**self.get_gdal_profile()) as dataset:
                dataset.write(tile.transpose(2, 0, 1))
            content = memory.read()
        with tifffile.TiffFile(io.BytesIO(content)) as tiff:
            page = tiff.pages.first
            return content[page.dataoffsets[0] :][: page.databytecounts[0]]


def get_stored_profile(profile: RasterProfile, creation_options: CreationOptions) -> RasterProfile:
    """Lossy codecs alter nodata and alpha values, so validity is stored in a lossless mask instead."""
    if not (creation_options.is_lossy and profile.supports_nodata):
        return profile
    if profile.alpha_band is not None and creation_options.compress == "WEBP":  # whose alpha is lossless
        return replace(profile, nodata=None)
    kept_indices = [index for index in range(len(profile.bands)) if index != profile.alpha_band]
    bands: tuple[Band, ...] = tuple(profile.bands[index] for index in kept_indices)
    colour = tuple(kept_indices.index(index) for index in profile.colour_bands)
    return replace(
        profile, bands=bands, colour_bands=colour, alpha_band=None, nodata=None, has_mask_band=True
    )


@lru_cache(maxsize=16)
def _encode_constant_tile(codec: TileCodec, pixel: bytes) -> bytes:
    tile_size = codec.creation_options.block_size
    return codec._encode_full_tile(np.tile(np.frombuffer(pixel, codec.dtype), (tile_size, tile_size, 1)))


def _pad_tile(pixels: np.ndarray, tile_size: int, mode: str) -> np.ndarray:
    height, width = pixels.shape[:2]
    if (height, width) == (tile_size, tile_size):
        return pixels
    return np.pad(pixels, ((0, tile_size - height), (0, tile_size - width), (0, 0)), mode)  # type: ignore[call-overload]


def _apply_predictor(tile: np.ndarray, predictor: int) -> np.ndarray:
    """Apply TIFF 6.0 section 14 (predictor 2) or Technical Note 3 (predictor 3). Return (row, byte) data."""
    height, _, band_count = tile.shape
    if predictor == 3:  # each row's bytes, gathered by significance
        tile = tile.view(np.uint8).reshape(height, -1, tile.itemsize)[..., ::-1].transpose(0, 2, 1)
        tile = tile.reshape(height, -1, band_count)
    if predictor > 1:
        samples = tile.view(f"u{tile.itemsize}")
        tile = np.empty(samples.shape, samples.dtype)
        tile[:, 0] = samples[:, 0]
        np.subtract(samples[:, 1:], samples[:, :-1], out=tile[:, 1:])
    return np.ascontiguousarray(tile).reshape(height, -1).view(np.uint8)
