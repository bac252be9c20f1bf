"""Files written by previous releases (see `generate.py`) open and stay usable."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from filelock import FileLock
from jpylyzer import jpylyzer

from tests.compatibility.generate import (
    BATCH_OPTIONS,
    FIXTURE_ROOT,
    MIGRATED_STORE_ARGUMENTS,
    RELEASES_DIRECTORY,
    STORE_OPTIONS,
)
from tests.outputs.stores import BLUE, export, make_wgs84_georeference, read_files, write_constant_raster
from tests.rasters import compute_abs_difference, read_pixels
from tsdehaze import ModelError, OutputError, dehaze_file, validate
from tsdehaze.nets.tensor_file import read_tensors, write_tensors
from tsdehaze.outputs.storage import manifest as record
from tsdehaze.outputs.storage.directory import OutputDirectory


@pytest.fixture(autouse=True, params=sorted(RELEASES_DIRECTORY.iterdir()), ids=lambda path: path.name)
def release_copy(request, tmp_path, monkeypatch):
    """Makes the working directory a copy of one release's fixtures, linked from `FIXTURE_ROOT`."""
    copy = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.chdir(copy)
    with FileLock(FIXTURE_ROOT.with_suffix(".lock")):
        FIXTURE_ROOT.unlink(missing_ok=True)
        FIXTURE_ROOT.symlink_to(copy)
        yield
        FIXTURE_ROOT.unlink()


def read_json(path):
    return json.loads(Path(path).read_bytes())


def count_opaque_pixels(store):
    paths = [store] if Path(store).is_file() else Path(store).glob("17/*/*.png")
    return sum(int((read_pixels(path)[3] == 255).sum()) for path in paths)


@pytest.mark.parametrize("name", ["run.tif", "flightgear", "batch.mbtiles", *STORE_OPTIONS])
def test_output_validates(name):
    validation = validate(name)
    assert validation.checked
    assert not validation.faults


@pytest.mark.parametrize("name", ["xyz", "store.mbtiles", "store.gpkg"])
def test_store_accepts_merge(name, cli):
    pixel_count = count_opaque_pixels(name)
    cli("run", "east.tif", "--out", name, *STORE_OPTIONS[name], "--merge")
    assert count_opaque_pixels(name) > 1.8 * pixel_count > 0
    assert not validate(name).faults


def test_cdb_accepts_merge(cli):
    tile = max(Path("cdb").rglob("*.jp2"), key=lambda path: path.stat().st_size)
    previous_pixels = read_pixels(tile)
    cli("run", "coarse.tif", "--out=cdb", "--format=cdb", "--merge", "--strength=0")
    assert compute_abs_difference(read_pixels(tile), previous_pixels).max() > 10
    assert not validate("cdb").faults


@pytest.mark.parametrize("name", MIGRATED_STORE_ARGUMENTS)
def test_merge_migrates_store(name, cli):
    cli("run", "--out", name, *MIGRATED_STORE_ARGUMENTS[name], "--merge")
    assert not OutputDirectory(Path(name)).read_manifest().is_outdated
    assert not validate(name).faults


@pytest.mark.parametrize(
    ("name", "message"),
    [("cdb", "empty comment marker"), ("tms", "Cesium for Unreal"), ("msfs", "No package definition")],
)
def test_upgrade_fixes_what_consumers_reject(name, message, cli):
    pattern = "*.jp2" if name == "cdb" else "*.png"
    expected_pixels = {path: read_pixels(path) for path in Path(name).rglob(pattern)}
    identity, previous_files = OutputDirectory(Path(name)).read_manifest().identity, read_files(Path(name))
    validation = validate(name)
    assert any(message in fault and "--upgrade" in fault for fault in validation.faults)
    assert (validation.damage_count, read_files(Path(name))) == (0, previous_files)
    cli("validate", name, "--upgrade")
    assert OutputDirectory(Path(name)).read_manifest().identity == identity
    assert all(np.array_equal(read_pixels(path), pixels) for path, pixels in expected_pixels.items())
    assert all(
        jpylyzer.checkOneFile(str(path)).findtext("isValid") == "True" for path in Path(name).rglob("*.jp2")
    )


@pytest.mark.parametrize("name", ["store.mbtiles", "store.gpkg", "xyz", "sheets", "run.tif"])
def test_upgrade_keeps_other_outputs_valid(name):
    assert validate(name, upgrade=True).ok


def test_upgrade_makes_flightgear_fill_transparent():
    (path,) = Path("flightgear").rglob("*.png")
    previous_pixels = read_pixels(path)
    assert validate("flightgear", upgrade=True).ok
    pixels, is_grey = read_pixels(path), (previous_pixels == 128).all(axis=0)
    assert np.array_equal(pixels[3] == 0, is_grey)
    assert np.array_equal(pixels[:3, ~is_grey], previous_pixels[:, ~is_grey])


