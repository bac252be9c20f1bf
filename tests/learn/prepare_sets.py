"""python -m tests.learn.prepare_sets DATA OUT: build the real training sets and the validation sets of `field-real`.

DATA holds corpus/train, stacks/rondonia and pairs/l1c_dates. No site, and no ground, is in both splits.
"""

import csv
import shutil
import sys
from pathlib import Path

from tsdehaze.experiments.date_pairs import DatePairOptions, cut_date_pairs
from tsdehaze.experiments.scores import format_csv_rows
from tsdehaze.learn.data.samplers import split_dataset
from tsdehaze.learn.recipe import read_recipe

L1C_VALIDATION_SITES = {"narrabeen", "cs12_roi1", "cs12_roi2", "cs12_roi13"}  # a coast and three deserts
RONDONIA_OPTIONS = DatePairOptions(size=750, test_share=1 / 3, value_range=(0, 3000))


def write_manifest(directory, columns, rows):
    (directory / "manifest.csv").write_text(format_csv_rows([columns, *rows]), encoding="utf-8")


def copy_file(path, directory):
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, directory / path.name)


def cut_rondonia(stack, output_directory):
    """The September date is two months from the reference, so it supplies veils but no targets."""
    reference, *dates = sorted(stack.glob("*.tif"))
    cut_date_pairs(dates[:2], reference, output_directory / "smoke", RONDONIA_OPTIONS)
    cut_date_pairs(dates[2:], reference, output_directory / "cloud", RONDONIA_OPTIONS)


def split_l1c_dates(pairs, output_directory):
    rows_by_split = {"train": [], "test": []}
    for row in csv.DictReader((pairs / "sources.csv").read_text(encoding="utf-8").splitlines()):
        split = "test" if row["scene"] in L1C_VALIDATION_SITES else "train"
        rows_by_split[split].append([f"hazy/{row['file']}", row["scene"]])
        for side in ("hazy", "clear"):
            copy_file(pairs / side / row["file"], output_directory / split / side)
    for split, rows in rows_by_split.items():
        write_manifest(output_directory / split, ["file", "scene"], rows)


def copy_validation_tiles(corpus, output_directory):
    """Copy the scenes that the recipe holds out."""
    _, images = split_dataset(read_recipe("field-real"), corpus)
    for image in images:
        copy_file(image.path, output_directory)
    rows = [[image.path.name, image.scene, image.terrain] for image in images]
    write_manifest(output_directory, ["file", "scene", "terrain"], rows)


def main(data_directory, output_directory):
    cut_rondonia(data_directory / "stacks/rondonia", output_directory)
    split_l1c_dates(data_directory / "pairs/l1c_dates", output_directory / "l1c")
    copy_validation_tiles(data_directory / "corpus/train", output_directory / "tiles")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
