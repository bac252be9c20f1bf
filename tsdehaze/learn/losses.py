"""Training losses and the validation error."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from tsdehaze.learn.data.batch import Batch

# A cell's extremes lie about 2.2 standard deviations from its mean, so this weight approximates the per-pixel
# MSE.
_EXTREMES_WEIGHT = 0.2
_UNCERTAINTY_WEIGHT = 0.006
_REPEATED_FRACTION = 0.25
_CHANGE_WEIGHT = 6.0


def compute_squared_error(result: Tensor, batch: Batch) -> Tensor:
    """Return the (N, 1, H, W) error of `result`: a seven-channel field, an RGB image or seamline logits."""
    if result.shape[1] == 2:
        return (result.sigmoid() - batch.clear[0])[:, :1].square()
    if result.shape[1] == 3:
        return (result - batch.clear[0]).square().mean(1, keepdim=True)
    field = result[:, :6].contiguous()
    if field.shape[-2:] != batch.hazy.shape[-2:]:
        field = functional.interpolate(field, batch.hazy.shape[-2:], mode="bilinear")
    errors = (field[:, :3] + field[:, 3:] * batch.hazy - batch.clear).square().mean(2, keepdim=True)
    return errors[0].lerp(errors[1:].mean(0), _EXTREMES_WEIGHT) if len(errors) == 3 else errors[0]


def compute_window_errors(error: Tensor, batch: Batch) -> Tensor:
    """Return each window's mean of the (N, 1, H, W) `error`, weighted by `batch.weights`."""
    if batch.weights is None:
        return error.mean((1, 2, 3))
    return (error * batch.weights).mean((1, 2, 3)) / batch.weights.mean((1, 2, 3))


def compute_field_loss(network: nn.Module, batch: Batch) -> Tensor:
    return _compute_restoration_loss(network(batch.inputs), batch, 0.0)


def compute_equivariant_field_loss(network: nn.Module, batch: Batch) -> Tensor:
    """Add a penalty on the change in the result when windows are shifted, flipped and transposed."""
    batch_size, _, size, _ = batch.inputs.shape
    repeated_count = math.ceil(batch_size * _REPEATED_FRACTION)
    down, right = torch.randint(size // 8 + 1, (2,)).tolist()
    flip_axes = [axis for axis in (2, 3) if torch.rand(()) < 0.5]
    shifted = functional.pad(batch.inputs[:repeated_count], (right, 0, down, 0), "reflect")[..., :size, :size]
    field, transformed_field = network(torch.cat([batch.inputs, shifted.flip(flip_axes).mT])).split(
        [batch_size, repeated_count]
    )
    overlap = slice(repeated_count), slice(6), slice(size - down), slice(size - right)
    offset, gain = (transformed_field.mT.flip(flip_axes)[:, :6, down:, right:] - field[overlap]).split(3, 1)
    change = (offset + gain * batch.inputs[:, :3][overlap]).square().mean((1, 2, 3))
    return _compute_restoration_loss(
        field, batch, _CHANGE_WEIGHT * functional.pad(change, (0, batch_size - repeated_count))
    )


def _compute_restoration_loss(field: Tensor, batch: Batch, penalty: Tensor | float) -> Tensor:
    """The concave power of each window's MSE rewards exact results on clear imagery."""
    error = compute_squared_error(field, batch)
    if batch.anchor_field is not None and batch.anchor_weights is not None:
        anchor_result = batch.anchor_field[:, :3] + batch.anchor_field[:, 3:6] * batch.hazy
        distance = compute_squared_error(field, batch._replace(clear=anchor_result)).mean((1, 2, 3))
        penalty = penalty + batch.anchor_weights * distance
    restoration = ((compute_window_errors(error, batch) + penalty + 3e-5) ** 0.3).mean()
    log_sigma = field[:, 6:].clamp(-7, 0)
    rms_error = (functional.adaptive_avg_pool2d(error.detach(), log_sigma.shape[-1]) + 1e-5).sqrt()
    return restoration + _UNCERTAINTY_WEIGHT * (rms_error * (-log_sigma).exp() + log_sigma).mean()


def compute_l1_loss(network: nn.Module, batch: Batch) -> Tensor:
    return functional.l1_loss(network(batch.inputs).float(), batch.clear[0])


def compute_mse_loss(network: nn.Module, batch: Batch) -> Tensor:
    return functional.mse_loss(network(batch.inputs).float(), batch.clear[0])


def compute_psnr_loss(network: nn.Module, batch: Batch) -> Tensor:
    """Maximise the mean PSNR of the windows, which weights easy and hard windows equally."""
    return (compute_squared_error(network(batch.inputs).float(), batch).mean((1, 2, 3)) + 1e-4).log().mean()


def compute_staged_mse_loss(network: nn.Module, batch: Batch) -> Tensor:
    """The UAV paper's loss: the sum of the coarse and fine stages' MSE."""
    stages = network(batch.inputs, return_all_stages=True).float()
    return (stages - batch.clear).square().mean((1, 2, 3, 4)).sum()


def compute_cross_entropy_loss(network: nn.Module, batch: Batch) -> Tensor:
    """For a seamline network. The feather width counts only in the cells on a seamline."""
    target = batch.clear[0]
    losses = functional.binary_cross_entropy_with_logits(network(batch.inputs), target, reduction="none")
    return (losses[:, 0] + losses[:, 1] * target[:, 0] / 2).mean()


LOSSES: dict[str, Callable[[nn.Module, Batch], Tensor]] = {
    "field": compute_field_loss,
    "steady-field": compute_equivariant_field_loss,
    "cross-entropy": compute_cross_entropy_loss,
    "l1": compute_l1_loss,
    "mse": compute_mse_loss,
    "psnr": compute_psnr_loss,
    "staged-mse": compute_staged_mse_loss,
}
