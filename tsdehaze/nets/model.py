"""The inference interface of a trained network, on NumPy arrays."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from tsdehaze.core.errors import ModelError
from tsdehaze.nets.backends.dynamic_batcher import DynamicBatcher
from tsdehaze.nets.bundled import get_checkpoint_path
from tsdehaze.nets.checkpoint import ModelType, read_checkpoint

type Runtime = Callable[[np.ndarray], np.ndarray]

CELL_SIZE = 8  # pixels, at scale 1; the side of a cell, whose statistics field and seamline models read
MAX_FEATHER_WIDTH = 56  # pixels; the unit of the second output of a seamline model

_build_lock = threading.Lock()


@dataclass(frozen=True)
class Model:
    """Picklable and thread-safe. Inference runs on the calling thread only.

    A "field" model maps (N, 10, H, W) cell statistics (mean, minimum and maximum RGB, then log2 of the
    scale) to (N, 7, H, W): offset RGB, gain RGB and the log of the expected error. A "pixels" model maps
    (N, 3, H, W) RGB to the same. Colours are in [0, 1]; H and W are multiples of 8. For a "seamline"
    model, see `SeamlineNetwork`.
    """

    name: str
    model_type: ModelType
    input_channels: int
    digest: str
    device: str
    max_scale: int
    min_window_size: int
    source: str  # a bundled model's name, which each worker resolves locally, or an absolute path
    linear_level: float = 0.0  # see `ModelConfig`

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        self.build()
        return _load_runtime(self)(np.ascontiguousarray(batch, np.float32))

    def build(self) -> None:
        """Load the runtime, once per process."""
        with _build_lock:
            _load_runtime(self)


def compute_file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@lru_cache(maxsize=8)
def _load_runtime(model: Model) -> Runtime:
    path = get_checkpoint_path(model.source)
    if not path.is_file() or compute_file_digest(path) != model.digest:
        raise ModelError(
            f"{path} has changed since the job started (expected digest {model.digest}); "
            "restore it or restart the job."
        )
    if model.device == "cpu":
        from tsdehaze.nets.backends.onnx_runtime import OnnxRuntime, get_graph_path

        config, tensors = read_checkpoint(path)
        if (graph_path := get_graph_path(config, tensors)).is_file():
            return OnnxRuntime(graph_path, tensors)
    from tsdehaze.nets.backends.torch_runtime import TorchRuntime
    from tsdehaze.nets.networks import load_network

    # A field network is too small to gain from half precision, and its errors are multiplied by the gain.
    runtime = TorchRuntime(
        load_network(path), model.device, use_float16=model.device == "cuda" and model.model_type == "pixels"
    )
    return runtime if model.device == "cpu" else DynamicBatcher(runtime)
