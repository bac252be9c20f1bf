"""LPIPS-VGG (Zhang et al. 2018). Its figures are not comparable with those of the AlexNet variant."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tsdehaze.core.errors import ModelError
from tsdehaze.nets.bundled import WEIGHTS_DIRECTORY

# The layer indices of each stage's convolutions in torchvision's VGG-16.
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
WIDTHS = (64, 128, 256, 512, 512)
_HUB_REPOSITORY = "timm/vgg16.tv_in1k"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Lpips:
    """Feature extraction is separate from the distance, so that a reference's features can be reused."""

    def __init__(self, backbone: Mapping[str, Tensor], device: str = "cpu") -> None:
        self._device = device
        self._backbone = {name: tensor.to(device) for name, tensor in backbone.items()}
        self._weights = torch.tensor(np.load(WEIGHTS_DIRECTORY / "lpips-vgg.npy"), device=device).split(
            WIDTHS
        )

    @torch.no_grad()
    def extract_features(self, image: np.ndarray) -> list[Tensor]:
        pixels = torch.tensor(image).permute(1, 2, 0) / 255
        pixels = (pixels - torch.tensor(_IMAGENET_MEAN)) / torch.tensor(_IMAGENET_STD)
        maps = pixels.contiguous()[None].movedim(-1, 1).to(self._device)
        features: list[Tensor] = []
        for stage in STAGES:
            maps = functional.max_pool2d(maps, 2) if features else maps
            for index in stage:
                weight, bias = (self._backbone[f"features.{index}.{suffix}"] for suffix in ("weight", "bias"))
                maps = functional.conv2d(maps, weight, bias, padding=1).relu_()
            features.append(functional.normalize(maps[0].movedim(0, -1), dim=-1, eps=1e-10))
        return features

    def compute_distance(
        self, first: list[Tensor], second: list[Tensor], valid: np.ndarray | None = None
    ) -> float:
        """Weight each feature position by its fraction of `valid` pixels.

        Invalid pixels still enter the receptive fields, so they must be equal in both images.
        """
        mask = torch.tensor([[True]] if valid is None else valid, device=self._device)[None].float()
        total = 0.0
        for first_map, second_map, channel_weights in zip(first, second, self._weights, strict=True):
            distances = (first_map - second_map).square_() @ channel_weights
            coverage = functional.adaptive_avg_pool2d(mask, distances.shape)
            total += float((distances * coverage).sum() / coverage.sum())
        return total


def load_lpips(vgg: Path | None = None, device: str = "cpu") -> Lpips:
    """`vgg` is torchvision's VGG-16 as safetensors; without it, the file is downloaded once (553 MB)."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ModelError("LPIPS needs more packages; add them with pip install '.[lpips]'.") from error
    names = [
        f"features.{index}.{suffix}" for stage in STAGES for index in stage for suffix in ("weight", "bias")
    ]
    try:
        with safe_open(vgg or hf_hub_download(_HUB_REPOSITORY, "model.safetensors"), "pt") as file:
            return Lpips({name: file.get_tensor(name) for name in names}, device)
    except (OSError, SafetensorError) as error:
        raise ModelError(
            f"VGG-16 cannot be loaded from {vgg or _HUB_REPOSITORY} ({str(error).splitlines()[0]}); "
            f"pass --vgg with a copy of model.safetensors from {_HUB_REPOSITORY}."
        ) from error
