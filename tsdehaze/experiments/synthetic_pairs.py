"""Building paired sets of hazy and clear tiles."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import ProgressCallback, create_thread_runner, ignore_progress
from tsdehaze.experiments.image_io import extract_rgb, open_8bit_source
from tsdehaze.experiments.pair_sets import (
    check_set_paths,
    list_input_files,
    save_pair,
    stage_directory,
    write_set_metadata,
)
from tsdehaze.learn.data.dataset import (
    LabelledImage,
    label_files,
    select_holdout_scenes,
)
from tsdehaze.learn.data.haze import HAZE_GENERATORS, add_haze
from tsdehaze.learn.data.rng import BatchRng
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.profile import Block, Raster
from tsdehaze.raster.resample import downsample_block

# For each protocol and split: the number of variants of a tile per haze type.
PROTOCOLS = {
    "dmrsi": {"train": {"mist": 5, "hazy": 5}, "test": {"mist": 5, "hazy": 1}},
    "uav": {"train": {"uav": 1}, "test": {"uav": 1}},
    "atmospheric": {"train": {"atmospheric": 1}, "test": {"atmospheric": 1}},
}
_MAX_LEVELS = 10  # 1 m to 512 m


@dataclass(frozen=True)
class SynthOptions:
    """`variants` overrides the protocol's variant count; `terrain` is the default terrain label."""

    protocol: str = "atmospheric"
    size: int = 512
    levels: int = _MAX_LEVELS
    variants: int | None = None
    test_share: float = 0.2
    terrain: str = ""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.protocol not in PROTOCOLS:
            raise OptionError(f"Unknown protocol {self.protocol!r}; choose one of {', '.join(PROTOCOLS)}.")


class _Scene(NamedTuple):
    image: LabelledImage
    split: str


def synthesise_pairs(
    inputs: Sequence[Path],
    output_directory: Path,
    options: SynthOptions,
    *,
    overwrite: bool = False,
    progress_callback: ProgressCallback = ignore_progress,
) -> dict[str, int]:
    """Write train/ and test/, each with hazy/, clear/ and a manifest, and return their pair counts.

    `inputs` are clear 8-bit rasters, or directories of them.
    """
    paths = list_input_files(inputs)
    check_set_paths(paths, output_directory, overwrite)
    labelled_images = label_files(paths)
    holdout = select_holdout_scenes(
        [image.scene for image in labelled_images], options.test_share, options.seed
    )
    scenes = [
        _Scene(image, "test" if options.test_share >= 1 or image.scene in holdout else "train")
        for image in labelled_images
    ]
    with (
        stage_directory(output_directory) as directory,
        create_thread_runner(progress_callback=progress_callback) as runner,
    ):
        rows: dict[str, list[list[object]]] = {}
        rows_by_scene = runner.map("synth", partial(_write_pairs, directory, options), scenes)
        for scene, scene_rows in zip(scenes, rows_by_scene, strict=True):
            if scene_rows:
                rows.setdefault(scene.split, []).extend(scene_rows)
        if not rows:
            raise InputError(f"{paths[0]} has no {options.size} px tile without nodata; lower --size.")
        write_set_metadata(directory, rows, asdict(options))
    return {split: len(split_rows) for split, split_rows in rows.items()}


def _iter_pyramid_tiles(raster: Raster, size: int, levels: int) -> Iterator[tuple[int, Rect, Block]]:
    """Yield (level, rect, block) for every complete tile of a 2x pyramid. Each pixel is read once."""
    profile = raster.profile

    def visit_quadtree(level: int, tile: Rect) -> Iterator[tuple[int, Rect, Block]]:
        """Yield the descendants of `tile`, then `tile` itself if it lies within the raster."""
        clipped = tile.intersect(profile.bounds)
        if level == 0:
            if clipped == tile:
                yield level, tile, raster.read(tile)
            return
        children = []
        for child in clipped.iter_grid_tiles(tile.height // 2):
            for descendant in visit_quadtree(level - 1, child):
                yield descendant
                if descendant[0] == level - 1:
                    children.append(descendant[2])
        if len(children) == 4 and all(child.valid is None for child in children):
            halves = [np.hstack([child.pixels for child in children[first : first + 2]]) for first in (0, 2)]
            yield level, tile, downsample_block(Block(np.vstack(halves)), profile)

    if min(profile.bounds.shape) < size:
        rect = profile.bounds.intersect(Rect.from_size(size, size))
        yield 0, rect, raster.read(rect)
        return
    for tile in profile.bounds.iter_grid_tiles(size << (levels - 1)):
        yield from visit_quadtree(levels - 1, tile)


def _write_pairs(directory: Path, options: SynthOptions, scene: _Scene) -> list[list[object]]:
    """Writes the pairs of one input, and returns their rows of the manifest."""
    image, source = scene.image, open_8bit_source(scene.image.path)
    resolution = image.resolution or compute_ground_resolution(source.profile)
    rows: list[list[object]] = []
    for level, tile, block in _iter_pyramid_tiles(source, options.size, options.levels):
        if block.valid is not None:
            continue
        clear = torch.from_numpy(extract_rgb(block, source.profile))[None] / 255
        for haze, count in PROTOCOLS[options.protocol][scene.split].items():
            for variant in range(options.variants or count):
                name = f"{image.path.stem}_{level}_{tile.top}_{tile.left}_{haze}{variant}.png"
                # Seeded by name, so that a pair does not depend on the other inputs or their order.
                hazy = add_haze(
                    BatchRng.from_seeds(1, options.seed, zlib.crc32(name.encode())),
                    clear,
                    HAZE_GENERATORS[haze],
                )
                save_pair(directory / scene.split, name, hazy[0].numpy(), clear[0].numpy())
                metres = f"{resolution * 2**level:.4g}" if resolution else ""
                rows.append(
                    [
                        f"hazy/{name}",
                        image.source,
                        image.scene,
                        image.terrain or options.terrain,
                        metres,
                        haze,
                    ]
                )
    return rows
