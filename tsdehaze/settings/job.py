"""Job settings. Each field corresponds to the command-line flag of the same name."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from tsdehaze.core.errors import OptionError
from tsdehaze.core.redaction import is_virtual_path
from tsdehaze.settings.output import OutputOptions, format_flag
from tsdehaze.settings.type_checks import coerce_fields

COMPOSITE_MODES = ("last", "clearest")
_MAX_TILE_SIZE = 2048
_VALID_RANGES = (
    ("strength", 0, 1.5),
    ("gamma", 0.1, 10),
    ("saturation", 0, 4),
    ("min_haze", 0, 1),
    ("match_strength", 0, 1),
    ("feather", 0, 100_000),
    ("batch_size", 1, 1024),
    ("threads", 1, 1024),
    ("workers", 1, 1024),
)


@dataclass(frozen=True)
class Settings:
    model: str = "field"
    device: str = "auto"
    tile: int = 512
    overlap: int | None = None  # default: just over tile / 2 for a field model, else tile / 4
    batch_size: int | None = None
    threads: int | None = None
    strength: float = 1.0
    bands: tuple[int, ...] | None = None
    range: tuple[float, float] | None = None
    nodata: float | None = None
    field: Path | str | None = None
    save_field: Path | None = None
    protect: Path | str | None = None
    match: Path | str | None = None
    report: Path | None = None
    preview: Path | None = None
    dry_run: bool = False
    workers: int | None = None
    scheduler: str | None = None
    min_haze: float | None = None  # batch only
    shard: tuple[int, int] | None = None  # batch only: (1-based index, shard count)
    output: OutputOptions = OutputOptions()  # noqa: RUF009 (it is frozen)
    work_dir: Path | None = None
    seamlines: Path | str | None = None
    balance: bool = True
    composite: str = "last"
    cloud_mask: tuple[str, ...] | None = None
    match_strength: float = 1.0
    feather: float | None = None  # metres
    save_seamlines: Path | None = None
    no_seamlines: bool = False  # set by seamlines="none"
    exposure: float | str | None = None  # stops, or "auto"
    gamma: float | None = None
    contrast: float | tuple[float, ...] | None = None  # or (contrast, bias)
    saturation: float | None = None
    white_balance: tuple[float, ...] | None = None  # gains of red, green and blue
    keep_format: bool = False  # batch only

    def __post_init__(self) -> None:
        if self.seamlines in ("auto", "none"):
            object.__setattr__(self, "no_seamlines", self.seamlines == "none")
            object.__setattr__(self, "seamlines", None)
        for name in (
            "field",
            "save_field",
            "protect",
            "match",
            "report",
            "preview",
            "work_dir",
            "seamlines",
            "save_seamlines",
        ):
            if isinstance(value := getattr(self, name), str | os.PathLike):
                # Path would collapse the double slash of a URL.
                if not is_virtual_path(value):
                    object.__setattr__(self, name, Path(value))
                elif name not in ("field", "protect", "match", "seamlines"):
                    raise OptionError(f"{format_flag(name)} {value} is not on a local or mounted disk.")
        if isinstance(self.cloud_mask, str | os.PathLike):
            object.__setattr__(self, "cloud_mask", (self.cloud_mask,))
        coerce_fields(self)
        object.__setattr__(self, "cloud_mask", self.cloud_mask or None)
        if self.composite not in COMPOSITE_MODES:
            raise OptionError(f"--composite {self.composite} is unknown; choose last or clearest.")
        if self.match_strength != 1 and not self.match:
            raise OptionError("--match-strength scales --match; give a base layer with --match, or omit it.")
        for name, low, high in _VALID_RANGES:
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise OptionError(
                    f"{format_flag(name)} {value} is out of range; give a number from {low} to {high}."
                )
        if self.device not in ("auto", "cpu", "cuda"):
            raise OptionError(f"--device {self.device} is unknown; choose auto, cpu or cuda.")
        if self.workers and self.scheduler:
            raise OptionError("--workers starts a cluster and --scheduler joins one; give only one of them.")
        if self.field and self.match:
            raise OptionError("--field uses a finished field; give --match to the run that saves it.")
        if self.shard is not None and not (len(self.shard) == 2 and 1 <= self.shard[0] <= self.shard[1]):
            raise OptionError(
                f"--shard {'/'.join(map(str, self.shard))} does not exist; give I/N with I from 1 to N."
            )
        if self.tile % 64 or not 64 <= self.tile <= _MAX_TILE_SIZE:
            raise OptionError(
                f"--tile {self.tile} cannot be used; give a multiple of 64 up to {_MAX_TILE_SIZE}."
            )
        if self.overlap is not None and (self.overlap % 8 or not 0 <= self.overlap <= self.tile * 3 // 4):
            raise OptionError(
                f"--overlap {self.overlap} cannot be used; give a multiple of 8 from 0 to {self.tile * 3 // 4}."
            )
        if self.bands is not None and (
            len(self.bands) not in (1, 3) or len(set(self.bands)) < len(self.bands) or min(self.bands) < 1
        ):
            raise OptionError(
                f"--bands {','.join(map(str, self.bands))} cannot be used; "
                "give three different bands as red, green and blue, or one as grey, counting from 1."
            )
        if self.range is not None and not (
            len(self.range) == 2 and 0 < self.range[1] - self.range[0] < float("inf")
        ):
            raise OptionError(
                "--range needs the value of black and then a higher one for white, such as 0,4095."
            )
        self._check_look()

    def _check_look(self) -> None:
        if self.exposure not in (None, "auto") and (
            isinstance(self.exposure, str) or not -5 <= (self.exposure or 0) <= 5
        ):
            raise OptionError(f"--exposure {self.exposure} cannot be used; give stops from -5 to 5, or auto.")
        if self.exposure == "auto" and self.match:
            raise OptionError("--match and --exposure auto both set the brightness; give only one of them.")
        contrast = self.contrast if isinstance(self.contrast, tuple) else (self.contrast or 0,)
        if not (
            len(contrast) in (1, 2)
            and abs(contrast[0]) <= 50
            and all(0 <= bias <= 1 for bias in contrast[1:])
        ):
            raise OptionError(
                f"--contrast {','.join(map(str, contrast))} cannot be used; give a number from -50 to 50, "
                "and optionally a midpoint from 0 to 1, such as 4,0.4."
            )
        gains = self.white_balance
        if gains is not None and not (len(gains) == 3 and all(0.1 <= gain <= 10 for gain in gains)):
            raise OptionError(
                f"--white-balance {','.join(map(str, gains))} cannot be used; give gains from 0.1 to 10 for red, "
                "green and blue, such as 1.1,1,0.9."
            )

    @property
    def shard_name(self) -> str:
        """The part of a file name that separates the state of concurrent shards; empty without `shard`."""
        return "{}of{}".format(*self.shard) if self.shard else ""

    def find_set_flag(self, *names: str) -> str | None:
        """Return the flag of the first setting in `names` that is set."""
        return next((format_flag(name) for name in names if getattr(self, name) not in (None, False)), None)

    @property
    def detects_seamlines(self) -> bool:
        """At strength 0 the pixels do not depend on the seamlines."""
        is_needed = self.strength or self.save_field or self.save_seamlines
        return bool(is_needed) and not (self.seamlines or self.no_seamlines)

    def find_field_flag(self) -> str | None:
        flag = self.find_set_flag(
            "field", "save_field", "match", "min_haze", "seamlines", "save_seamlines", "cloud_mask"
        )
        return flag or (None if self.composite == "last" else f"--composite {self.composite}")

    def replace_options(self, **options: Any) -> "Settings":
        """Return a copy with `options` applied. Each key is a field of `Settings` or of `OutputOptions`."""
        job_fields, output_fields = (
            {field.name for field in fields(options_type)} for options_type in (Settings, OutputOptions)
        )
        if unknown := sorted(options.keys() - job_fields - output_fields):
            raise OptionError(f"There is no option {unknown[0]!r}; see tsdehaze run --help for the names.")
        settings = replace(self, **{key: options[key] for key in options.keys() & job_fields})
        output = replace(settings.output, **{key: options[key] for key in options.keys() & output_fields})
        return replace(settings, output=output)
