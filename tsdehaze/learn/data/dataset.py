"""Directories of 8-bit images, their labels, and splits by scene."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tsdehaze.core.errors import InputError
from tsdehaze.learn.data.manifest import read_manifest

MANIFEST_FILE = "manifest.csv"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")


@dataclass(frozen=True)
class LabelledImage:
    """An image and its manifest labels. Without a manifest, each image is a separate scene."""

    path: Path
    scene: str
    source: str = ""
    terrain: str = ""
    resolution: float | None = None
    haze: str = ""


def read_rgb(path: Path) -> np.ndarray:
    """(3, H, W) uint8."""
    try:
        with Image.open(path) as image:
            # Pillow opens 16-bit RGB as 8-bit, keeping only the high byte; the raw mode reveals it.
            if image.mode.startswith(("I", "F")) or re.search(r";16[BLN]", str(image.tile)):
                raise ValueError("it has more than 8 bits")
            return np.array(image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as an 8-bit image ({error}); remove it, or cut it with `tsdehaze synth`."
        ) from error


def list_image_files(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory; pass a directory of images.")
    paths = sorted(
        path
        for path in directory.iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
    )
    if not paths:
        raise InputError(f"{directory} holds no images; pass a directory of PNG, JPEG or TIFF files.")
    return paths


def _read_manifest_rows(directory: Path) -> dict[Path, dict[str, str]]:
    rows: dict[Path, dict[str, str]] = {}
    for manifest in (directory.resolve().parent / MANIFEST_FILE, directory / MANIFEST_FILE):
        if manifest.is_file():
            rows |= read_manifest(manifest)
    return rows


def label_files(paths: Sequence[Path]) -> list[LabelledImage]:
    """Read labels from `manifest.csv` in each image's directory or its parent."""
    rows = {
        path: row
        for directory in {path.parent for path in paths}
        for path, row in _read_manifest_rows(directory).items()
    }
    unmatched_paths = {path.stem.casefold(): path for path in rows if not path.exists()}
    labelled_images = []
    for path in paths:
        if path.resolve() not in rows and (listed_path := unmatched_paths.get(path.stem.casefold())):
            raise InputError(
                f"{MANIFEST_FILE} has no row for {path}, but one for {listed_path}, which does not exist; "
                "correct its `file` column."
            )
        row = rows.get(path.resolve(), {})
        try:
            resolution = float(row["gsd_m"]) if row.get("gsd_m") else None
        except ValueError as error:
            raise InputError(
                f"The {MANIFEST_FILE} gives {path} a gsd_m that is not a number; correct it."
            ) from error
        source, terrain, haze = (row.get(column) or "" for column in ("source", "terrain", "haze"))
        labelled_images.append(
            LabelledImage(path, row.get("scene") or path.stem, source, terrain, resolution, haze)
        )
    return labelled_images


def list_labelled_images(directory: Path) -> list[LabelledImage]:
    return label_files(list_image_files(directory))


def find_paired_files(labelled_images: Sequence[LabelledImage], directory: Path) -> list[Path]:
    """Return, for each image, the file in `directory` with the same stem."""
    paths_by_stem = {path.stem: path for path in list_image_files(directory)}
    for image in labelled_images:
        if image.path.stem not in paths_by_stem:
            raise InputError(f"{directory} has no image matching {image.path}; add one with the same stem.")
    return [paths_by_stem[image.path.stem] for image in labelled_images]


def select_holdout_scenes(scenes: Sequence[str], fraction: float, seed: int = 0) -> set[str]:
    """Select scenes that cover about `fraction` of `scenes`, which has one entry per image.

    Given two or more distinct scenes and a positive `fraction`, at least one is selected, but never all.
    """
    image_counts = Counter(scenes)
    if fraction <= 0 or len(image_counts) < 2:
        return set()
    shuffled = sorted(image_counts, key=lambda scene: hashlib.sha256(f"{seed} {scene}".encode()).digest())
    holdout, remaining_count = set(), fraction * len(scenes)
    for scene in shuffled[1:]:
        if image_counts[scene] <= remaining_count:
            holdout.add(scene)
            remaining_count -= image_counts[scene]
    return holdout or {min(shuffled, key=image_counts.__getitem__)}
