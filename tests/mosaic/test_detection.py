"""The acquisitions of a mosaic that comes as one file are found, and edges in the scene are not."""

import pickle

import cv2
import numpy as np
import pytest

from tests.mosaic.scenes import compute_column_step, compute_max_bias, make_scene, simulate_date
from tests.rasters import (
    add_haze,
    compute_abs_difference,
    compute_psnr,
    make_offset_profile,
    read_pixels,
    write_raster,
)
from tsdehaze import ModelError, OptionError, OutputError, dehaze_array, dehaze_file, inspect_file
from tsdehaze.core.array_store import DirectoryArrayStore, MemoryArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.statistics.cells import compute_cell_statistics
from tsdehaze.mosaic import regions
from tsdehaze.mosaic.detection import candidates
from tsdehaze.mosaic.detection.graph import merge_regions
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.survey import survey_layers
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.io.source import open_source

SIZE = 896
CLEAR = make_scene(SIZE, SIZE)
# With the contrast of real terrain. That of CLEAR hides a seamline that is not sharp.
GENTLE = np.stack([0.5 * (band - 0.8 * cv2.GaussianBlur(band, (0, 0), 6)) + 80 for band in CLEAR])
ROWS, COLUMNS = np.mgrid[:SIZE, :SIZE]
STRAIGHT = (COLUMNS >= 429).astype(int)
WINDING = (430 + 70 * np.sin(ROWS / 90) < COLUMNS).astype(int)
LAYOUTS = {
    "straight": STRAIGHT,
    "winding": WINDING,
    "junction": np.where((WINDING == 1) & (ROWS > 330 + COLUMNS / 5), 2, WINDING),
    "inset": ((np.abs(ROWS - 451) < 200) & (np.abs(COLUMNS - 403) < 200)).astype(int),
}


def join_dates(labels):
    return np.choose(labels, [simulate_date(CLEAR, index) for index in range(labels.max() + 1)])


def detect_labels(path, array_store=None):
    source = open_source(path)
    layer = Layer("mosaic", source, get_global_extent(source.profile), source.list_chunks())
    survey = survey_layers([layer], source.profile, None, True, array_store or MemoryArrayStore(), Runner())
    return survey.layers[0].labels


def count_mislabelled(detected, expected, valid=...):
    labels = detected.read(Rect.from_size(*expected.shape)) - 1
    assert labels.max() == expected.max()
    counts = np.zeros((expected.max() + 1,) * 2, int)
    np.add.at(counts, (labels[valid], expected[valid]), 1)
    return counts.sum() - counts.max(1).sum()


@pytest.mark.parametrize(
    ("layout", "max_count"), [("straight", 50), ("winding", 50), ("junction", 200), ("inset", 50)]
)
def test_seamlines_are_found_to_the_pixel_across_chunks(tmp_path, monkeypatch, layout, max_count):
    monkeypatch.setattr(candidates, "_NETWORK_CHUNK_SIZE", 64)
    monkeypatch.setattr(candidates, "_CHUNK_SIZE", 64)
    path = write_raster(tmp_path / "mosaic.tif", join_dates(LAYOUTS[layout]), **make_offset_profile(13, 5))
    assert count_mislabelled(detect_labels(path), LAYOUTS[layout]) <= max_count


@pytest.mark.parametrize(
    ("convert", "max_count"),
    [
        (lambda pixels: pixels.astype(np.uint16) * 39, 50),
        (lambda pixels: pixels.astype(np.float32) / 255, 50),
        (lambda pixels: pixels[2:], 4 * SIZE),
    ],
    ids=["uint16", "float32", "grey"],
)
def test_seamlines_are_found_in_other_encodings(tmp_path, convert, max_count):
    path = write_raster(tmp_path / "mosaic.tif", convert(join_dates(WINDING)))
    assert count_mislabelled(detect_labels(path), WINDING) <= max_count


def test_seamline_is_found_in_jpeg(tmp_path):
    pixels = np.where(WINDING, simulate_date(GENTLE, 1), simulate_date(GENTLE, 0))
    path = write_raster(tmp_path / "mosaic.tif", pixels, compress="jpeg", photometric="ycbcr", tiled=True)
    assert count_mislabelled(detect_labels(path), WINDING) <= 2 * SIZE


