import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.rasters import compute_abs_difference, make_hazy_image
from tsdehaze import dehaze_array
from tsdehaze.core.errors import ModelError, OptionError
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.nets import devices
from tsdehaze.nets.backends.onnx_runtime import get_graph_path
from tsdehaze.nets.backends.torch_runtime import TorchRuntime
from tsdehaze.nets.bundled import get_checkpoint_path, list_bundled_models
from tsdehaze.nets.checkpoint import read_checkpoint, read_model_config, write_checkpoint
from tsdehaze.nets.networks import load_network
from tsdehaze.nets.registry import find_checkpoint, load_model, load_seamline_model
from tsdehaze.settings.job import Settings


def make_batch(model, count=2, shape=(16, 24)):
    rng = np.random.default_rng(0)
    if model.model_type == "pixels":
        return rng.random((count, 3, *shape), np.float32)
    low, mean, high = np.sort(0.3 + 0.5 * rng.random((3, count, 3, *shape), np.float32), axis=0)
    return np.concatenate([mean, low, high, np.full_like(mean[:, :1], np.log2(model.max_scale))], axis=1)


def test_bundled_model_names():
    assert list_bundled_models() == [
        "aod",
        "dcp",
        "field",
        "field-dmrsi",
        "field-real",
        "kcnn",
        "msga",
        "msga-dmrsi",
    ]


@pytest.mark.parametrize("name", list_bundled_models())
def test_model_pickles_and_is_independent_of_batch_size(name):
    model = pickle.loads(pickle.dumps(load_model(name, "cpu")))
    batch = make_batch(model)
    result = model(batch)
    assert result.shape == (2, 7 if model.model_type == "field" else 3, 16, 24)
    assert result.dtype == np.float32
    assert np.isfinite(result).all()
    with ThreadPoolExecutor(2) as pool:
        unbatched_result = np.concatenate(list(pool.map(model, batch[:, None])))
    np.testing.assert_allclose(unbatched_result, result, atol=1e-5)


@pytest.mark.parametrize("name", list_bundled_models())
def test_model_has_card_and_history(name):
    card = (Path(__file__).parents[2] / "models" / f"{name}.md").read_text(encoding="utf-8")
    assert load_model(name).digest in card
    assert read_model_config(get_checkpoint_path(name)).history


@pytest.mark.parametrize("name", list_bundled_models())
@pytest.mark.parametrize("shape", [(64, 64), (8, 40), (104, 72)])
def test_onnx_graph_matches_the_torch_module(name, shape):
    model = load_model(name, "cpu")
    batch = make_batch(model, shape=shape)
    expected = TorchRuntime(load_network(get_checkpoint_path(name)), "cpu")(batch)
    np.testing.assert_allclose(model(batch), expected, atol=1e-3)


def test_seamline_model_has_a_card_and_a_graph_that_matches_the_torch_module():
    model = load_seamline_model()
    assert model.digest in (Path(__file__).parents[2] / "models/seamline.md").read_text(encoding="utf-8")
    batch = make_batch(model, shape=(104, 72))
    batch[:, -1] = 1
    expected = TorchRuntime(load_network(get_checkpoint_path("seamline")), "cpu")(batch)
    np.testing.assert_allclose(model(batch), expected, atol=1e-3)


def test_dark_channel_prior_does_not_depend_on_how_ties_are_broken():
    image, model = make_hazy_image(256)[None] / np.float32(255), load_model("dcp", "cpu")
    torch_result = TorchRuntime(load_network(get_checkpoint_path("dcp")), "cpu")(image)
    np.testing.assert_allclose(model(image), torch_result, atol=1e-3)
    np.testing.assert_allclose(model(image[..., ::-1, ::-1])[..., ::-1, ::-1], torch_result, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"cautious": False}], ids=["with a graph", "without"])
