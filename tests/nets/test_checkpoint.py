import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tsdehaze.core.errors import ModelError
from tsdehaze.nets.checkpoint import HEADER_KEY, ModelConfig, read_checkpoint, write_checkpoint
from tsdehaze.nets.networks import ARCHITECTURES, build_network, load_network, save_network
from tsdehaze.nets.tensor_file import read_tensors, write_tensors

TENSORS = {
    "half": np.arange(3, dtype="f2"),
    "count": np.array(7, "i8"),
    "transposed": np.eye(2, 3, dtype="f4").T,
}


def test_format_interoperates_with_safetensors_library(tmp_path):
    write_checkpoint(tmp_path / "ours", ModelConfig("aod"), TENSORS)
    library_tensors = load_file(tmp_path / "ours")
    np.testing.assert_equal(library_tensors, TENSORS)
    save_file(
        library_tensors, tmp_path / "theirs", {HEADER_KEY: '{"format_version": 1, "architecture": "aod"}'}
    )
    config, tensors = read_checkpoint(tmp_path / "theirs")
    np.testing.assert_equal(tensors, TENSORS)
    assert config == ModelConfig("aod")


def test_checkpoint_rebuilds_architecture(tmp_path):
    config = ModelConfig("kcnn", {"fine": False})
    torch.manual_seed(0)
    network = build_network(config).eval()
    save_network(tmp_path / "net", network, config)
    hazy = torch.rand(1, 3, 16, 16)
    torch.testing.assert_close(load_network(tmp_path / "net")(hazy), network(hazy), atol=5e-3, rtol=0)


@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - {"seamline"}))
def test_declarations_are_stored_in_version_2_and_migrated_from_version_1(tmp_path, architecture):
    model_type, input_channels = ("field", 10) if architecture == "field" else ("pixels", 3)
    expected = {"model_type": model_type, "input_channels": input_channels, "size_multiple": 8}
    config = ModelConfig(architecture)
    save_network(tmp_path / "v2", build_network(config), config)
    (fields, version), _ = read_tensors(tmp_path / "v2", HEADER_KEY, 2, lambda *arguments: arguments)
    assert version == 2
    assert fields.items() >= expected.items()
    write_tensors(tmp_path / "v1", {}, HEADER_KEY, 1, {"architecture": architecture, "size_multiple": 8})
    assert read_checkpoint(tmp_path / "v1")[0] == ModelConfig(architecture, **expected)


def write_truncated_checkpoint(path):
    write_checkpoint(path, ModelConfig("aod"), TENSORS)
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (write_truncated_checkpoint, "damaged"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a tsdehaze file"),
        (lambda path: save_file({"weight": np.ones(1)}, path), "not a tsdehaze file"),
        (lambda path: write_tensors(path, {}, HEADER_KEY, 3, {}), "format version 3"),
        (lambda path: write_tensors(path, {}, HEADER_KEY, 1, {}), "damaged.*architecture"),
        (lambda path: write_checkpoint(path, ModelConfig("novel"), {}), "'novel' network"),
        (lambda path: write_checkpoint(path, ModelConfig("aod"), TENSORS), "'aod' network"),
    ],
)
def test_invalid_checkpoint_error_names_file(tmp_path, write, message):
    write(tmp_path / "odd.pt")
    with pytest.raises(ModelError, match=rf"odd\.pt .*{message}"):
        load_network(tmp_path / "odd.pt")
