import pytest
import torch

from tsdehaze.learn.optimisers import Muon


@pytest.mark.parametrize("shape", [(16, 16, 3, 3), (64, 16, 1, 1)], ids=["wide", "tall"])
def test_muon_steps_along_orthogonalised_gradients(shape):
    torch.manual_seed(0)
    weights = [torch.randn(shape).contiguous(memory_format=torch.channels_last) for _ in range(3)]
    initial_weights = [weight.clone() for weight in weights]
    for index, weight in enumerate(weights):
        weight.grad = torch.randn_like(weight) * 100**index
    Muon(weights, learning_rate=0.1, weight_decay=0.5).step()
    for weight, initial_weight in zip(weights, initial_weights, strict=True):
        step = (0.95 * initial_weight - weight).flatten(1)
        left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
        assert torch.cosine_similarity(step.flatten(), (left @ right).flatten(), 0) > 0.97
        assert step.square().mean().sqrt() == pytest.approx(0.2 * 0.1, rel=0.2)
