"""Writes one fixture of every stored format with the importable tsdehaze, into `releases/VERSION`.

Run `python -m tests.compatibility.generate` once per release. Existing fixtures are never regenerated.
"""

import shutil
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
from affine import Affine

import tsdehaze
from tests.rasters import add_haze, make_clear_image, make_offset_profile, write_raster

# Batch state identifies an input by its absolute path, so generation and tests share this directory.
FIXTURE_ROOT = Path("/tmp/tsdehaze-fixtures")
RELEASES_DIRECTORY = Path(__file__).absolute().with_name("releases")
STORE_OPTIONS = {
    "xyz": ("--format=xyz", "--zoom=16-17"),
    "sheets": ("--format=tiles", "--sheet-size=256"),
    "store.mbtiles": ("--zoom=16-17",),
    "store.gpkg": ("--zoom=16-17",),
}
# Stores whose files differ between releases, by name: the input, then the options.
MIGRATED_STORE_ARGUMENTS = {
    "cdb": ("coarse.tif", "--format=cdb", "--background=grey"),
    "tms": ("west.tif", "--format=tms", "--zoom=16-17"),
    "msfs": ("airfield.tif", "--format=msfs"),
    "flightgear": ("town.tif", "--format=flightgear", "--tile-size=64"),
}
BATCH_OPTIONS = {"batch": (), "batch-sheets": ("--format=tiles",), "batch.mbtiles": ("--zoom=16-17",)}
RECIPE = """format_version = 1
architecture = "aod"
window = 16
batch = 2
steps = 4
validate_every = 2
validation_share = 0
"""


def write_inputs() -> None:
    hazy = add_haze(make_clear_image(24, 80))
    write_raster(Path("west.tif"), hazy[:, :, :40], **make_offset_profile(3, 13))
    write_raster(Path("east.tif"), hazy[:, :, 40:], **make_offset_profile(3, 53))
    for name, left in (("a", 0), ("b", 40)):
        pixels = hazy[:, :, left : left + 40].astype(np.uint16) * 16
        write_raster(Path(f"archive/{name}.tif"), pixels, photometric="RGB", **make_offset_profile(0, left))
    coarse_transform = Affine(0.02, 0, 15, 0, -0.02, 49.5)
    write_raster(Path("coarse.tif"), hazy[:, :, :24], crs="EPSG:4326", transform=coarse_transform)
    write_raster(Path("airfield.tif"), hazy[:, :4, :4])
    town_transform = coarse_transform @ Affine.scale(0.1)
    write_raster(Path("town.tif"), hazy[:, :, :24], crs="EPSG:4326", transform=town_transform)
    write_raster(Path("clear.tif"), make_clear_image(32, 64))
    Path("recipe.toml").write_text(RECIPE)


def run_command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "tsdehaze", *arguments], check=True)


def write_interrupted_training() -> None:
    from tsdehaze.learn.recipe import read_recipe
    from tsdehaze.learn.training import train_network

    def interrupt_training(record: object) -> None:
        raise KeyboardInterrupt

    recipe = read_recipe(Path("recipe.toml"))
    with suppress(KeyboardInterrupt):
        train_network(
            recipe, Path("set/train/clear"), Path("training"), device="cpu", log_callback=interrupt_training
        )


def generate_fixtures() -> None:
    FIXTURE_ROOT.mkdir()
    with chdir(FIXTURE_ROOT):
        write_inputs()
        run_command("run", "west.tif", "--out=run.tif", "--save-field=field.tif", "--report=report.json")
        for name, options in STORE_OPTIONS.items():
            run_command("run", "west.tif", "--out", name, *options)
        for name, arguments in MIGRATED_STORE_ARGUMENTS.items():
            run_command("run", "--out", name, *arguments)
        for name, options in BATCH_OPTIONS.items():
            run_command("batch", "archive", "--out", name, *options)
        run_command("synth", "clear.tif", "--out=set", "--size=32", "--levels=1", "--terrain=farmland")
        write_interrupted_training()
    RELEASES_DIRECTORY.mkdir(exist_ok=True)
    destination = RELEASES_DIRECTORY / tsdehaze.__version__
    assert not destination.exists()
    shutil.move(FIXTURE_ROOT, destination)


if __name__ == "__main__":
    generate_fixtures()