def test_misregistered_dates_are_separated(tmp_path):
    shifted = np.roll(simulate_date(CLEAR, 1), (3, -4), (1, 2))
    path = write_raster(tmp_path / "mosaic.tif", np.where(WINDING, shifted, CLEAR))
    assert count_mislabelled(detect_labels(path), WINDING) <= 200


@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", 0), ("float32", np.nan)])
def test_seamline_may_end_at_nodata(tmp_path, dtype, nodata):
    valid = ROWS + COLUMNS / 3 > 300
    pixels = np.where(valid, join_dates(WINDING), nodata).astype(dtype)
    assert (
        count_mislabelled(
            detect_labels(write_raster(tmp_path / "a.tif", pixels, nodata=nodata)), WINDING, valid
        )
        <= 200
    )


@pytest.mark.parametrize(
    ("mask", "colour"),
    [
        (np.abs(ROWS - 400 - COLUMNS / 9) < 70, (165, 165, 160)),
        (WINDING, (20, 50, 70)),
        (LAYOUTS["inset"], (215,) * 3),
    ],
    ids=["runway", "coast", "roof"],
)
@pytest.mark.parametrize("transmission", [1, 0.6])
def test_edges_in_the_scene_are_not_seamlines(tmp_path, mask, colour, transmission):
    surface = np.reshape(colour, (3, 1, 1)) + np.random.default_rng(0).normal(0, 2, (SIZE, SIZE))
    scene = CLEAR + (surface - CLEAR) * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.6)
    assert detect_labels(write_raster(tmp_path / "scene.tif", add_haze(scene, transmission))) is None


@pytest.mark.parametrize(("width", "is_given"), [(11, True), (25, False), (49, False)])
def test_feathered_join_is_removed(tmp_path, dehaze, width, is_given):
    weights = cv2.blur(WINDING.astype(np.float32), (width, width))
    pixels = (GENTLE + (simulate_date(GENTLE, 1) - GENTLE) * weights).round().astype(np.uint8)
    seamlines = write_raster(tmp_path / "labels.tif", WINDING[None].astype(np.uint8)) if is_given else "auto"
    result, unchanged = (read_pixels(dehaze(pixels, seamlines=each)) for each in (seamlines, "none"))
    assert compute_psnr(result, GENTLE) > compute_psnr(unchanged, GENTLE) + 1
    assert compute_max_bias(result, GENTLE, 24) < compute_max_bias(unchanged, GENTLE, 24) * 0.7


def test_labels_pickle_and_do_not_depend_on_the_rectangle(tmp_path):
    path = write_raster(tmp_path / "mosaic.tif", join_dates(LAYOUTS["junction"]), **make_offset_profile(3, 6))
    array_store, bounds = DirectoryArrayStore(tmp_path).create_substore("work"), Rect.from_size(SIZE, SIZE)
    expected = detect_labels(path, array_store).read(bounds)
    resumed = pickle.loads(pickle.dumps(detect_labels(path, array_store)))
    assert isinstance(resumed.read(Rect(0, 0, 99, 99)), int)
    for rect in bounds.split_on_grid(211):
        np.testing.assert_array_equal(expected[rect.to_slices(bounds)], resumed.read(rect))


def test_merging_closes_a_gap_and_drops_an_open_edge():
    # Regions 0 and 1 are left of a seamline, and 2 and 3 right of it. Region 4 has an edge with only one of them.
    table = np.array(
        [(0, 1, 9, 0), (2, 3, 9, 0), (0, 2, 30, 28), (1, 3, 5, 1), (2, 4, 5, 5), (3, 4, 30, 0)], float
    )
    labels = merge_regions(table, np.ones(5), 0.5)
    assert labels[0] == labels[1] != labels[2] == labels[3] == labels[4]


def test_short_boundary_remains_only_between_large_regions():
    table = np.array([(0, 1, 3, 2.9)])
    assert merge_regions(table, np.array([1e5, 1e5]), 0.3, prior_length=14).max() == 1
    assert merge_regions(table, np.array([1e5, 1e3]), 0.3, prior_length=14).max() == 0


