"""Finding a model by its name or its path."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tsdehaze.core.errors import ModelError
from tsdehaze.core.extras import describe_install
from tsdehaze.nets.bundled import (
    SEAMLINE_MODEL,
    get_checkpoint_path,
    list_bundled_checkpoints,
    list_bundled_models,
)
from tsdehaze.nets.checkpoint import read_checkpoint, read_model_config
from tsdehaze.nets.devices import has_torch, resolve_device
from tsdehaze.nets.model import Model, compute_file_digest


def find_checkpoint(name_or_path: str) -> Path:
    path = get_checkpoint_path(name_or_path)
    if not path.is_file():
        raise ModelError(
            f"{name_or_path} is neither a model nor a file; "
            f"give a checkpoint's path or one of {', '.join(list_bundled_models())}."
        )
    return path


def load_model(name_or_path: str = "field", device: str = "auto") -> Model:
    """Load a bundled dehazing model or a checkpoint file. The network is built lazily, on the first call."""
    model = _load_checkpoint(name_or_path, device)
    if model.model_type == "seamline":
        raise ModelError(
            f"{name_or_path} detects seamlines and does not dehaze; use one of {', '.join(list_bundled_models())}."
        )
    return model


def load_seamline_model() -> Model:
    return _load_checkpoint(SEAMLINE_MODEL, "cpu")


def _load_checkpoint(name_or_path: str, device: str) -> Model:
    path = find_checkpoint(name_or_path)
    config = read_model_config(path)
    if name_or_path not in list_bundled_checkpoints() and not has_torch():
        _check_has_graph(path)
    return Model(
        name=path.stem,
        model_type=config.model_type,
        input_channels=config.input_channels,
        digest=compute_file_digest(path),
        device=resolve_device(device),
        max_scale=config.max_scale,
        min_window_size=config.least_window,
        source=name_or_path if name_or_path in list_bundled_checkpoints() else str(path.resolve()),
        linear_level=config.linear_level,
    )


def _check_has_graph(path: Path) -> None:
    from tsdehaze.nets.backends.onnx_runtime import get_graph_path

    if not get_graph_path(*read_checkpoint(path)).is_file():
        raise ModelError(
            f"{path} differs from the shipped models in its architecture or options, so it needs torch; "
            f"{describe_install('gpu')}."
        )


def describe_model(name_or_path: str) -> dict[str, Any]:
    """Return the checkpoint's `ModelConfig` fields with its name, digest and value count."""
    path = find_checkpoint(name_or_path)
    config, tensors = read_checkpoint(path)
    return {
        "name": path.stem,
        "kind": config.model_type,
        "values": sum(tensor.size for tensor in tensors.values()),
        "digest": compute_file_digest(path),
        **asdict(config),
    }
