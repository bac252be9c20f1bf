"""The checkpoint format: a safetensors file with a `ModelConfig` in its metadata. Needs no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tsdehaze.nets.tensor_file import read_tensors, write_tensors

FORMAT_VERSION = 2
HEADER_KEY = "tsdehaze"
# Version 1 did not store these fields. Its other architectures all match the defaults of `ModelConfig`.
_VERSION_1_DECLARATIONS = {"field": {"model_type": "field", "input_channels": 10}}

type ModelType = Literal["field", "pixels", "seamline"]


@dataclass(frozen=True)
class ModelConfig:
    """`options` are the architecture's constructor arguments; `history` has one line per training run.

    `least_window` is the smallest training window in pixels, or 0. A field network that has one processes a
    small image without mirror-padding it to the full window size. `linear_level` is the level to which each
    window is scaled for a field network that was trained so, or 0.
    """

    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    max_scale: int = 1
    summary: str = ""
    history: list[str] = field(default_factory=list)
    licence: str = ""
    bands: str = "RGB in [0, 1]"
    least_window: int = 0
    linear_level: float = 0.0
    # Declared by the architecture, and filled in by `save_network`.
    model_type: ModelType = "pixels"
    input_channels: int = 3
    size_multiple: int = 8


def write_checkpoint(path: Path, config: ModelConfig, tensors: Mapping[str, np.ndarray]) -> None:
    write_tensors(path, tensors, HEADER_KEY, FORMAT_VERSION, asdict(config))


def read_checkpoint(path: Path) -> tuple[ModelConfig, dict[str, np.ndarray]]:
    return read_tensors(path, HEADER_KEY, FORMAT_VERSION, _build_config)


def _build_config(fields: dict[str, Any], version: int) -> ModelConfig:
    if version == 1:
        fields |= _VERSION_1_DECLARATIONS.get(fields["architecture"], {})
    return ModelConfig(**fields)


def read_model_config(path: Path) -> ModelConfig:
    return read_checkpoint(path)[0]
