"""A batch knows its inputs by relative path and content, wherever the archive is."""

import json
import os
import shutil

import pytest

from tests.rasters import make_hazy_image, make_offset_profile, write_raster
from tsdehaze import dehaze_batch, dehaze_file, validate
from tsdehaze.jobs.batch import digests

FAST = {"seamlines": "none"}
XYZ = {"format": "xyz", "zoom": "16", **FAST}


def write_sheet(archive, index, seed=0):
    pixels = make_hazy_image(64, seed=seed + index)
    return write_raster(archive / f"{index}.tif", pixels, **make_offset_profile(0, 10**5 * index))


def write_archive(archive, seed=0):
    for index in range(3):
        write_sheet(archive, index, seed)
    return archive


def copy_tree(source, destination):
    """Like a checkout, it keeps no timestamps."""
    return shutil.copytree(source, destination, copy_function=shutil.copyfile)


def run_batch(source, out, **options):
    return [result.status for result in dehaze_batch(source, out, **(FAST | options))]


@pytest.fixture
def hashed_paths(monkeypatch):
    paths, compute_digest = [], digests.compute_content_digest
    monkeypatch.setattr(
        digests, "compute_content_digest", lambda path: paths.append(path) or compute_digest(path)
    )
    return paths


@pytest.mark.parametrize(
    ("name", "options"),
    [("out", {}), ("out", {"format": "jpeg"}), ("out", XYZ), ("a.mbtiles", {"zoom": "16"})],
    ids=str,
)
def test_fresh_copy_is_up_to_date_and_takes_changes(name, options, tmp_path):
    write_archive(tmp_path / "first/in")
    write_raster(tmp_path / "first/mask.tif", make_hazy_image(64)[:1] // 200)
    run_batch(
        tmp_path / "first/in", tmp_path / "first" / name, protect=tmp_path / "first/mask.tif", **options
    )
    copy = copy_tree(tmp_path / "first", tmp_path / "second")
    options = options | {"protect": copy / "mask.tif"}
    assert run_batch(copy / "in", copy / name, **options) == ["skipped"] * 3
    write_sheet(copy / "in", 1, seed=7)
    assert run_batch(copy / "in", copy / name, **options) == ["skipped", "done", "skipped"]


def test_moved_workspace_may_change_every_input(tmp_path):
    run_batch(write_archive(tmp_path / "first/in"), tmp_path / "first/out")
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert run_batch(write_archive(moved / "in", seed=7), moved / "out") == ["done"] * 3


def test_copy_elsewhere_is_recognised_by_content(tmp_path):
    run_batch(write_archive(tmp_path / "in"), tmp_path / "out", **XYZ)
    tile_count = len(list(tmp_path.glob("out/16/*/*")))
    copy = copy_tree(tmp_path / "in", tmp_path / "elsewhere")
    (copy / "2.tif").unlink()
    assert (
        run_batch(copy, tmp_path / "out", **XYZ) == ["done"] * 2
    )  # it still owns the store, and rebuilds it
    assert len(list(tmp_path.glob("out/16/*/*"))) < tile_count


def test_another_archive_replaces_nothing_without_overwrite(tmp_path):
    first, second, out = (
        write_archive(tmp_path / "2019"),
        write_archive(tmp_path / "2020", seed=7),
        tmp_path / "out",
    )
    write_sheet(second, 0)  # such as a sheet of open sea
    run_batch(first, out)
    assert run_batch(second, out) == ["skipped", "failed", "failed"]
    write_sheet(first, 1, seed=20)
    assert run_batch(first, out) == ["skipped", "done", "skipped"]
    assert run_batch(second, out, overwrite=True) == ["done"] * 3
    assert run_batch(first, out) == ["skipped", "failed", "failed"]


def test_another_archive_does_not_clear_a_store(tmp_path):
    run_batch(write_archive(tmp_path / "first"), tmp_path / "out", **XYZ)
    tiles = set(tmp_path.glob("out/16/*/*"))
    assert run_batch(write_sheet(tmp_path / "second", 0).parent, tmp_path / "out", **XYZ) == ["done"]
    assert set(tmp_path.glob("out/16/*/*")) == tiles


def test_content_is_read_only_after_timestamps_change(tmp_path, hashed_paths):
    run_batch(archive := write_archive(tmp_path / "in"), tmp_path / "out", dry_run=True)
    assert hashed_paths == []
    run_batch(archive, tmp_path / "out")
    hashed_paths.clear()
    os.utime(archive / "1.tif", (1, 1))
    for _ in range(2):
        assert run_batch(archive, tmp_path / "out") == ["skipped"] * 3
    assert hashed_paths == [str(archive / "1.tif")]


def test_shard_reads_only_its_own_surroundings(tmp_path, hashed_paths):
    assert run_batch(archive := write_archive(tmp_path / "in"), tmp_path / "out", shard=(2, 3)) == ["done"]
    assert hashed_paths == [str(archive / "1.tif")]
    assert run_batch(archive, tmp_path / "out") == ["done", "skipped", "done"]


def test_change_of_one_byte_is_detected(tmp_path):
    path = write_raster(tmp_path / "in/a.tif", make_hazy_image(200))
    run_batch(path.parent, tmp_path / "out")
    content, status = bytearray(path.read_bytes()), path.stat()
    content[10_000] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run_batch(path.parent, tmp_path / "out") == ["done"]


def test_copied_tile_directory_is_up_to_date(tmp_path):
    sheet = write_sheet(tmp_path / "first", 0)
    dehaze_file(sheet, tmp_path / "first/tiles", strength=0, **XYZ)
    assert run_batch(tmp_path / "first/tiles", tmp_path / "first/out") == ["done"]
    copy = copy_tree(tmp_path / "first", tmp_path / "second")
    assert run_batch(copy / "tiles", copy / "out") == ["skipped"]


def test_recreated_store_does_not_match_old_state(tmp_path):
    run_batch(archive := write_archive(tmp_path / "in"), tmp_path / "out", shard=(1, 2), **XYZ)
    run_batch(archive, tmp_path / "out", **XYZ)
    shutil.rmtree(tmp_path / "out")
    statuses = [run_batch(archive, tmp_path / "out", shard=(index, 2), **XYZ) for index in (1, 2)]
    assert {*statuses[0], *statuses[1]} == {"done"}


@pytest.mark.parametrize(("name", "suffix"), [("jpeg", ".jpg"), ("png", ".png"), ("jp2", ".jp2")])
def test_validate_marks_a_damaged_image_also_for_a_copy(name, suffix, tmp_path):
    run_batch(write_archive(tmp_path / "first/in"), out := tmp_path / "first/out", format=name)
    (out / f"holiday{suffix}").write_text("not an output")
    assert ((validation := validate(out)).ok, validation.checked) == (True, 3)
    os.truncate(path := out / f"1{suffix}", path.stat().st_size // 2)
    assert f"1{suffix}" in validate(out).faults[0]
    copy = copy_tree(tmp_path / "first", tmp_path / "second")
    assert run_batch(copy / "in", copy / "out", format=name) == ["skipped", "done", "skipped"]


def test_inspect_takes_the_directories_of_a_batch(tmp_path, cli):
    run_batch(write_archive(tmp_path / "in/north").parent, tmp_path / "out")
    files = json.loads(cli("inspect", tmp_path / "out", "--json").stdout)["files"]
    assert [file["input"] for file in files] == [
        str(tmp_path / f"out/north/{index}.tif") for index in range(3)
    ]
    assert "2.tif has a haze level" in cli("inspect", tmp_path / "in", "--max-haze=0.01", status=1).stderr


@pytest.mark.parametrize(
    ("command", "status", "expected"),
    [
        ("run in --out a.tif", 1, "--out DIRECTORY for one output per raster"),
        ("run in/*.tif --out a.tif", 1, 'tsdehaze batch "in/*.tif"'),
        ("run in/0.tif in/1.tif --out clean", 2, "tsdehaze batch with a directory or a quoted glob"),
        ("batch in/0.tif in/1.tif --out clean", 2, 'tsdehaze batch "in/*.tif" --out clean'),
    ],
)
def test_wrong_call_names_the_right_one(command, status, expected, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(write_archive(tmp_path / "in").parent)
    assert expected in cli(*command.split(), status=status).stderr
