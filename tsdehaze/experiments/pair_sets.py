"""The directory that `synth` writes: train/ and test/, each with hazy/, clear/ and a manifest."""

import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.core.files import translate_os_errors
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.experiments.scores import format_csv_rows
from tsdehaze.learn.data.dataset import MANIFEST_FILE, list_image_files
from tsdehaze.raster.io.source import open_source

FORMAT_VERSION = 1
METADATA_FILE = "synth.json"
_COLUMNS = ("file", "source", "scene", "terrain", "gsd_m", "haze")


def list_input_files(inputs: Sequence[Path]) -> list[Path]:
    """Replace each directory by its images."""
    return [path for entry in inputs for path in (list_image_files(entry) if entry.is_dir() else [entry])]


def check_set_paths(paths: Sequence[Path], output_directory: Path, overwrite: bool) -> None:
    for stem, count in Counter(path.stem.lower() for path in paths).items():
        if count > 1:
            raise InputError(f"{count} inputs are named {stem}, so their tiles would collide; rename them.")
    if not output_directory.exists() or (output_directory.is_dir() and not any(output_directory.iterdir())):
        return
    if not (metadata_path := output_directory / METADATA_FILE).is_file():
        raise OutputError(
            f"{output_directory} exists and is not a set that tsdehaze synth made; choose another --out."
        )
    with translate_os_errors(output_directory):
        parse_versioned_json(
            metadata_path.read_bytes(),
            lambda fields, version: fields,
            name=metadata_path,
            max_version=FORMAT_VERSION,
            error_type=OutputError,
            remedy="choose another --out",
            version_key="format_version",
        )
    if any(
        Path(file).resolve().is_relative_to(output_directory.resolve())
        for path in paths
        for file in open_source(path).files
    ):
        raise OutputError(f"{output_directory} holds the inputs; choose another --out.")
    if not overwrite:
        raise OutputError(f"{output_directory} exists already; add --overwrite to replace it.")


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose contents replace the existing dataset on success."""
    directory = output_directory.resolve().with_name(f".{secrets.token_hex(6)}.partial")
    with translate_os_errors(output_directory):
        directory.mkdir(parents=True)
        try:
            yield directory
            output_directory.mkdir(exist_ok=True)
            for name in ("train", "test"):
                if (output_directory / name).exists():
                    shutil.rmtree(output_directory / name)
            for entry in sorted(directory.iterdir()):
                entry.replace(output_directory / entry.name)
        finally:
            shutil.rmtree(directory)


def save_pair(split_directory: Path, name: str, hazy: np.ndarray, clear: np.ndarray) -> None:
    """Save two (3, H, W) images in [0, 1] as 8-bit PNG files."""
    for side, image in (("hazy", hazy), ("clear", clear)):
        (split_directory / side).mkdir(parents=True, exist_ok=True)
        pixels = (image.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
        Image.fromarray(pixels).save(split_directory / side / name, compress_level=1)


def write_set_metadata(
    directory: Path, rows_by_split: Mapping[str, Sequence[Sequence[object]]], options: dict[str, object]
) -> None:
    """Each row has the values of `_COLUMNS`."""
    for split, rows in rows_by_split.items():
        (directory / split / MANIFEST_FILE).write_text(format_csv_rows([_COLUMNS, *rows]), encoding="utf-8")
    (directory / METADATA_FILE).write_text(
        dump_versioned_json(options, FORMAT_VERSION, version_key="format_version")
    )
