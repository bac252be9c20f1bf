"""Manifests and recipes as editors save them, and the identity of training data."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.learn.test_training import MODELS_DIRECTORY, TINY_RECIPE, Interrupted, interrupt_training
from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.learn.data.dataset import list_labelled_images, read_rgb
from tsdehaze.learn.recipe import read_recipe
from tsdehaze.learn.training import WEIGHTS_FILE, train_network

MANIFEST_TEXT = "file,scene,terrain,gsd_m\nimages/a.png,Köln,city,0.5\nimages/b.png,Köln,farm,2\n"


def read_labels(directory, content):
    (directory / "images").mkdir()
    for name in ("a.png", "b.png"):
        (directory / "images" / name).touch()
    (directory / "manifest.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return [
        (image.scene, image.terrain, image.resolution) for image in list_labelled_images(directory / "images")
    ]


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST_TEXT.replace(",", ";"),
        MANIFEST_TEXT.replace(",", ";").replace("0.5", "0,5"),
        MANIFEST_TEXT.replace(",", "\t"),
        MANIFEST_TEXT.replace(",", " , "),
        MANIFEST_TEXT.replace("/", "\\"),
        MANIFEST_TEXT.replace("file,scene,terrain,gsd_m", "File,SCENE,Terrain,GSD m"),
        "Survey tiles, 2024\n\n" + MANIFEST_TEXT + ",,,\n",
        "\ufeffsep=;\r\n" + MANIFEST_TEXT.replace(",", ";").replace("\n", "\r\n"),
    ],
)
def test_manifest_variant_keeps_labels(tmp_path, content):
    assert read_labels(tmp_path, content) == [("Köln", "city", 0.5), ("Köln", "farm", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MANIFEST_TEXT.replace("file", "name"), "no header row with a `file` column"),
        (MANIFEST_TEXT.replace("terrain", "Scene"), "two `scene` columns"),
        (MANIFEST_TEXT.replace("0.5", "0,5"), "line 2 has more cells"),
        (MANIFEST_TEXT.replace("b.png", "a.png"), "two rows with different labels"),
        (MANIFEST_TEXT.replace("images/", ""), "which does not exist"),
        (MANIFEST_TEXT.encode("utf-16"), "not UTF-8"),
        (MANIFEST_TEXT.encode("cp1252"), "not UTF-8"),
    ],
)
def test_unreadable_manifest_is_refused_with_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path, content)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_colour_image_is_refused(tmp_path, name):
    cv2.imwrite(tmp_path / name, np.full((8, 8, 3), 4000, np.uint16))
    with pytest.raises(InputError, match="more than 8 bits"):
        read_rgb(tmp_path / name)


def test_recipe_with_byte_order_mark(tmp_path):
    (tmp_path / "aod.toml").write_text((MODELS_DIRECTORY / "aod.toml").read_text(), encoding="utf-8-sig")
    assert read_recipe(tmp_path / "aod.toml") == read_recipe(MODELS_DIRECTORY / "aod.toml")


@pytest.mark.parametrize("changed_name", ["hazy/tile0.png", "clear/tile0.png", "hazy/manifest.csv"])
def test_resume_refuses_changed_data_and_accepts_moved_data(image_directory, tmp_path, changed_name):
    recipe, data_directory = replace(TINY_RECIPE, samples="pairs"), tmp_path / "data"
    for name in ("hazy", "clear"):
        shutil.copytree(image_directory, data_directory / name)
    with pytest.raises(Interrupted):
        train_network(recipe, data_directory, tmp_path / "run", device="cpu", log_callback=interrupt_training)
    shutil.copytree(data_directory, tmp_path / "moved")
    changed_path = data_directory / changed_name
    if changed_path.suffix == ".csv":
        changed_path.write_text(changed_path.read_text().replace("scene1", "scene0"))
    else:
        Image.new("RGB", (72, 48), "green").save(changed_path)
    with pytest.raises(OutputError, match="another recipe or data set"):
        train_network(recipe, data_directory, tmp_path / "run", device="cpu")
    log_entries = []
    train_network(recipe, tmp_path / "moved", tmp_path / "run", device="cpu", log_callback=log_entries.append)
    assert [entry.step for entry in log_entries] == [4, 6]


def test_weights_created_during_run_are_not_replaced(image_directory, tmp_path):
    with pytest.raises(OutputError, match="--overwrite"):
        train_network(
            TINY_RECIPE,
            image_directory,
            tmp_path,
            device="cpu",
            progress_callback=lambda _: (tmp_path / WEIGHTS_FILE).write_text("x"),
        )
    assert (tmp_path / WEIGHTS_FILE).read_text() == "x"


@pytest.mark.parametrize(("seconds", "expected"), [(1e-9, [(1, 1)]), (0, [(1, 3), (2, 3), (3, 3)])])
def test_progress_reports_actual_steps(image_directory, tmp_path, seconds, expected):
    reports = []
    train_network(
        replace(TINY_RECIPE, steps=3, seconds=seconds),
        image_directory,
        tmp_path,
        device="cpu",
        progress_callback=reports.append,
    )
    assert [(report.done, report.total) for report in reports] == expected
