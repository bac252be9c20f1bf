"""Dehazing with checkpoints that have no ONNX graph."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.rasters import make_hazy_image
from tsdehaze import dehaze_array
from tsdehaze.nets.backends.torch_runtime import TorchRuntime
from tsdehaze.nets.checkpoint import ModelConfig
from tsdehaze.nets.networks import build_network, save_network


def save_untrained_network(path, architecture, level_count):
    """An untrained U-Net is the identity."""
    options = {"widths": [8] * level_count} | (
        {"depths": [1] * level_count} if architecture == "field" else {}
    )
    config = ModelConfig(architecture, options, least_window=64)
    save_network(path, build_network(config), config)
    return str(path)


@pytest.mark.parametrize(
    ("architecture", "level_count", "options"),
    [("field", 5, {}), ("field", 6, {"tile": 64}), ("msga", 8, {"tile": 192})],
)
def test_deep_network_accepts_any_window_size(tmp_path, architecture, level_count, options):
    model = save_untrained_network(tmp_path / "deep.safetensors", architecture, level_count)
    image = make_hazy_image(300)
    assert np.array_equal(dehaze_array(image, model=model, **options), image)


def test_torch_global_state_is_unchanged(tmp_path):
    model = save_untrained_network(tmp_path / "small.safetensors", "field", 2)
    original_count, rng_state = torch.get_num_threads(), torch.get_rng_state()

    def dehaze_and_get_thread_count(thread_count):
        dehaze_array(make_hazy_image(128), model=model, threads=thread_count)
        return torch.get_num_threads()

    torch.set_num_threads(3)
    try:
        assert dehaze_and_get_thread_count(1) == 3
        with ThreadPoolExecutor(4) as executor:
            assert set(executor.map(dehaze_and_get_thread_count, [1, 2] * 4)) == {3}
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(original_count)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_runtime_computes_on_one_thread():
    network, thread_counts = torch.nn.Identity(), []
    network.register_forward_hook(lambda *_: thread_counts.append(torch.get_num_threads()))
    TorchRuntime(network, "cpu")(np.zeros((1, 3, 8, 8), np.float32))
    assert thread_counts == [1]