def test_cdb_migration_resumes_and_keeps_foreign_markers(monkeypatch):
    Path("cdb/.tsdehaze/foreign-N49E015").touch()
    with monkeypatch.context() as patch:
        patch.setattr("tsdehaze.outputs.storage.directory.shutil.rmtree", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            validate("cdb", upgrade=True)
    assert validate("cdb", upgrade=True).ok
    assert sorted(path.name for path in Path("cdb").iterdir()) == ["ExtMetadata", "Metadata", "Tiles"]
    with pytest.raises(OutputError, match="--merge"):
        export(Path("coarse.tif"), Path("cdb"), format="cdb")


def test_grey_fill_of_cdb_is_replaced_by_a_coarser_base():
    tile = next(Path("cdb").rglob("*LC04*"))
    previous_pixels, georeference = read_pixels(tile), make_wgs84_georeference(15, 49, 16, 50, (16, 16))
    export(write_constant_raster(Path("base.tif"), BLUE, (16, 16), **georeference), Path("cdb"), format="cdb")
    pixels, is_grey = read_pixels(tile), (previous_pixels == 128).all(axis=0)
    assert (pixels[:, :32].T == BLUE).all()
    assert np.array_equal(pixels[:, ~is_grey], previous_pixels[:, ~is_grey])


@pytest.mark.parametrize("name", STORE_OPTIONS)
def test_store_is_replaced_only_with_overwrite(name, cli):
    command = ("run", "east.tif", "--out", name, *STORE_OPTIONS[name])
    assert "--overwrite" in cli(*command, status=1).stderr
    cli(*command, "--overwrite")
    assert not validate(name).faults


@pytest.mark.parametrize("name", BATCH_OPTIONS)
def test_batch_redoes_its_outputs_with_the_stored_value_range(name, cli):
    (value_range_path,) = (
        *Path(name).glob(".tsdehaze-batch/tone-*"),
        *Path(f"{name}.tsdehaze-batch").glob("tone-*"),
    )
    value_range_path.write_text(json.dumps(read_json(value_range_path) | {"white": 5000}))
    for expected_counts in ({"done": 2}, {"skipped": 2}):
        cli("batch", FIXTURE_ROOT / "archive", "--out", name, *BATCH_OPTIONS[name], "--report=batch.json")
        assert read_json("batch.json")["counts"] == expected_counts
    assert list(value_range_path.parent.glob("tone-*")) == [value_range_path]
    assert name != "batch" or b", 5000" in Path("batch/a.tif").read_bytes()


def test_report_is_replaced_without_overwrite_and_keeps_its_keys(cli):
    previous_report = read_json("report.json")
    cli("run", "east.tif", "--out=east-clear.tif", "--report=report.json")
    report = read_json("report.json")
    assert report["files"][0]["input"].endswith("east.tif")
    assert report.keys() >= previous_report.keys()
    assert report["files"][0].keys() >= previous_report["files"][0].keys()


def test_saved_field_reproduces_the_output():
    dehaze_file("west.tif", "from-field.tif", field="field.tif")
    assert compute_abs_difference(read_pixels("from-field.tif"), read_pixels("run.tif")).max() <= 1


def test_checkpoint_dehazes():
    dehaze_file("west.tif", "from-checkpoint.tif", model="training/model.safetensors", device="cpu")
    assert compute_abs_difference(read_pixels("from-checkpoint.tif"), read_pixels("west.tif")).mean() > 1


def test_training_resumes_from_state_recipe_and_log(cli):
    previous_records = read_json("training/log.json")["records"]
    cli("train", "recipe.toml", "--data=set/train/clear", "--out=training", "--device=cpu")
    records = read_json("training/log.json")["records"]
    assert records[:-1] == previous_records
    assert [entry["step"] for entry in records] == [2, 4]


def test_synthetic_set_is_scored_and_replaced(cli):
    scores = json.loads(cli("eval", "set/train", "--by=terrain", "--format=json").stdout)["scores"]
    assert {(score["group"], score["images"]) for score in scores} == {("all", 2), ("farmland", 2)}
    cli("synth", "clear.tif", "--out=set", "--size=32", "--levels=1", "--seed=1", "--overwrite")
    assert read_json("set/synth.json")["seed"] == 1


def test_store_record_reader_rejects_only_later_versions(monkeypatch):
    version = read_json("xyz/.tsdehaze/store.json")["version"]
    monkeypatch.setattr(record, "FORMAT_VERSION", version + 1)
    assert validate("xyz").ok
    monkeypatch.setattr(record, "FORMAT_VERSION", version - 1)
    with pytest.raises(OutputError, match="later version"):
        validate("xyz")


def test_tensor_reader_rejects_only_later_versions():
    write_tensors(path := Path("tensors"), {"weight": np.ones(2, "f4")}, "key", 2, {"name": "value"})
    assert read_tensors(path, "key", 3, lambda *arguments: arguments)[0] == ({"name": "value"}, 2)
    with pytest.raises(ModelError, match="format version 2"):
        read_tensors(path, "key", 1, lambda *arguments: arguments)
