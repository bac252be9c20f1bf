"""The output options of a job, and the choice of its format."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from tsdehaze.core.errors import OptionError
from tsdehaze.settings.formats import COMMON_OPTIONS, FORMATS, FormatSpec, find_format_by_suffix
from tsdehaze.settings.type_checks import coerce_fields

GRIDS = ("mercator", "geodetic")
TILE_FORMATS = ("png", "jpeg", "webp", "dds")
# The component selectors of a CDB's yearly, monthly and quarterly imagery.
SELECTORS_PATTERN = "S001_T001|S003_T0(?:0[1-9]|1[0-2])|S004_T00[1-4]"


@dataclass(frozen=True)
class OutputOptions:
    """Each field corresponds to the flag of the same name. None selects the format's default."""

    format: str | None = None
    co: Mapping[str, str] = field(default_factory=dict)
    dst_crs: str | None = None
    res: float | tuple[float, float] | str | None = None
    rgb8: bool = False
    sheet_size: int | None = None
    zoom: int | tuple[int, int] | str | None = None
    grid: str | None = None
    tile_format: str | None = None
    tile_size: int | None = None
    quality: int | None = None
    background: os.PathLike[str] | str | None = None
    provider: str | None = None
    merge: bool = False
    overwrite: bool = False
    selectors: str | None = None
    base_url: str | None = None
    attribution: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.background, tuple | list):
            object.__setattr__(self, "background", ",".join(map(str, self.background)))
        if isinstance(self.dst_crs, int) or hasattr(self.dst_crs, "to_wkt"):
            text = f"EPSG:{self.dst_crs}" if isinstance(self.dst_crs, int) else str(self.dst_crs)
            object.__setattr__(self, "dst_crs", text)
        coerce_fields(self)
        for name, choices in (("format", FORMATS), ("grid", GRIDS), ("tile_format", TILE_FORMATS)):
            if getattr(self, name) not in (None, *choices):
                raise OptionError(
                    f"{format_flag(name)} {getattr(self, name)} is unknown; choose one of {', '.join(choices)}."
                )
        for name, low, high in (("quality", 1, 100), ("sheet_size", 256, 65536), ("tile_size", 64, 16384)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and low <= value <= high):
                raise OptionError(f"{format_flag(name)} is {value}; give an integer from {low} to {high}.")
        if self.tile_size and self.tile_size.bit_count() != 1:
            raise OptionError(f"--tile-size is {self.tile_size}; give a power of two, such as 512.")
        if self.provider is not None and not re.fullmatch(r"[A-Za-z0-9_@-]{1,40}", self.provider):
            raise OptionError(
                f"--provider {self.provider!r} is not an Ortho4XP provider code; give one such as BI."
            )
        if self.selectors is not None and not re.fullmatch(SELECTORS_PATTERN, self.selectors):
            raise OptionError(
                f"--selectors {self.selectors!r} is not an imagery component; give S001_T001 (yearly), "
                "S003_T001 to S003_T012 (monthly) or S004_T001 to S004_T004 (quarterly)."
            )
        # The value is not quoted, since it may hold credentials.
        if self.base_url is not None and not re.fullmatch(
            r"https?://[^/@?#{}\s]+(/[^?#{}\s]*)?", self.base_url
        ):
            raise OptionError(
                "--base-url must be the absolute HTTP or HTTPS URL of the output directory, without "
                "credentials, query or placeholders, such as https://example.com/tiles."
            )
        if self.merge and self.overwrite:
            raise OptionError("--merge keeps the existing tiles and --overwrite removes them; give only one.")
        self.parse_zoom_range()
        self.parse_pixel_size()

    @property
    def always_merges(self) -> bool:
        return self.format is not None and FORMATS[self.format].always_merges

    def parse_zoom_range(self) -> tuple[int, int] | None:
        """Return `zoom` as the coarsest and the finest level."""
        if self.zoom is None:
            return None
        text = "-".join(map(str, self.zoom)) if isinstance(self.zoom, tuple | list) else str(self.zoom)
        match = re.fullmatch(r"(-?[0-9]{1,2})(?:-(-?[0-9]{1,2}))?", text)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise OptionError(
                f"--zoom {text} is not a range of levels; give MIN-MAX, such as 0-17, or one level."
            )
        return int(match[1]), int(match[2] or match[1])

    def parse_pixel_size(self) -> tuple[float, float] | None:
        """Return `res` as a pixel width and height."""
        if self.res is None:
            return None
        text = ",".join(map(str, self.res)) if isinstance(self.res, tuple | list) else str(self.res)
        try:
            sizes = [float(value) for value in text.split(",")]
        except ValueError:
            sizes = []
        if len(sizes) not in (1, 2) or not all(0 < size < math.inf for size in sizes):
            raise OptionError(f"--res {text} is not a pixel size; give a positive number, or WIDTH,HEIGHT.")
        return sizes[0], sizes[-1]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choose_format(path: Path, options: OutputOptions) -> FormatSpec:
    """Return `options.format`, or else the format of the suffix. Reject options that it does not accept."""
    suffix_spec = find_format_by_suffix(path.suffix)
    spec = FORMATS[options.format] if options.format else suffix_spec
    if spec is None:
        suffixes = ", ".join(dict.fromkeys(spec.suffixes[0] for spec in FORMATS.values() if spec.suffixes))
        raise OptionError(f"{path} has no known suffix ({suffixes}); rename it, or give --format.")
    if suffix_spec and suffix_spec.suffixes != spec.suffixes:
        raise OptionError(
            f"{path} has the suffix of another format than {spec.name}; rename it, or change --format."
        )
    defaults = OutputOptions()
    for option in sorted({option.name for option in fields(options)} - COMMON_OPTIONS - spec.options):
        if getattr(options, option) != getattr(defaults, option):
            names = ", ".join(other.name for other in FORMATS.values() if option in other.options)
            raise OptionError(f"{format_flag(option)} applies to {names}, not to {spec.name}; omit it.")
    return spec
