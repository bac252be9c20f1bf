from collections import Counter

import pytest
import torch

from tsdehaze.learn.data import loader
from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.data.loader import BatchLoader
from tsdehaze.learn.recipe import Recipe

RECIPE = Recipe("aod", window=32, least_window=16, batch=4)


def sample_constant_windows(rng, window):
    """Fill each window with a distinct random value."""
    inputs = rng.uniform().expand(-1, 3, window, window)
    return Batch(inputs, inputs[None] + 1, inputs[None] + 2)


@pytest.fixture(params=[1, 8], autouse=True)
def prefetch_steps(request, monkeypatch):
    monkeypatch.setitem(loader._PREFETCH_STEPS, "cpu", request.param)


def load_batches(first_step, end_step=120):
    batch_loader = BatchLoader(RECIPE, sample_constant_windows, "cpu")
    return [(batch_loader.get_batch(step), torch.rand(())) for step in range(first_step, end_step)]


@pytest.mark.parametrize("first_step", [1, 17, 40, 79])
def test_resumed_run_gets_identical_batches_and_random_numbers(first_step):
    torch.testing.assert_close(load_batches(first_step), load_batches(0)[first_step:], rtol=0, atol=0)


def test_windows_are_unique_and_match_their_targets():
    batches = [batch for batch, _ in load_batches(0)]
    window_values = [value for batch in batches for value in batch.inputs[:, 0, 0, 0].tolist()]
    assert len(set(window_values)) == len(window_values)
    assert all(torch.equal(batch.clear[0], batch.inputs + 2) for batch in batches)
    shapes = Counter((batch.inputs.shape[-1], len(batch.inputs)) for batch in batches)
    assert shapes[32, 4] == 48
    assert shapes.keys() == {(32, 4), (24, 7), (16, 13)}
