import pytest
import torch
from torch import nn

from tsdehaze.learn.data.batch import Batch
from tsdehaze.learn.losses import compute_equivariant_field_loss, compute_field_loss


class PointwiseNetwork(nn.Module):
    """Each cell's correction depends on that cell alone, plus `stripes` that are fixed to the window."""

    def __init__(self, stripes):
        super().__init__()
        self.stripes = stripes

    def forward(self, cells):
        offset = -cells[:, 3:6] / 2 + self.stripes * (torch.arange(cells.shape[-1]) % 2)
        return torch.cat([offset, 1 + cells[:, 6:9], cells[:, 9:] - 3], 1)


@pytest.mark.parametrize("seed", range(8))
def test_only_grid_dependent_output_is_penalised(seed):
    torch.manual_seed(seed)
    batch = Batch(torch.rand(5, 10, 32, 32), *torch.rand(2, 3, 5, 3, 32, 32))
    equivariant, striped = PointwiseNetwork(0), PointwiseNetwork(0.2)
    assert compute_equivariant_field_loss(equivariant, batch) == compute_field_loss(equivariant, batch)
    assert compute_equivariant_field_loss(striped, batch) > compute_field_loss(striped, batch)
