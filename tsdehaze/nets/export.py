"""python -m tsdehaze.nets.export: writes the ONNX graphs of the shipped models. Needs the `dev` extra."""

from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from tsdehaze.core.files import write_atomically
from tsdehaze.nets.backends.onnx_runtime import INPUT_NAME, get_graph_path, get_graph_weights
from tsdehaze.nets.bundled import WEIGHTS_DIRECTORY, get_checkpoint_path, list_bundled_checkpoints
from tsdehaze.nets.checkpoint import read_checkpoint
from tsdehaze.nets.networks import load_network


class _FunctionalNetwork(nn.Module):
    """Takes the weights as inputs, so that the exporter cannot fold them into the graph."""

    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, window: Tensor, weights: list[Tensor]) -> Tensor:
        return torch.func.functional_call(self.network, dict(zip(self.names, weights, strict=True)), window)


def export_graph(checkpoint: Path) -> None:
    config, tensors = read_checkpoint(checkpoint)
    weights = get_graph_weights(tensors)
    program = torch.onnx.export(
        _FunctionalNetwork(load_network(checkpoint), list(weights)).eval(),
        (
            torch.zeros(1, config.input_channels, 64, 64),
            [torch.from_numpy(weight) for weight in weights.values()],
        ),
        input_names=[INPUT_NAME, *weights],
        dynamic_shapes=[
            {
                2: config.size_multiple * torch.export.Dim("rows"),
                3: config.size_multiple * torch.export.Dim("cols"),
            },
            [None] * len(weights),
        ],
        dynamo=True,
    )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    del graph.input[1:], graph.value_info[:]
    for name, weight in weights.items():
        graph.initializer.add(
            name=name,
            data_type=onnx.TensorProto.FLOAT,
            dims=weight.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        ).external_data.add(key="location", value="checkpoint")
    # The exporter's metadata contains stack traces with local paths.
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        proto.ClearField("metadata_props")
    write_atomically(get_graph_path(config, tensors), model.SerializeToString())


if __name__ == "__main__":
    for stale_path in WEIGHTS_DIRECTORY.glob("*.onnx"):
        stale_path.unlink()
    for model_name in list_bundled_checkpoints():
        export_graph(get_checkpoint_path(model_name))
