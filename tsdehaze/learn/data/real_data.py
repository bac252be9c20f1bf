"""The files of `--pairs` and `--veils`, split by site."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tsdehaze.core.errors import OptionError
from tsdehaze.learn.data.dataset import (
    LabelledImage,
    find_paired_files,
    list_labelled_images,
    select_holdout_scenes,
)
from tsdehaze.learn.recipe import Recipe


class PairFiles(NamedTuple):
    hazy: LabelledImage
    clear: Path


class RealData(NamedTuple):
    """`pairs` supply targets and veils. `veils` supply only veils, so their clear side may have some haze."""

    pairs: Sequence[PairFiles] = ()
    veils: Sequence[PairFiles] = ()


NO_REAL_DATA = RealData()


def _list_pair_files(directory: Path) -> list[PairFiles]:
    hazy_images = list_labelled_images(directory / "hazy")
    return list(map(PairFiles, hazy_images, find_paired_files(hazy_images, directory / "clear")))


def split_real_data(
    recipe: Recipe, pair_directories: Sequence[Path], veil_directories: Sequence[Path]
) -> tuple[RealData, RealData]:
    """Return (training, validation) data. A scene that is held out is held out of every directory."""
    if pair_directories and not (recipe.is_mixed and (recipe.pair_share or recipe.veil_share)):
        raise OptionError(
            '--pairs needs a recipe with samples = "cells" and a pair_share; try the recipe `field-real`.'
        )
    if veil_directories and not (recipe.is_mixed and recipe.veil_share):
        raise OptionError(
            '--veils needs a recipe with samples = "cells" and a veil_share; try the recipe `field-real`.'
        )
    groups = [
        [pair for directory in directories for pair in _list_pair_files(directory)]
        for directories in (pair_directories, veil_directories)
    ]
    pair_scenes, veil_scenes = ([pair.hazy.scene for pair in pairs] for pairs in groups)
    holdout = select_holdout_scenes(pair_scenes, recipe.validation_share) | select_holdout_scenes(
        [scene for scene in veil_scenes if scene not in pair_scenes], recipe.validation_share
    )
    return (
        RealData(*([pair for pair in pairs if pair.hazy.scene not in holdout] for pairs in groups)),
        RealData(*([pair for pair in pairs if pair.hazy.scene in holdout] for pairs in groups)),
    )