def test_default_job_removes_the_step_and_none_leaves_it(dehaze):
    mosaic = join_dates(STRAIGHT)
    result, unchanged = read_pixels(dehaze(mosaic)), read_pixels(dehaze(mosaic, seamlines="none"))
    assert compute_column_step(result, CLEAR, 429) < 9 < compute_column_step(unchanged, CLEAR, 429)
    assert compute_psnr(result, CLEAR) > compute_psnr(unchanged, CLEAR) + 4
    assert compute_column_step(dehaze_array(mosaic), CLEAR, 429) < 9


def test_image_without_seamlines_is_the_same_with_and_without_detection():
    hazy = add_haze(CLEAR)
    np.testing.assert_array_equal(dehaze_array(hazy), dehaze_array(hazy, seamlines="none"))


def test_seamline_may_cross_between_sheets(tmp_path, dehaze):
    mosaic = join_dates(STRAIGHT)
    paths = [
        write_raster(tmp_path / f"{top}.tif", mosaic[:, top:bottom], **make_offset_profile(top, 0))
        for top, bottom in ((0, 403), (403, SIZE))
    ]
    assert compute_abs_difference(read_pixels(dehaze(paths)), read_pixels(dehaze(mosaic))).max() <= 2


@pytest.mark.parametrize("name", ["seamlines.geojson", "seamlines.gpkg"])
@pytest.mark.parametrize(
    "labels", [LAYOUTS["junction"], LAYOUTS["inset"], STRAIGHT * 0], ids=["junction", "inset", "none"]
)
def test_saved_seamlines_reproduce_the_result(tmp_path, dehaze, name, labels):
    mosaic = join_dates(labels)
    expected = read_pixels(dehaze(mosaic, save_seamlines=tmp_path / name))
    np.testing.assert_array_equal(read_pixels(dehaze(mosaic, seamlines=tmp_path / name)), expected)


def test_chunks_without_a_seamline_are_not_read_again(tmp_path, monkeypatch):
    source, rects = open_source(write_raster(tmp_path / "mosaic.tif", join_dates(STRAIGHT))), []
    profile, chunks = source.profile, list(source.profile.bounds.split_on_grid(SIZE, 299))
    layer = Layer("mosaic", source, get_global_extent(profile), chunks)
    monkeypatch.setattr(
        regions,
        "compute_cell_statistics",
        lambda *arguments: rects.append(arguments[-1]) or compute_cell_statistics(*arguments),
    )
    groups = survey_layers([layer], profile, None, True, MemoryArrayStore(), Runner()).groups
    assert len(rects) == len(chunks) + 2
    counts = [regions.read_counts(group[0].cells, layer.rect.scale_down(8)).sum() for group in groups]
    assert sorted(counts) == pytest.approx([429 * SIZE, (SIZE - 429) * SIZE], abs=50)


def test_saved_field_covers_detected_acquisitions(tmp_path, dehaze):
    mosaic = join_dates(WINDING)
    expected = read_pixels(dehaze(mosaic, save_field=tmp_path / "field.tif"))
    assert (
        compute_abs_difference(read_pixels(dehaze(mosaic, field=tmp_path / "field.tif")), expected).max() <= 1
    )


def test_save_seamlines_is_checked_before_any_work(tmp_path):
    path = write_raster(tmp_path / "in.tif", CLEAR[:, :64, :64])
    with pytest.raises(OptionError, match="unknown suffix"):
        dehaze_file(path, tmp_path / "out.tif", save_seamlines=tmp_path / "seamlines.txt")
    (tmp_path / "edited.geojson").write_text("{}")
    with pytest.raises(OutputError, match="--overwrite"):
        dehaze_file(path, tmp_path / "out.tif", save_seamlines=tmp_path / "edited.geojson")
    assert not (tmp_path / "out.tif").exists()


def test_inspect_counts_acquisitions(tmp_path):
    assert (
        inspect_file(write_raster(tmp_path / "a.tif", join_dates(LAYOUTS["junction"]))).acquisition_count == 3
    )
    assert inspect_file(write_raster(tmp_path / "b.tif", CLEAR)).acquisition_count == 1


def test_seamline_model_is_refused_as_a_dehazing_model():
    with pytest.raises(ModelError, match="does not dehaze"):
        dehaze_array(CLEAR, model="seamline")
