"""Running a network on the CPU without torch.

A graph holds no weights, so it serves every checkpoint with the layers and options of a shipped model.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from tsdehaze.nets.bundled import WEIGHTS_DIRECTORY
from tsdehaze.nets.checkpoint import ModelConfig

INPUT_NAME = "window"


def get_graph_path(config: ModelConfig, tensors: Mapping[str, np.ndarray]) -> Path:
    """Return the path of the ONNX graph for this checkpoint. The file may not exist."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    signature = json.dumps([config.options, shapes], sort_keys=True)
    return (
        WEIGHTS_DIRECTORY / f"{config.architecture}-{hashlib.sha256(signature.encode()).hexdigest()[:8]}.onnx"
    )


def get_graph_weights(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the tensors as float32, without batch norm's scalar counters."""
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items() if tensor.ndim}


class OnnxRuntime:
    def __init__(self, graph_path: Path, tensors: Mapping[str, np.ndarray]) -> None:
        weights = get_graph_weights(tensors)
        self._weights = [onnxruntime.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.inter_op_num_threads = 1
        options.add_external_initializers(list(weights), self._weights)
        self._session = onnxruntime.InferenceSession(graph_path, options, providers=["CPUExecutionProvider"])

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        # A batch size of 1 fits the CPU cache and makes memory use independent of `len(batch)`.
        return np.concatenate([self._session.run(None, {INPUT_NAME: window[None]})[0] for window in batch])
