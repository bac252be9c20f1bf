"""Creation options, under the names of GDAL's COG and GTiff drivers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tsdehaze.core.errors import OptionError
from tsdehaze.raster.profile import RasterProfile

# For each codec, the GTiff option that LEVEL sets, and its highest value.
_LEVEL_OPTIONS = {
    "DEFLATE": ("ZLEVEL", 12),
    "ZSTD": ("ZSTD_LEVEL", 22),
    "LZMA": ("LZMA_PRESET", 9),
    "LERC_DEFLATE": ("ZLEVEL", 12),
    "LERC_ZSTD": ("ZSTD_LEVEL", 22),
}
_CODECS = (*_LEVEL_OPTIONS, "LZW", "JPEG", "WEBP", "LERC", "PACKBITS", "NONE")
_PREDICTOR_CODECS = ("DEFLATE", "ZSTD", "LZW", "LZMA")
_SYNONYMS = {
    **{name: "LEVEL" for name, _ in _LEVEL_OPTIONS.values()},
    "JPEG_QUALITY": "QUALITY",
    "WEBP_LEVEL": "QUALITY",
    "BLOCKXSIZE": "BLOCKSIZE",
    "BLOCKYSIZE": "BLOCKSIZE",
    "OVERVIEW_RESAMPLING": "RESAMPLING",
}
_YES, _NO = ("YES", "TRUE", "ON"), ("NO", "FALSE", "OFF")
# Common GDAL options, accepted only with the values that this writer always uses.
_FIXED_OPTIONS = {"TILED": _YES, "SPARSE_OK": _NO, "INTERLEAVE": ("PIXEL",), "RESAMPLING": ("AVERAGE",)}
_OPTION_NAMES = "COMPRESS, LEVEL, PREDICTOR, QUALITY, MAX_Z_ERROR, BLOCKSIZE, BIGTIFF and OVERVIEWS"


@dataclass(frozen=True)
class CreationOptions:
    compress: str = "DEFLATE"
    level: int | None = None
    predictor: int = 1
    quality: int = 90
    max_error: float = 0.0
    nbits: int | None = None
    block_size: int = 512
    bigtiff: str = "IF_SAFER"
    has_overviews: bool = True

    @property
    def is_lossy(self) -> bool:
        return (
            self.compress == "JPEG" or (self.compress == "WEBP" and self.quality < 100) or self.max_error > 0
        )

    def to_gtiff_options(self) -> dict[str, object]:
        options: dict[str, object] = {"COMPRESS": self.compress, "TILED": "YES", "INTERLEAVE": "PIXEL"}
        options |= {"BLOCKXSIZE": self.block_size, "BLOCKYSIZE": self.block_size, "ENDIANNESS": "LITTLE"}
        if self.level is not None:
            options[_LEVEL_OPTIONS[self.compress][0]] = self.level
        if self.predictor > 1:
            options["PREDICTOR"] = self.predictor
        if self.nbits:
            options["NBITS"] = self.nbits
        if self.compress == "JPEG":  # mode 0 stores the tables in each tile
            options |= {"JPEG_QUALITY": self.quality, "JPEGTABLESMODE": 0}
        elif self.compress == "WEBP":
            options |= {"WEBP_LEVEL": self.quality} if self.is_lossy else {"WEBP_LOSSLESS": "YES"}
        elif self.compress.startswith("LERC"):
            options["MAX_Z_ERROR"] = self.max_error
        return options


def parse_creation_options(
    co: Mapping[str, str], profile: RasterProfile, *, has_overviews: bool = True
) -> CreationOptions:
    parser = _OptionParser(co)
    compress = parser.pop_choice("COMPRESS", _CODECS, "DEFLATE")
    _check_bands(compress, profile)
    is_float = np.dtype(profile.dtype).kind == "f"
    packs_bits = compress in (*_PREDICTOR_CODECS, "PACKBITS", "NONE") and profile.nbits not in (8, 16, 32)
    nbits = profile.nbits if packs_bits else None
    predictor = 1
    if compress in _PREDICTOR_CODECS and not nbits:
        default_predictor = 3 if is_float else 2
        predictors = {
            "1": 1,
            "2": 2,
            "STANDARD": 2,
            **dict.fromkeys(_YES, default_predictor),
            **dict.fromkeys(_NO, 1),
        }
        predictors |= {"3": 3, "FLOATING_POINT": 3} if is_float else {}
        predictor = predictors[parser.pop_choice("PREDICTOR", tuple(predictors), "YES")]
    if compress == "JPEG":
        parser.pop_choice("PHOTOMETRIC", ("YCBCR",), "YCBCR")
    is_lossless_webp = compress == "WEBP" and parser.pop_choice("WEBP_LOSSLESS", _YES + _NO, "NO") in _YES
    quality = parser.pop_number("QUALITY", 1, 100) if compress in ("JPEG", "WEBP") else None
    level = parser.pop_number("LEVEL", 1, _LEVEL_OPTIONS[compress][1]) if compress in _LEVEL_OPTIONS else None
    block_size = int(parser.pop_number("BLOCKSIZE", 16, 4096) or 512)
    if block_size % 16:
        raise OptionError(
            f"--co BLOCKSIZE={block_size} is not a multiple of 16; choose one, such as 256 or 512."
        )
    creation_options = CreationOptions(
        compress,
        level=int(level) if level else None,
        predictor=predictor,
        quality=100 if is_lossless_webp else int(quality or 90),
        max_error=(parser.pop_number("MAX_Z_ERROR", 0, np.inf) or 0) if compress.startswith("LERC") else 0,
        nbits=nbits,
        block_size=block_size,
        bigtiff=parser.pop_choice("BIGTIFF", ("YES", "NO", "IF_NEEDED", "IF_SAFER"), "IF_SAFER"),
        has_overviews=parser.pop_choice(
            "OVERVIEWS", ("AUTO", "IGNORE_EXISTING", "NONE"), "AUTO" if has_overviews else "NONE"
        )
        != "NONE",
    )
    for key, values in _FIXED_OPTIONS.items():
        parser.pop_choice(key, values, values[0])
    parser.remaining.pop("NUM_THREADS", None)
    if parser.remaining:
        raise OptionError(
            f"--co {next(iter(parser.remaining))} is unknown, or does not apply to this raster in {compress}; "
            f"the options are {_OPTION_NAMES}."
        )
    return creation_options


def _check_bands(compress: str, profile: RasterProfile) -> None:
    band_count = len(profile.bands)
    if compress == "JPEG":
        is_supported, requirement = (
            band_count - (profile.alpha_band is not None) <= 4,
            "at most four 8-bit bands",
        )
    elif compress == "WEBP":
        is_supported, requirement = (
            band_count == 3 or (band_count == 4 and profile.alpha_band == 3),
            "8-bit RGB or RGBA",
        )
    else:
        return
    if not is_supported or profile.dtype != "uint8":
        raise OptionError(
            f"--co COMPRESS={compress} needs {requirement}, not {band_count} of {profile.dtype}; "
            "add --rgb8, or choose a lossless codec."
        )


class _OptionParser:
    """Removes each option as it is parsed, so that the remaining ones can be rejected."""

    def __init__(self, co: Mapping[str, str]) -> None:
        self.remaining: dict[str, str] = {}
        for name, value in co.items():
            key, text = _SYNONYMS.get(name.strip().upper(), name.strip().upper()), str(value).strip().upper()
            if self.remaining.setdefault(key, text) != text:
                raise OptionError(f"--co gives {key} both as {self.remaining[key]} and as {text}; keep one.")

    def pop_choice(self, key: str, values: tuple[str, ...], default: str) -> str:
        value = self.remaining.pop(key, default)
        if value not in values:
            raise OptionError(f"--co {key}={value} cannot be written; choose {' or '.join(values)}.")
        return value

    def pop_number(self, key: str, low: float, high: float) -> float | None:
        if (text := self.remaining.pop(key, None)) is None:
            return None
        try:
            if low <= float(text) <= high:
                return float(text)
        except ValueError:
            pass
        raise OptionError(f"--co {key}={text} cannot be written; give a number from {low:g} to {high:g}.")
