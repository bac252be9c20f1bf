"""Adding synthetic haze to a mosaic, for demos and benchmarks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tsdehaze.core.errors import OptionError
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import ProgressCallback, ignore_progress
from tsdehaze.dehaze.field import get_source_rect, upsample_array
from tsdehaze.experiments.image_io import extract_rgb, open_8bit_source, write_derived_raster
from tsdehaze.learn.data.haze import HAZE_GENERATORS, Haze
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.raster.pixel_ops import avoid_nodata_value, copy_masked_pixels
from tsdehaze.raster.profile import Block, Raster, RasterProfile

_MAX_MAP_SIZE = 1024


@dataclass(frozen=True)
class HazedRaster:
    """`haze` has one sample per `spacing` pixels and covers `map_rect`, in sample coordinates."""

    profile: RasterProfile
    source: Raster
    haze: Haze
    spacing: int
    map_rect: Rect

    def read(self, rect: Rect) -> Block:
        block = self.source.read(rect)
        for strip in rect.split_on_grid(
            128, rect.right
        ):  # floats for the entire rect would triple the memory
            self._add_haze_in_place(block.get_view(strip.to_slices(rect)), strip)
        return block

    def _add_haze_in_place(self, block: Block, rect: Rect) -> None:
        index = get_source_rect(rect, self.spacing).to_slices(self.map_rect)
        transmission, veil = (
            torch.from_numpy(
                np.stack([upsample_array(plane[index].numpy(), rect, self.spacing) for plane in maps[0]])
            )
            for maps in self.haze[:2]
        )
        clear = torch.from_numpy(extract_rgb(block, self.profile))[None] / 255
        hazy = Haze(transmission[None], veil[None], self.haze.gamma).apply_to_image(clear)[0]
        bands = list(self.profile.colour_bands)
        hazy = hazy if len(bands) == 3 else hazy.mean(0, keepdim=True)
        colour = (hazy.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous().numpy()
        avoid_nodata_value(colour, self.profile)
        if block.valid is not None:
            copy_masked_pixels(colour, np.ascontiguousarray(block.pixels[..., bands]), ~block.valid)
        block.pixels[..., bands] = colour


def write_hazy_mosaic(
    clear: Path,
    output_path: Path,
    *,
    haze: str = "smooth",
    seed: int = 0,
    overwrite: bool = False,
    progress_callback: ProgressCallback = ignore_progress,
) -> None:
    """Writes a COG of `clear` under one of `HAZE_GENERATORS`, with the same georeferencing and mask."""
    if haze not in HAZE_GENERATORS:
        raise OptionError(f"Unknown haze {haze!r}; choose one of {', '.join(HAZE_GENERATORS)}.")
    source = open_8bit_source(clear)
    bounds = source.profile.bounds
    spacing = 8
    while max(bounds.shape) > spacing * _MAX_MAP_SIZE:
        spacing *= 2
    map_rect = get_source_rect(bounds, spacing)
    # The features grow with the spacing, so that a huge mosaic's haze stays as smooth as a small one's.
    maps = HAZE_GENERATORS[haze](BatchRng.from_seeds(1, seed), map_rect.shape, torch.full((1, 1, 1, 1), 8.0))
    write_derived_raster(
        HazedRaster(source.profile, source, maps, spacing, map_rect),
        source.files,
        output_path,
        overwrite,
        progress_callback,
    )
