"""Saving the K(x) map that a `kcnn` model estimates."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tsdehaze.core.errors import ModelError
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import ProgressCallback, ignore_progress
from tsdehaze.experiments.image_io import extract_rgb, open_8bit_source, write_derived_raster
from tsdehaze.learn.whole_image import create_padded_batch
from tsdehaze.nets.architectures.kcnn import KNetwork
from tsdehaze.nets.networks import load_network
from tsdehaze.nets.registry import find_checkpoint
from tsdehaze.raster.profile import Band, Block, Raster, RasterProfile

_HALO = 32  # exceeds the radius of the network's receptive field
_CHUNK_SIZE = 512


@dataclass(frozen=True)
class KMapRaster:
    profile: RasterProfile
    source: Raster
    network: KNetwork

    @torch.no_grad()
    def read(self, rect: Rect) -> Block:
        values = np.empty((*rect.shape, len(self.profile.bands)), np.float32)
        for chunk in rect.split_on_grid(_CHUNK_SIZE):
            # An even origin aligns the network's 2x2 pooling across chunks.
            padded_rect = chunk.scale_down(2).scale_up(2).pad(_HALO).intersect(self.profile.bounds)
            block = self.source.read(padded_rect)
            hazy = create_padded_batch(torch.from_numpy(extract_rgb(block, self.source.profile)), 2)
            k = (
                self.network.estimate_maps(hazy)[-1][0, :, : padded_rect.height, : padded_rect.width]
                .permute(1, 2, 0)
                .numpy()
            )
            if block.valid is not None:
                k[~block.valid] = np.nan
            values[chunk.to_slices(rect)] = k[chunk.to_slices(padded_rect)]
        valid = ~np.isnan(values[..., 0])
        return Block(values, None if valid.all() else valid)


def save_k_map(
    hazy: Path,
    output_path: Path,
    *,
    model: str = "kcnn",
    overwrite: bool = False,
    progress_callback: ProgressCallback = ignore_progress,
) -> None:
    """Writes a float32 COG: K for red, green and blue, or the one map of an ablated network."""
    source = open_8bit_source(hazy)
    network = load_network(find_checkpoint(model))
    if not isinstance(network, KNetwork):
        raise ModelError(f"{model} does not estimate K(x); give --model a kcnn checkpoint.")
    band_count = network.estimate_maps(torch.zeros(1, 3, 8, 8))[-1].shape[1]
    bands = (Band(description="transmission" if network.transmission else "K"),) * band_count
    profile = RasterProfile(
        *source.profile.bounds.shape,
        "float32",
        bands,
        tuple(range(band_count)),
        nodata=np.nan,
        georeference=source.profile.georeference,
    )
    write_derived_raster(
        KMapRaster(profile, source, network),
        [*source.files, str(find_checkpoint(model))],
        output_path,
        overwrite,
        progress_callback,
    )
