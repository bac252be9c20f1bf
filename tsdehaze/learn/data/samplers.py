"""Splitting a dataset and creating the samplers that a recipe specifies."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tsdehaze.core.errors import InputError
from tsdehaze.learn.data.batch import Sampler
from tsdehaze.learn.data.cell_dataset import CellDataset
from tsdehaze.learn.data.cell_samples import CellSampler
from tsdehaze.learn.data.dataset import (
    LabelledImage,
    find_paired_files,
    list_labelled_images,
    read_rgb,
    select_holdout_scenes,
)
from tsdehaze.learn.data.date_stacks import list_date_stacks
from tsdehaze.learn.data.exposure import NormalisedSampler, sample_normalising_gain, sample_rendering_gain
from tsdehaze.learn.data.haze import create_haze_mixture
from tsdehaze.learn.data.linear_samples import LINEAR_TERRAIN_WEIGHTS, ReflectanceSampler
from tsdehaze.learn.data.mixed_samples import MixedSampler, WeightedSource
from tsdehaze.learn.data.pixel_samples import (
    CellStatisticsSampler,
    HazingSampler,
    PairSampler,
    SmallCellSampler,
)
from tsdehaze.learn.data.real_data import NO_REAL_DATA, PairFiles, RealData
from tsdehaze.learn.data.real_pairs import PairDataset
from tsdehaze.learn.data.real_samples import RealPairSampler, RealVeilSampler
from tsdehaze.learn.data.seamline_samples import SeamlineSampler
from tsdehaze.learn.data.terrain_samples import TERRAIN_WEIGHTS, TerrainSampler
from tsdehaze.learn.recipe import Recipe
from tsdehaze.learn.whole_image import dehaze_image
from tsdehaze.nets.networks import load_network
from tsdehaze.nets.registry import find_checkpoint


def split_dataset(recipe: Recipe, data_directory: Path) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return (training, validation) images. The second list is empty if there is only one scene."""
    labelled_images = list_labelled_images(
        data_directory / "hazy" if recipe.samples == "pairs" else data_directory
    )
    holdout = select_holdout_scenes([image.scene for image in labelled_images], recipe.validation_share)
    training_images = [image for image in labelled_images if image.scene not in holdout]
    return training_images, [image for image in labelled_images if image.scene in holdout]


def compute_data_digest(
    recipe: Recipe,
    data_directory: Path,
    labelled_images: Sequence[LabelledImage],
    real_splits: Sequence[RealData] = (),
) -> str:
    """Hash the contents and labels of everything that samples are drawn from, but not its location."""
    paths = [image.path for image in labelled_images]
    if recipe.samples == "pairs":
        paths += find_paired_files(labelled_images, data_directory / "clear")
    if recipe.samples == "seamlines":
        paths += [path for stack in list_date_stacks(data_directory) for path in stack]
    if recipe.samples == "rehazed" or (recipe.is_mixed and recipe.anchor and recipe.start):
        paths.append(find_checkpoint(recipe.start))
    digest = hashlib.sha256(repr([(image.scene, image.source) for image in labelled_images]).encode())
    if recipe.is_mixed:
        groups = [pairs for split in real_splits for pairs in split]
        paths += [path for pairs in groups for pair in pairs for path in (pair.hazy.path, pair.clear)]
        digest.update(repr([[image.terrain for image in labelled_images], list(map(len, groups))]).encode())
    for path in paths:
        try:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}); check its permissions.") from error
    return digest.hexdigest()


def _read_pair(hazy: Path, clear: Path) -> Tensor:
    images = [read_rgb(hazy), read_rgb(clear)]
    if images[0].shape != images[1].shape:
        raise InputError(
            f"{hazy} has shape {images[0].shape} but {clear} has {images[1].shape}; a pair must match."
        )
    return torch.from_numpy(np.concatenate(images))


def _create_mixed_sampler(
    recipe: Recipe, synthetic: CellSampler, real_data: RealData, device: str
) -> MixedSampler:
    """A real source without data passes its share to the synthetic `reflectance` source."""
    dataset, max_scale = synthetic.dataset, recipe.max_scale
    linear_dataset = dataset.weight_by_terrain(LINEAR_TERRAIN_WEIGHTS)

    def load_pairs(pairs: Sequence[PairFiles]) -> PairDataset:
        return PairDataset(_read_pair(pair.hazy.path, pair.clear).to(device) for pair in pairs)

    is_normalised = recipe.exposure == "normalised"
    sample_gain = sample_normalising_gain if is_normalised else sample_rendering_gain
    linear_share = recipe.reflectance_share + recipe.pair_share + recipe.veil_share
    sources = []
    if recipe.pair_share and real_data.pairs:
        pair_sampler = RealPairSampler(load_pairs(real_data.pairs), max_scale, sample_gain)
        sources.append(WeightedSource(pair_sampler, recipe.pair_share))
    if recipe.veil_share and (veil_pairs := [*real_data.pairs, *real_data.veils]):
        veil_sampler = RealVeilSampler(load_pairs(veil_pairs), linear_dataset, max_scale, sample_gain)
        sources.append(WeightedSource(veil_sampler, recipe.veil_share))
    reflectance_share = linear_share - sum(source.share for source in sources)
    sources.append(
        WeightedSource(ReflectanceSampler(linear_dataset, max_scale, sample_gain), reflectance_share)
    )
    display_sources: list[tuple[Sampler, float]] = [
        (TerrainSampler(dataset.weight_by_terrain(TERRAIN_WEIGHTS), max_scale), recipe.terrain_share),
        (synthetic, 1 - linear_share - recipe.terrain_share),
    ]
    sources += [
        WeightedSource(NormalisedSampler(sampler) if is_normalised else sampler, share, recipe.anchor)
        for sampler, share in display_sources
    ]
    return MixedSampler([source for source in sources if source.share > 1e-9])


def create_sampler(
    recipe: Recipe,
    data_directory: Path,
    labelled_images: Sequence[LabelledImage],
    device: str,
    real_data: RealData = NO_REAL_DATA,
) -> Sampler:
    if recipe.samples == "seamlines":
        return SeamlineSampler(CellDataset(labelled_images, device), list_date_stacks(data_directory), device)
    haze = create_haze_mixture(recipe.haze, recipe.clear_share)
    if recipe.samples == "cells":
        synthetic = CellSampler(CellDataset(labelled_images, device), haze, recipe.max_scale)
        return _create_mixed_sampler(recipe, synthetic, real_data, device) if recipe.is_mixed else synthetic
    is_field_model = recipe.network_class.model_type == "field"
    if recipe.samples == "pairs":
        paths = zip(
            labelled_images, find_paired_files(labelled_images, data_directory / "clear"), strict=True
        )
        pairs = PairSampler([_read_pair(image.path, clear).to(device) for image, clear in paths])
        return CellStatisticsSampler(pairs) if is_field_model else pairs
    images = (torch.from_numpy(read_rgb(image.path)).to(device) for image in labelled_images)
    if recipe.samples == "rehazed":
        first_stage = load_network(find_checkpoint(recipe.start)).to(device)
        images = (dehaze_image(first_stage, image) for image in images)
    if is_field_model:
        return SmallCellSampler(images, haze, recipe.vary_ground)
    return HazingSampler(list(images), haze, recipe.vary_ground)
