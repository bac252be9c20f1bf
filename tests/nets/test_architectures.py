import pytest
import torch
from torch.nn import functional

from tsdehaze.nets.architectures.blocks import GatedLargeKernelAttention, MultiScaleFusion, create_same_conv
from tsdehaze.nets.architectures.dcp import DarkChannelPrior, apply_guided_filter
from tsdehaze.nets.architectures.field import FieldNetwork
from tsdehaze.nets.architectures.kcnn import KNetwork
from tsdehaze.nets.architectures.msga import MsgaNetwork


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(("size", "rate"), [(3, 3), (3, 5), (7, 3)])
def test_interleaved_dilated_convolution_matches_conv2d(size, rate):
    conv = create_same_conv(4, 4, size, rate, depthwise=True)
    image = torch.randn(2, 4, 13, 16)
    expected = functional.conv2d(image, conv.weight, conv.bias, 1, conv.padding, rate, 4)
    torch.testing.assert_close(conv(image), expected)


@pytest.mark.parametrize(("block", "radius"), [(MultiScaleFusion, 5), (GatedLargeKernelAttention, 11)])
def test_block_receptive_field(block, radius):
    image = torch.randn(1, 8, 31, 31, requires_grad=True)
    block(8)(image)[0, :, 15, 15].sum().backward()
    assert image.grad[0].abs().sum((0, 1)).nonzero().max() == 15 + radius


@pytest.mark.parametrize("msf", [True, False])
@pytest.mark.parametrize("glka", [True, False])
def test_msga_has_seven_stages_and_learns_a_residual(msf, glka):
    network = MsgaNetwork((4, 4, 4, 4), msf, glka)
    module_types = [type(module) for module in network.modules()]
    assert (module_types.count(MultiScaleFusion), module_types.count(GatedLargeKernelAttention)) == (
        7 * msf,
        7 * glka,
    )
    hazy = torch.rand(1, 3, 16, 24)
    assert torch.equal(network(hazy), hazy)


@pytest.mark.parametrize(("fine", "bands"), [(True, 3), (False, 1)])
def test_kcnn_restores_with_its_k_map(fine, bands):
    network, hazy = KNetwork(fine).eval(), torch.rand(1, 3, 16, 16)
    k = network.estimate_maps(hazy)[-1]
    assert k.shape == (1, bands, 16, 16)
    torch.testing.assert_close(network(hazy), k * hazy - k + 1)
    assert len(network(hazy, return_all_stages=True)) == 1 + fine


def test_transmission_ablation_estimates_a_transmission():
    transmission = KNetwork(transmission=True).estimate_maps(torch.rand(1, 3, 16, 16))[-1]
    assert transmission.shape == (1, 1, 16, 16)
    assert 0.1 <= transmission.min() <= transmission.max() <= 1


def test_guided_filter_keeps_the_edges_of_its_guide():
    guide = (torch.arange(32) > 15).float().expand(1, 1, 32, 32)
    filtered = apply_guided_filter(guide, guide + 0.1 * torch.randn_like(guide), 8, 1e-4)
    assert (filtered - guide).abs().max() < 0.05


def test_dcp_removes_haze_where_its_prior_holds():
    clear = torch.rand(1, 3, 256, 64)
    transmission = torch.full((256, 1), 0.6)
    transmission[:24] = 0  # sky, which shows the airlight
    restored = DarkChannelPrior(omega=1.0)(clear * transmission + 0.9 * (1 - transmission))
    assert (restored - clear)[..., 100:, :].abs().mean() < 0.01


def make_uniform_cells(texture, level=0.3):
    """Return uniform cell statistics with maximum - minimum = `texture`."""
    planes = torch.tensor([level, level - texture / 2, level + texture / 2]).repeat_interleave(3)
    return torch.cat([planes, torch.zeros(1)]).view(1, 10, 1, 1).expand(1, 10, 16, 16)


@pytest.mark.parametrize(
    ("texture", "veil", "removed"), [(0.2, 0.15, 0.15), (0.2, 0.02, 0), (1 / 255, 0.15, 0)]
)
def test_cautious_network_skips_textureless_and_nearly_clear_windows(texture, veil, removed):
    network = FieldNetwork(cautious=True).requires_grad_(False)
    network.unet.head.bias[:3] = -veil
    assert network.train()(make_uniform_cells(texture))[:, :3].mean() == pytest.approx(-veil)
    field = network.eval()(make_uniform_cells(texture))
    assert field[:, :3].mean() == pytest.approx(-removed)
    assert (field[:, 6].mean() > -1) == (texture < 0.01)