def test_custom_checkpoint_uses_its_weights_and_options(tmp_path, options):
    config, tensors = read_checkpoint(get_checkpoint_path("field"))
    config = replace(config, options=config.options | options)
    tensors["unet.head.bias"] += 0.25
    write_checkpoint(path := tmp_path / "mine.safetensors", config, tensors)
    assert get_graph_path(config, tensors).is_file() == (not options)
    model = load_model(str(path), "cpu")
    batch = make_batch(model)
    np.testing.assert_allclose(model(batch), TorchRuntime(load_network(path), "cpu")(batch), atol=1e-3)
    assert np.abs(model(batch) - load_model("field", "cpu")(batch)).max() > 0.1


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_shipped_models_run_on_a_cpu_without_torch(device):
    code = f"""
import sys, numpy
from tsdehaze import dehaze_array
from tsdehaze.nets import devices
devices.get_torch_gpu_platform, devices._has_nvidia_driver = lambda: "cuda", lambda: False
for name in {list_bundled_models()}:
    dehaze_array(numpy.full((3, 40, 40), 99, "uint8"), model=name, device="{device}", tile=128)
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("name", "workers", "device"), [("field", 2, "cuda"), ("field", 16, "cpu"), ("msga", 16, "cuda")]
)
def test_gpu_is_selected_only_if_faster(monkeypatch, name, workers, device):
    monkeypatch.setattr(devices, "is_gpu_usable", lambda: True)
    dehazer = Dehazer.load(Settings(model=name)).select_device(600_000_000, Runner(worker_count=workers))
    assert dehazer.model.device == device


def test_default_can_only_raise_contrast():
    field = load_model("field", "cpu")(np.random.default_rng(1).random((4, 10, 16, 16), np.float32))
    offset, gain = field[:, :3], field[:, 3:6]
    assert (offset <= 0).all()
    assert (gain >= 1).all()
    assert (gain + offset)[offset > -0.7].min(initial=1) >= 1 - 1e-5


def test_unknown_model_error_lists_bundled_models():
    with pytest.raises(ModelError, match=r"feild is neither.*field, field-dmrsi"):
        load_model("feild")


def test_checkpoint_modified_during_job_is_refused(tmp_path):
    path = tmp_path / "mine.safetensors"
    path.write_bytes(get_checkpoint_path("aod").read_bytes())
    model = load_model(str(path), "cpu")
    path.write_bytes(get_checkpoint_path("kcnn").read_bytes())
    with pytest.raises(ModelError, match="has changed since the job started"):
        model(make_batch(model))


def test_devices_without_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_gpu_usable", lambda: False)
    assert load_model().device == "cpu"
    with pytest.raises(ModelError, match="use --device cpu"):
        load_model(device="cuda")
    with pytest.raises(OptionError):
        load_model(device="tpu")


def test_gpu_support_is_read_as_torch_reports_it():
    assert devices.get_torch_gpu_platform() == ("hip" if torch.version.hip else torch.version.cuda and "cuda")


class MemoryLimitedNetwork(torch.nn.Module):
    def __init__(self, batch_size_limit):
        super().__init__()
        self.batch_size_limit = batch_size_limit

    def forward(self, batch):
        if len(batch) > self.batch_size_limit:
            raise torch.cuda.OutOfMemoryError
        return batch + 1


def test_batch_is_halved_until_it_fits():
    runtime = TorchRuntime(MemoryLimitedNetwork(3), "cpu")
    runtime.max_batch_size = 16
    batch = np.arange(11, dtype=np.float32).reshape(-1, 1, 1, 1)
    np.testing.assert_array_equal(runtime(batch), batch + 1)
    assert runtime.max_batch_size == 2
    with pytest.raises(ModelError, match="does not fit"):
        TorchRuntime(MemoryLimitedNetwork(0), "cpu")(batch)


@pytest.mark.parametrize(
    "name", [name for name in list_bundled_models() if load_model(name).model_type == "pixels"]
)
def test_half_precision_is_within_a_grey_level(name):
    network, batch = load_network(find_checkpoint(name)), make_hazy_image(40)[None] / np.float32(255)
    full, half = (TorchRuntime(network, "cpu", half)(batch) for half in (False, True))
    assert half.dtype == np.float32
    assert np.abs(full - half).max() < 1 / 255


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", list_bundled_models())
def test_gpu_agrees_with_the_cpu(name):
    cpu, gpu = (dehaze_array(make_hazy_image(600), model=name, device=device) for device in ("cpu", "cuda"))
    assert compute_abs_difference(cpu, gpu).max() <= 1
