"""A rerun leaves a store equal to that of a fresh batch, or is refused."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from affine import Affine

from tests.rasters import UTM, make_offset_profile, read_pixels, write_raster
from tsdehaze import OutputError, dehaze_batch, dehaze_file, validate

STORES = {
    "store.mbtiles": {},
    "store.gpkg": {},
    "xyz": {"format": "xyz"},
    "cdb": {"format": "cdb", "zoom": 2, "background": "grey"},
}


def write_constant(path, value, size=100, left=0, pixel_scale=1, **profile):
    transform = make_offset_profile(0, left, UTM["transform"] @ Affine.scale(pixel_scale))
    return write_raster(path, np.full((3, size, size), value, np.uint8), **transform, **profile)


def run_batch(directory, store="xyz", prefix="", source="in", **options):
    results = dehaze_batch(
        directory / source, directory / (prefix + store), strength=0, **STORES[store] | options
    )
    return [result.status for result in results]


def read_tiles(store):
    if store.is_dir():
        paths = (path for path in store.rglob("*") if path.suffix in (".png", ".jp2"))
        return {path.relative_to(store): path.read_bytes() for path in paths}
    table = "tiles" if store.suffix == ".mbtiles" else "imagery"
    with closing(sqlite3.connect(store)) as database:
        rows = database.execute(f"SELECT zoom_level, tile_column, tile_row, tile_data FROM {table}")
        return {row[:3]: row[3] for row in rows}


def write_archive(directory):
    write_constant(directory / "in/a.tif", 60, pixel_scale=40)
    return write_constant(directory / "in/b.tif", 200, left=400, pixel_scale=40)


def move_input(path):
    write_constant(path, 200, left=150, pixel_scale=40)


def shrink_input(path):
    write_constant(path, 200, size=50, left=400, pixel_scale=40)


def mask_input(path):
    write_constant(path, 200, left=400, pixel_scale=40, mask=np.tri(100, dtype=bool))


def delete_input(path):
    path.unlink()


@pytest.mark.parametrize(
    ("store", "change_input"),
    [
        ("xyz", move_input),
        ("xyz", shrink_input),
        ("store.gpkg", mask_input),
        ("store.mbtiles", delete_input),
        ("cdb", move_input),
    ],
)
def test_rerun_equals_fresh_batch(tmp_path, store, change_input):
    path = write_archive(tmp_path)
    run_batch(tmp_path, store)
    previous_tiles = read_tiles(tmp_path / store)
    change_input(path)
    assert set(run_batch(tmp_path, store, dry_run=True)) == {"planned"}
    assert read_tiles(tmp_path / store) == previous_tiles
    assert set(run_batch(tmp_path, store)) == set(run_batch(tmp_path, store, "fresh-")) == {"done"}
    assert read_tiles(tmp_path / store) == read_tiles(tmp_path / f"fresh-{store}") != previous_tiles
    assert set(run_batch(tmp_path, store)) == {"skipped"}
    assert validate(tmp_path / store).ok


def test_rebuild_after_interrupted_first_run_keeps_other_files(tmp_path):
    def interrupt(progress):
        if progress.stage == "tiles" and progress.done:
            raise KeyboardInterrupt

    path = write_constant(tmp_path / "in/a.tif", 60, left=400, pixel_scale=40)
    with pytest.raises(KeyboardInterrupt):
        run_batch(tmp_path, progress=interrupt)
    (tmp_path / "xyz/index.html").write_text("viewer")
    move_input(path)
    assert run_batch(tmp_path) == run_batch(tmp_path, prefix="fresh-") == ["done"]
    assert read_tiles(tmp_path / "xyz") == read_tiles(tmp_path / "fresh-xyz")
    assert (tmp_path / "xyz/index.html").read_text() == "viewer"


def test_rerun_equals_fresh_batch_after_base_layer_changes_under_inset(tmp_path):
    write_constant(tmp_path / "in/inset.tif", 200, left=50, pixel_scale=10)
    for value in (60, 120):
        write_constant(tmp_path / "in/base.tif", value, pixel_scale=40)
        run_batch(tmp_path)
    run_batch(tmp_path, prefix="fresh-")
    assert read_tiles(tmp_path / "xyz") == read_tiles(tmp_path / "fresh-xyz")


@pytest.mark.parametrize("other_writer", ["earlier run", "later run", "batch", "table"])
def test_store_with_other_data_is_not_rebuilt(tmp_path, other_writer):
    path, store = write_archive(tmp_path), tmp_path / "store.gpkg"
    other_input = write_constant(tmp_path / "other/a.tif", 120, left=900, pixel_scale=40)
    if other_writer == "earlier run":
        dehaze_file(other_input, store)
    run_batch(tmp_path, store.name, merge=other_writer == "earlier run")
    if other_writer == "later run":
        dehaze_file(other_input, store, merge=True)
    elif other_writer == "batch":
        assert run_batch(tmp_path, store.name, source="other") == ["done"]
    elif other_writer == "table":
        with closing(sqlite3.connect(store)) as database:
            database.execute("CREATE TABLE roads (name TEXT)")
    assert set(run_batch(tmp_path, store.name)) == {"skipped"}
    expected_tiles = read_tiles(store)
    path.unlink()
    with pytest.raises(OutputError, match=r"b\.tif is no longer an input.*--merge"):
        run_batch(tmp_path, store.name)
    assert read_tiles(store) == expected_tiles
    shutil.rmtree(tmp_path / "store.gpkg.tsdehaze-batch/sheets")
    assert run_batch(tmp_path, store.name, merge=True) == ["done"]


def test_rebuild_is_refused_for_shard_merge_or_unreadable_input(tmp_path):
    path = write_archive(tmp_path)
    run_batch(tmp_path)
    expected_tiles = read_tiles(tmp_path / "xyz")
    path.unlink()
    for options, message in (({"shard": (1, 2)}, "without --shard"), ({"merge": True}, "without --merge")):
        with pytest.raises(OutputError, match=message):
            run_batch(tmp_path, **options)
    (tmp_path / "in/a.tif").write_bytes(b"")
    with pytest.raises(OutputError, match=r"a\.tif is unreadable"):
        run_batch(tmp_path)
    assert read_tiles(tmp_path / "xyz") == expected_tiles


def test_shards_in_reverse_order_keep_inset_on_top(tmp_path):
    write_constant(tmp_path / "in/base.tif", 60, pixel_scale=2)
    write_constant(tmp_path / "in/inset.tif", 200, left=50)
    assert [status for index in (2, 1) for status in run_batch(tmp_path, shard=(index, 2))] == [
        "done",
        "done",
    ]
    run_batch(tmp_path, prefix="fresh-")
    assert read_tiles(tmp_path / "xyz") == read_tiles(tmp_path / "fresh-xyz")


@pytest.mark.parametrize("profile", [{}, {"mask": np.tri(100, dtype=bool)}])
def test_completely_hidden_input_fails(tmp_path, profile):
    for band in (2, 3, 4):
        write_constant(tmp_path / f"in/B{band}.tif", 40 * band, **profile)
    for expected_status in ("done", "skipped"):
        results = dehaze_batch(tmp_path / "in", tmp_path / "store.mbtiles")
        assert [result.status for result in results] == ["failed", "failed", expected_status]
        assert "completely hidden" in results[0].error


def test_input_that_a_later_addition_hides_fails(tmp_path):
    write_constant(tmp_path / "in/2019.tif", 60)
    run_batch(tmp_path)
    mask = np.ones((100, 100), bool)
    mask[70, 70] = False
    write_constant(tmp_path / "in/2020.tif", 120, mask=mask)
    assert run_batch(tmp_path) == ["skipped", "done"]
    for name, left in (("2024-east", 50), ("2024-west", -70)):
        write_constant(tmp_path / f"in/{name}.tif", 200, size=120, left=left)
    assert run_batch(tmp_path) == ["failed", "failed", "done", "done"]


def test_inputs_that_differ_only_in_suffix_become_up_to_date(tmp_path):
    write_constant(tmp_path / "in/x.tif", 60)
    write_constant(tmp_path / "in/x.tiff", 200, left=1000)
    assert run_batch(tmp_path) + run_batch(tmp_path) == ["done", "done", "skipped", "skipped"]


@pytest.mark.parametrize("option", ["report", "preview"])
def test_existing_document_error_does_not_advise_overwrite(tmp_path, option):
    write_constant(tmp_path / "in/a.tif", 60)
    (path := tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(OutputError, match=r"notes\.txt exists") as error_info:
        run_batch(tmp_path, **{option: path})
    assert "--overwrite" not in str(error_info.value)


def test_foreign_cdb_imagery_needs_merge(tmp_path):
    write_constant(tmp_path / "in/a.tif", 60, pixel_scale=40)
    run_batch(tmp_path, "cdb", zoom=0)
    tile = next((tmp_path / "cdb").rglob("*_L00_*.jp2"))
    foreign_tile = write_raster(
        tmp_path / "foreign-cdb" / tile.relative_to(tmp_path / "cdb"),
        np.full_like(read_pixels(tile), 9),
        driver="JP2OpenJPEG",
    )
    with pytest.raises(OutputError, match="--merge"):
        run_batch(tmp_path, "cdb", "foreign-", zoom=0)
    assert read_pixels(foreign_tile).max() == 9
    assert run_batch(tmp_path, "cdb", "foreign-", zoom=0, merge=True) == ["done"]
    assert read_pixels(foreign_tile).max() == 60


def test_store_that_replaced_the_batch_store_needs_merge(tmp_path):
    path = write_constant(tmp_path / "in/a.tif", 60)
    run_batch(tmp_path)
    dehaze_file(path, tmp_path / "xyz", format="xyz", overwrite=True)
    with pytest.raises(OutputError, match="--merge"):
        run_batch(tmp_path)


def test_store_is_rebuilt_after_validate_finds_damage(tmp_path):
    write_constant(tmp_path / "in/a.tif", 60)
    run_batch(tmp_path)
    expected_tiles = read_tiles(tmp_path / "xyz")
    (tmp_path / "xyz" / max(expected_tiles)).write_bytes(b"")
    assert not validate(tmp_path / "xyz").ok
    assert run_batch(tmp_path) == ["done"]
    assert read_tiles(tmp_path / "xyz") == expected_tiles
