"""Writing a store a second time: resuming, replacing and merging."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from tests.outputs.stores import (
    BLUE,
    RED,
    ReadRecorder,
    export,
    find_web_tiles,
    list_validation_errors,
    make_utm_georeference,
    make_wgs84_georeference,
    plan_export,
    read_files,
    read_public_files,
    read_rgba,
    write_constant_raster,
    write_scene,
)
from tests.rasters import (
    compute_abs_difference,
    make_clear_image,
    make_offset_profile,
    read_pixels,
    write_raster,
)
from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.runner import Runner, create_thread_runner
from tsdehaze.outputs.storage import directory as directory_module

XYZ = {"format": "xyz"}
FOUR_BLOCKS = {
    "format": "xyz",
    "grid": "geodetic",
    "tile_format": "jpeg",
    "zoom": "3-8",
    "background": "grey",
}


@pytest.fixture(scope="module")
def strip(tmp_path_factory):
    """Exactly four metatiles of level 8 wide."""
    path = tmp_path_factory.mktemp("strip") / "in.tif"
    return write_raster(
        path,
        make_clear_image(128, 8192),
        tiled=True,
        **make_wgs84_georeference(0, 0, 22.5, 22.5 / 64, (128, 8192)),
    )


@pytest.fixture
def red(tmp_path):
    return write_constant_raster(tmp_path / "red.tif", RED, (100, 100), **make_utm_georeference(100))


@pytest.fixture
def blue(tmp_path):
    return write_constant_raster(
        tmp_path / "blue.tif", BLUE, (100, 100), **make_utm_georeference(100, 510_000)
    )


def count_matching_pixels(path, colour):
    pixels = read_pixels(path).transpose(1, 2, 0)
    return (pixels == (*colour, 255)[: pixels.shape[2]]).all(axis=2).sum()


@pytest.mark.parametrize("merge", [False, True])
def test_interrupted_run_resumes(strip, tmp_path, merge):
    out, second_read = tmp_path / "out", ReadRecorder()
    with pytest.raises(KeyboardInterrupt):
        export(strip, out, wrap=ReadRecorder(128 * 6144), merge=merge, **FOUR_BLOCKS)
    assert "has not finished" in list_validation_errors(out)[0] if merge else not out.exists()
    next(tmp_path.rglob("8/257/*.jpg")).write_bytes(b"")  # as after a power cut
    report = export(strip, out, wrap=second_read, merge=merge, **FOUR_BLOCKS)
    assert 128 * 4096 <= second_read.pixel_count < 128 * 6144
    mosaic = export(strip, tmp_path / "whole/out", **FOUR_BLOCKS)
    assert report == mosaic | {"bytes": pytest.approx(mosaic["bytes"], rel=0.01 * merge)}
    assert read_public_files(out).keys() == read_public_files(tmp_path / "whole/out").keys()
    for key, path in find_web_tiles(tmp_path / "whole/out").items():
        assert (
            compute_abs_difference(read_rgba(find_web_tiles(out)[key]), read_rgba(path)).mean() <= 0.1 * merge
        )
    assert list_validation_errors(out) == []


def test_changed_settings_discard_staged_tiles(strip, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        export(strip, tmp_path / "out", wrap=ReadRecorder(128 * 4096), **FOUR_BLOCKS | {"background": "red"})
    export(strip, tmp_path / "out", **FOUR_BLOCKS)
    assert all(
        compute_abs_difference(read_rgba(path)[0, -1, :3], 128).max() < 3
        for path in find_web_tiles(tmp_path / "out").values()
    )


def test_output_is_independent_of_worker_count(strip, tmp_path):
    export(strip, tmp_path / "inline/out", **FOUR_BLOCKS)
    with create_thread_runner(3) as runner:
        export(strip, tmp_path / "threads/out", runner, **FOUR_BLOCKS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        export(strip, tmp_path / "process/out", Runner(executor), **FOUR_BLOCKS)
        for name in ("tiles", "p3d", "gpkg", "gpkg"):
            options = {"merge": True, "zoom": 3} if name == "gpkg" else {"sheet_size": 2048}
            export(strip, tmp_path / name, Runner(executor), format=name, **options)
            assert list_validation_errors(tmp_path / name) == []
    assert (
        read_files(tmp_path / "inline")
        == read_files(tmp_path / "threads")
        == read_files(tmp_path / "process")
    )


@pytest.mark.parametrize(("name", "options"), [("out", XYZ), ("out.mbtiles", {}), ("out.gpkg", {})])
def test_replacement_needs_overwrite_and_complete_output(red, blue, tmp_path, name, options):
    out = tmp_path / "in here" / name
    export(red, out, **options)
    before = read_files(out.parent)
    with pytest.raises(OutputError, match=r"--overwrite.*--merge"):
        plan_export(blue, out, **options)
    with pytest.raises(KeyboardInterrupt):
        export(blue, out, wrap=ReadRecorder(0), overwrite=True, **options)
    assert read_files(out.parent).items() >= before.items()
    export(blue, out, overwrite=True, **options)
    export(blue, tmp_path / "fresh" / name, **options)
    if out.is_dir():
        assert read_files(out.parent) == read_files(tmp_path / "fresh")
    else:
        assert np.array_equal(read_pixels(out), read_pixels(tmp_path / "fresh" / name))


@pytest.mark.parametrize("tile_format", ["png", "jpeg", "webp"])
def test_overwrite_deletes_only_generated_files(red, blue, tmp_path, tile_format):
    out = tmp_path / "out"
    export(red, out, format="tms", tile_format=tile_format, zoom="0-12", background="grey")
    reference = {"index.html": b"a", "12/notes.txt": b"b", "3/4/5.png.aux.xml": b"c"}
    reference["backup/0/0/0.png"] = next(iter(find_web_tiles(out).values())).read_bytes()
    for name, data in reference.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(data)
    export(blue, out, overwrite=True, **XYZ, zoom="8-9")
    export(blue, tmp_path / "fresh/out", **XYZ, zoom="8-9")
    assert read_files(out) == read_files(tmp_path / "fresh/out") | reference
    assert not (out / "11").exists()


@pytest.mark.parametrize("name", ["0/0/0.png", "7/1/1.jpg", "tiles.json"])
@pytest.mark.parametrize("mode", [{}, {"overwrite": True}, {"merge": True}])
def test_foreign_pyramid_is_not_modified(red, tmp_path, name, mode):
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_bytes(b"theirs")
    with pytest.raises(OutputError, match="did not write it"):
        plan_export(red, tmp_path / "out", **XYZ, **mode)


def test_merge_keeps_externally_replaced_tile(red, blue, tmp_path):
    export(red, tmp_path / "out", **XYZ)
    write_constant_raster(tmp_path / "out/0/0/0.png", BLUE, (256, 256), driver="PNG")
    with pytest.raises(OutputError, match="did not write it"):
        export(blue, tmp_path / "out", **XYZ, merge=True)
    assert count_matching_pixels(tmp_path / "out/0/0/0.png", BLUE) == 256**2


def test_rerun_completes_interrupted_replacement(red, blue, tmp_path, monkeypatch):
    out, moves, move = tmp_path / "out", iter(range(3)), directory_module._try_rename_directory
    export(red, out, **XYZ)
    with monkeypatch.context() as patch:
        patch.setattr(
            directory_module,
            "_try_rename_directory",
            lambda *paths: move(*paths) if next(moves) < 2 else out.read_bytes(),
        )
        with pytest.raises(OutputError, match="cannot be written"):
            export(blue, out, **XYZ, overwrite=True)
    assert "has not finished" in list_validation_errors(out)[0]
    with pytest.raises(OutputError, match="half replaced"):
        plan_export(red, out, **XYZ, merge=True)
    export(blue, out, **XYZ)
    export(blue, tmp_path / "fresh/out", **XYZ)
    assert read_files(out) == read_files(tmp_path / "fresh/out")


@pytest.mark.parametrize("change", [{"files": ["../red.tif"]}, {"version": 3}, {"scheme": {"format": "x"}}])
def test_invalid_manifest_is_rejected(red, tmp_path, change):
    export(red, tmp_path / "out", **XYZ)
    path = tmp_path / "out/.tsdehaze/store.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(OutputError, match=r"damaged|later version"):
        plan_export(red, tmp_path / "out", **XYZ, overwrite=True)


@pytest.mark.parametrize(("tile_format", "tolerance"), [("png", 0.1), ("jpeg", 1.5)])
def test_merged_sheets_equal_mosaic_pyramid(tmp_path, tile_format, tolerance):
    pixels, options = make_clear_image(400), {"format": "tms", "tile_format": tile_format, "zoom": "12-18"}
    options["background"] = "grey" if tile_format == "jpeg" else None
    export(write_raster(tmp_path / "whole.tif", pixels), tmp_path / "whole/out", **options)
    for top, left in ((0, 0), (200, 200), (0, 200), (200, 0)):
        sheet = write_raster(
            tmp_path / "sheet.tif",
            pixels[:, top : top + 200, left : left + 200],
            **make_offset_profile(top, left),
        )
        export(sheet, tmp_path / "out", merge=True, **options)
    actual, expected = find_web_tiles(tmp_path / "out"), find_web_tiles(tmp_path / "whole/out")
    assert actual.keys() == expected.keys()
    for key, path in actual.items():
        image, mosaic = read_rgba(path), read_rgba(expected[key])
        assert np.array_equal(image[..., 3], mosaic[..., 3])
        assert compute_abs_difference(image, mosaic)[mosaic[..., 3] > 0].mean() < 3 * tolerance
    assert list_validation_errors(tmp_path / "out") == []


def test_finer_sheet_is_filled_from_the_coarser_one_around_it(red, tmp_path):
    export(red, tmp_path / "out", **XYZ)
    inset = write_constant_raster(
        tmp_path / "inset.tif", BLUE, (20, 20), **make_utm_georeference(5, 505_000, 5_495_000)
    )
    report = export(inset, tmp_path / "out", **XYZ, merge=True)
    assert report["zoom"] == [0, 15]
    assert json.loads((tmp_path / "out/tiles.json").read_text())["maxzoom"] == 15
    for path in find_web_tiles(tmp_path / "out", 15).values():
        assert count_matching_pixels(path, BLUE) > 0
        assert count_matching_pixels(path, BLUE) + count_matching_pixels(path, RED) == 256**2


def test_merge_with_fewer_levels_updates_ancestors_and_descendants(red, tmp_path):
    export(red, tmp_path / "out", **XYZ)
    export(
        write_constant_raster(tmp_path / "again.tif", BLUE, (100, 100), **make_utm_georeference(100)),
        tmp_path / "out",
        **XYZ,
        merge=True,
        zoom="5-7",
    )
    for path in find_web_tiles(tmp_path / "out").values():
        assert (read_rgba(path)[read_rgba(path)[..., 3] > 0, :3] == BLUE).all()


@pytest.mark.parametrize("name", ["out.mbtiles", "out.gpkg"])
def test_database_merges_are_serialised(red, blue, tmp_path, name):
    with ThreadPoolExecutor(2) as jobs:
        list(jobs.map(lambda source: export(source, tmp_path / name, merge=True), (red, blue)))
    assert count_matching_pixels(tmp_path / name, RED) == pytest.approx(
        count_matching_pixels(tmp_path / name, BLUE), rel=0.02
    )
    assert count_matching_pixels(tmp_path / name, RED) > 10_000
    assert list_validation_errors(tmp_path / name) == []


def test_resumed_merge_keeps_intervening_merge(red, blue, tmp_path):
    out = tmp_path / "out.gpkg"
    export(
        write_constant_raster(
            tmp_path / "first.tif", (9, 9, 9), (9, 9), **make_utm_georeference(100, 495_000)
        ),
        out,
    )

    def interrupt(progress):
        if progress.stage == "level 3":
            raise KeyboardInterrupt

    before = out.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        export(red, out, Runner(progress_callback=interrupt), merge=True)
    assert out.read_bytes() == before
    export(blue, out, merge=True)
    count = count_matching_pixels(out, BLUE)
    export(red, out, merge=True)
    assert count_matching_pixels(out, BLUE) == pytest.approx(count, abs=2)


@pytest.mark.parametrize(
    "change", [{"format": "tms"}, {"grid": "geodetic"}, {"tile_format": "jpeg"}, {"tile_size": 512}]
)
def test_merge_must_match_the_store(red, tmp_path, change):
    export(red, tmp_path / "out", **XYZ, zoom="5-6")
    with pytest.raises(OutputError, match=f"was written with --{next(iter(change)).replace('_', '-')}"):
        plan_export(red, tmp_path / "out", **XYZ | change, merge=True)
    with pytest.raises(OptionError, match="start at 5"):
        plan_export(red, tmp_path / "out", **XYZ, zoom="0-6", merge=True)


def test_merge_into_foreign_database_is_rejected(red, tmp_path):
    write_scene(tmp_path / "theirs.gpkg", 50, driver="GPKG")
    (tmp_path / "text.gpkg").write_text("not a database, but long enough to have a header")
    for name, reason in (
        ("theirs.gpkg", "not written by tsdehaze"),
        ("text.gpkg", "cannot be used as a database"),
    ):
        with pytest.raises(OutputError, match=reason):
            plan_export(red, tmp_path / name, merge=True)
