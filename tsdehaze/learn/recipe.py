"""Training recipes: TOML files whose keys are the fields of `Recipe`."""

import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.learn.data.haze import HAZE_GENERATORS
from tsdehaze.learn.optimisers import OPTIMISERS
from tsdehaze.nets.architectures.base import Network
from tsdehaze.nets.networks import ARCHITECTURES

FORMAT_VERSION = 1
_SAMPLES = {
    "pixels": ("pixels", "pairs", "rehazed"),
    "field": ("pixels", "cells", "pairs", "rehazed"),
    "seamline": ("seamlines",),
}
_SOURCE_SHARES = ("reflectance_share", "terrain_share", "pair_share", "veil_share")
_ROOT = Path(__file__).parents[1]
# Inside the package once installed, beside it in a clone.
RECIPE_DIRECTORY = _ROOT / "recipes" if (_ROOT / "recipes").is_dir() else _ROOT.parent / "models"
SCHEDULES = ("linear", "constant")
EXPOSURES = ("display", "normalised")


@dataclass(frozen=True)
class Recipe:
    """docs/training.md explains each key."""

    architecture: str
    format_version: int = FORMAT_VERSION
    options: dict[str, Any] = field(default_factory=dict)
    summary: str = ""
    licence: str = ""
    start: str = ""

    samples: str = "pixels"
    haze: str = "atmospheric"
    clear_share: float = 0.0
    vary_ground: bool = False
    reflectance_share: float = 0.0
    terrain_share: float = 0.0
    pair_share: float = 0.0
    veil_share: float = 0.0
    exposure: str = "display"
    max_scale: int = 1
    window: int = 256
    least_window: int = 0
    batch: int = 16

    loss: str = "l1"
    anchor: float = 0.0
    optimiser: str = "adamw"
    rate: float = 1e-4
    weight_decay: float = 0.01
    schedule: str = "linear"
    decay_steps: int = 0
    average_steps: int = 1
    freeze_norm: bool = False
    half_on_cpu: bool = False

    steps: int = 10_000
    seconds: float = 0.0
    seed: int = 0
    validation_share: float = 0.05
    validation_windows: int = 64
    validate_every: int = 500

    def __post_init__(self) -> None:
        for key, hint in get_type_hints(Recipe).items():
            expected_type, value = get_origin(hint) or hint, getattr(self, key)
            if type(value) is not expected_type and (expected_type, type(value)) != (float, int):
                raise OptionError(f"{key} must be of type {expected_type.__name__}, not {value!r}")
            if expected_type in (int, float) and not 0 <= value < float("inf"):
                raise OptionError(f"{key} must be 0 or more, not {value}")
        self._check_choice("format_version", (FORMAT_VERSION,))
        self._check_choice(
            "architecture", [name for name, network in ARCHITECTURES.items() if network.loss_names]
        )
        self._check_choice("samples", _SAMPLES[self.network_class.model_type])
        self._check_choice("max_scale", (1, 2, 4, 8, 16) if self.samples == "cells" else (1,))
        self._check_choice("exposure", EXPOSURES if self.samples == "cells" else EXPOSURES[:1])
        self._check_choice("haze", HAZE_GENERATORS)
        self._check_choice("loss", self.network_class.loss_names)
        self._check_choice("optimiser", OPTIMISERS)
        self._check_choice("schedule", SCHEDULES)
        for key in ("window", "batch", "steps", "average_steps", "validation_windows", "validate_every"):
            if getattr(self, key) < 1:
                raise OptionError(f"{key} must be 1 or more, not {getattr(self, key)}")
        for key in ("clear_share", "validation_share"):
            if getattr(self, key) >= 1:
                raise OptionError(f"{key} must be below 1, not {getattr(self, key)}")
        for key in ("window", "least_window"):
            if getattr(self, key) % self.window_multiple:
                raise OptionError(
                    f"{key} must be a multiple of {self.window_multiple}, not {getattr(self, key)}"
                )
        if self.samples == "rehazed" and not self.start:
            raise OptionError('samples = "rehazed" requires `start`, the model that dehazes the images')
        if sum(getattr(self, key) for key in _SOURCE_SHARES) > 1 + 1e-9:
            raise OptionError(f"{', '.join(_SOURCE_SHARES)} must add up to 1 or less")

    @property
    def is_mixed(self) -> bool:
        """Whether the source shares, `anchor` or `exposure` apply, which they do to `cells` only."""
        has_mixture = any(getattr(self, key) for key in (*_SOURCE_SHARES, "anchor"))
        return self.samples == "cells" and (has_mixture or self.exposure == "normalised")

    @property
    def network_class(self) -> type[Network]:
        return ARCHITECTURES[self.architecture]

    @property
    def window_multiple(self) -> int:
        return self.network_class.size_multiple * self.network_class.cell_size

    def _check_choice(self, key: str, choices: Collection[object]) -> None:
        if getattr(self, key) not in choices:
            raise OptionError(
                f"{key} must be one of {', '.join(map(str, choices))}, not {getattr(self, key)!r}"
            )


def _parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it unchanged, so that names and paths need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def list_bundled_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def read_recipe(name_or_path: Path | str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a TOML file, or the bundled recipe of that name if there is no such file.

    Each override is KEY=VALUE, or options.KEY=VALUE for an option of the architecture.
    """
    path = Path(name_or_path)
    if not path.is_file() and str(name_or_path) in list_bundled_recipes():
        path = RECIPE_DIRECTORY / f"{name_or_path}.toml"
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as a recipe ({error}); "
            f"give a TOML file or one of {', '.join(list_bundled_recipes())}."
        ) from error
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise OptionError(f"--set {override!r} is not of the form KEY=VALUE.")
        table = keys.setdefault("options", {}) if key.startswith("options.") else keys
        table[key.removeprefix("options.")] = _parse_value(text)
    try:
        if unknown_keys := sorted(keys.keys() - get_type_hints(Recipe).keys()):
            raise OptionError(f"there is no key {unknown_keys[0]!r}")
        return Recipe(**{"architecture": "", **keys})
    except OptionError as error:
        raise OptionError(f"In the recipe {path}, {error}; correct the file or use --set.") from error
