"""Several acquisitions become one uniform image."""

import json

import numpy as np
import pytest
import rasterio
from affine import Affine

from tests.mosaic.scenes import (
    SIZE,
    compute_column_step,
    compute_max_bias,
    make_scene,
    simulate_date,
    write_quadrants,
)
from tests.rasters import (
    UTM,
    compute_abs_difference,
    compute_psnr,
    make_offset_profile,
    read_pixels,
    read_valid_mask,
    write_raster,
)
from tsdehaze import InputError, dehaze_file
from tsdehaze.mosaic import balance

CLEAR = make_scene()
SEAMLINE = SIZE // 2 - 3


@pytest.mark.parametrize("overlap", [0, 2, 4, 100])
def test_dates_are_balanced_and_the_clear_one_keeps_its_colours(tmp_path, dehaze, overlap):
    paths = write_quadrants(tmp_path, CLEAR, overlap)
    result, unbalanced = read_pixels(dehaze(paths)), read_pixels(dehaze(paths, balance=False))
    assert compute_psnr(result, CLEAR) > max(32, compute_psnr(unbalanced, CLEAR) + 6)
    assert compute_column_step(result, CLEAR, SEAMLINE - overlap) < 6
    assert compute_abs_difference(result, CLEAR)[:, :250, :250].mean() < 1


@pytest.mark.parametrize(
    ("convert", "profile"),
    [
        (lambda pixels: pixels.astype(np.uint16) * 257, {}),
        (lambda pixels: pixels.astype(np.float32) / 255, {}),
        (
            lambda pixels: np.concatenate([pixels, np.full_like(pixels[:1], 255)]),
            {"alpha": "YES", "photometric": "RGB"},
        ),
        (lambda pixels: pixels[1:2], {}),
    ],
    ids=["uint16", "float32", "alpha", "grey"],
)
def test_other_pixel_formats_are_balanced(tmp_path, dehaze, convert, profile):
    result = read_pixels(dehaze(write_quadrants(tmp_path, CLEAR, 60, convert, **profile)))
    expected = convert(CLEAR)
    assert compute_abs_difference(result, expected).mean() < 0.02 * expected.max()


def test_an_input_of_another_resolution_and_crs_is_balanced(tmp_path, dehaze):
    base = write_raster(tmp_path / "base.tif", simulate_date(CLEAR, 1))
    dehaze_file(base, tmp_path / "coarse.tif", strength=0, dst_crs="EPSG:3857", res=3)
    inset = write_raster(tmp_path / "inset.tif", CLEAR[:, 200:560, 200:560], **make_offset_profile(200, 200))
    output = dehaze([tmp_path / "coarse.tif", inset], dst_crs=UTM["crs"], res=0.5)
    with rasterio.open(output) as dataset:
        top, left = dataset.index(*UTM["transform"] @ (0.5, 0.5))
        result = dataset.read()[:, top : top + SIZE, left : left + SIZE]
    assert compute_max_bias(result[:, 100:660, 100:660], CLEAR[:, 100:660, 100:660]) < 8


def test_windows_of_the_adjustment_leave_no_step(tmp_path, dehaze, monkeypatch):
    monkeypatch.setattr(balance, "WINDOW_SIZE", 24)
    result = read_pixels(dehaze(write_quadrants(tmp_path, CLEAR, 60)))
    assert compute_max_bias(result, CLEAR) < 14
    assert compute_column_step(result, CLEAR, SEAMLINE - 60) < 6


def test_seamline_labels_step_at_the_exact_pixel(tmp_path, dehaze):
    rows, columns = np.indices((SIZE, SIZE))
    labels = (columns > 300 + 40 * np.sin(rows / 50)).astype(np.uint8)
    mosaic = write_raster(tmp_path / "mosaic.tif", np.where(labels, simulate_date(CLEAR, 1), CLEAR))
    result = read_pixels(dehaze(mosaic, seamlines=write_raster(tmp_path / "labels.tif", labels[None])))
    is_beside_seamline = (labels != np.roll(labels, 1, 1)) | (labels != np.roll(labels, -1, 1))
    assert compute_abs_difference(result, CLEAR)[:, is_beside_seamline].mean() < 4


def test_a_misregistered_overlap_shows_no_double_image(tmp_path, dehaze):
    shifted = np.roll(CLEAR, 4, axis=1)
    paths = [
        write_raster(tmp_path / "west.tif", CLEAR[..., :500]),
        write_raster(tmp_path / "east.tif", shifted[..., 260:], **make_offset_profile(0, 260)),
    ]
    result = read_pixels(dehaze(paths))
    errors = [compute_abs_difference(result, source).mean(axis=(0, 1)) for source in (CLEAR, shifted)]
    (blended_columns,) = np.nonzero(np.minimum(*errors) > 2.5)
    assert 0 < len(blended_columns) <= 8
    assert 260 < blended_columns.min() < 300


def test_a_new_white_roof_stays_by_default(tmp_path, dehaze):
    later = simulate_date(CLEAR, 2)[..., 200:]
    later[:, 300:400, 100:200] = 255
    paths = [
        write_raster(tmp_path / "a.tif", CLEAR[..., :600]),
        write_raster(tmp_path / "b.tif", later, **make_offset_profile(0, 200)),
    ]
    assert read_pixels(dehaze(paths))[:, 300:400, 300:400].min() == 255


@pytest.mark.parametrize("seed", range(4))
def test_compositing_keeps_validity_and_other_bands(tmp_path, dehaze, seed):
    rng, paths = np.random.default_rng(seed), []
    for index in range(4):
        top, left = rng.integers(0, 150, 2).tolist()
        pixels = simulate_date(CLEAR, index)[:, top : top + 200, left : left + 200]
        pixels = np.concatenate([pixels, np.full_like(pixels[:1], 10 * index + 10)])
        pixels[:, (rng.random((200, 200)) < 0.002) | (np.tri(200, k=int(rng.integers(-190, -80))) > 0)] = 0
        profile = {
            "nodata": 0,
            "roles": ["red", "green", "blue", "undefined"],
            **make_offset_profile(top, left),
        }
        paths.append(write_raster(tmp_path / f"{index}.tif", pixels, **profile))
    for composite in ("last", "clearest"):
        output = dehaze(paths, composite=composite)
        assert np.array_equal(read_valid_mask(output), read_valid_mask(dehaze(paths, strength=0)))
        assert set(np.unique(read_pixels(output)[3])) <= {0, 10, 20, 30, 40}


def test_strength_zero_returns_the_inputs_with_the_last_on_top(tmp_path, dehaze):
    expected, edge = simulate_date(CLEAR, 0), SEAMLINE - 60
    for index, area in enumerate(
        (np.s_[:, :, edge:], np.s_[:, edge:, : SEAMLINE + 60], np.s_[:, edge:, edge:]), 1
    ):
        expected[area] = simulate_date(CLEAR, index)[area]
    assert np.array_equal(read_pixels(dehaze(write_quadrants(tmp_path, CLEAR, 60), strength=0)), expected)


def test_protected_pixels_are_those_of_the_top_input(tmp_path, dehaze):
    paths, mask = write_quadrants(tmp_path, CLEAR, 60), np.zeros((1, SIZE, SIZE), np.uint8)
    mask[:, 280:400, 280:400] = 1
    result = read_pixels(dehaze(paths, protect=write_raster(tmp_path / "mask.tif", mask)))
    assert np.array_equal(result[:, mask[0] > 0], read_pixels(dehaze(paths, strength=0))[:, mask[0] > 0])
    assert np.array_equal(result[:, 600:], read_pixels(dehaze(paths))[:, 600:])


def test_a_saved_field_reproduces_a_balanced_mosaic(tmp_path, dehaze):
    paths, field = write_quadrants(tmp_path, CLEAR, 60), tmp_path / "field.tif"
    expected = read_pixels(dehaze(paths, save_field=field))
    assert np.array_equal(read_pixels(dehaze(paths, field=field)), expected)
    with pytest.raises(InputError, match="other acquisitions"):
        dehaze([paths[0], *paths[2:]], field=field)


def test_the_report_gives_each_acquisition(tmp_path, dehaze):
    dehaze(write_quadrants(tmp_path, CLEAR, 60), report=tmp_path / "report.json")
    entries = json.loads((tmp_path / "report.json").read_text())["files"][0]["details"]["acquisitions"]
    assert [entry["inputs"] for entry in entries] == [[str(tmp_path / f"{index}.tif")] for index in range(4)]
    assert entries[0]["gain"] == pytest.approx([1, 1, 1], abs=0.02)
    assert entries[3]["haze"] > entries[2]["haze"] > 0.1
    assert max(entry["remaining_step"] for entry in entries) < 2


def test_an_interrupted_mosaic_resumes_to_the_same_pixels(tmp_path, dehaze):
    def interrupt_writing(progress):
        if progress.stage == "write":
            raise KeyboardInterrupt

    paths = write_quadrants(tmp_path, CLEAR, 60)
    with pytest.raises(KeyboardInterrupt):
        dehaze_file(paths, tmp_path / "resumed.tif", progress=interrupt_writing)
    dehaze_file(paths, tmp_path / "resumed.tif")
    assert np.array_equal(read_pixels(tmp_path / "resumed.tif"), read_pixels(dehaze(paths)))


def test_another_season_in_the_reference_does_not_tint_a_runway(tmp_path, dehaze):
    texture, is_runway = CLEAR.mean(axis=0) / 110, np.zeros((SIZE, SIZE), bool)
    is_runway[350:420] = True

    def make_season(vegetation_colour):
        colours = np.where(is_runway, 125, np.array(vegetation_colour)[:, None, None])
        return (colours * texture).clip(1, 254).astype(np.uint8)

    reference = make_season((125, 100, 70))[:, ::4, ::4]
    path = write_raster(tmp_path / "base.tif", reference, transform=UTM["transform"] @ Affine.scale(4))
    runway = read_pixels(dehaze(make_season((60, 100, 50)), match=path))[:, is_runway].mean(axis=1)
    assert np.ptp(runway) < 6


def test_match_strength_scales_the_match(tmp_path, dehaze):
    reference = write_raster(tmp_path / "base.tif", (CLEAR * 0.7).astype(np.uint8))
    ratios = [
        read_pixels(dehaze(CLEAR, match=reference, match_strength=value)).mean() / CLEAR.mean()
        for value in (0, 0.5, 1)
    ]
    assert ratios == pytest.approx([1, 0.7**0.5, 0.7], abs=0.03)


def test_a_seamline_on_the_edge_of_a_task_is_balanced(tmp_path, dehaze):
    """The easting of column 384 is a multiple of 2,048 pixels."""
    transform = Affine(0.5, 0, 1024 * 488 - 192, 0, -0.5, 5_500_000)
    paths = [
        write_raster(tmp_path / "west.tif", CLEAR[..., :384], transform=transform),
        write_raster(
            tmp_path / "east.tif",
            simulate_date(CLEAR, 3)[..., 384:],
            **make_offset_profile(0, 384, transform),
        ),
    ]
    assert compute_column_step(read_pixels(dehaze(paths)), CLEAR, 384) < 6


def test_many_sheets_of_one_image_stay_one_acquisition(tmp_path, dehaze):
    hazy = simulate_date(CLEAR, 1)
    paths = [
        write_raster(
            tmp_path / f"{top}_{left}.tif",
            hazy[:, top : top + 128, left : left + 128],
            **make_offset_profile(top, left),
        )
        for top in range(0, SIZE, 128)
        for left in range(0, SIZE, 128)
    ]
    assert np.array_equal(read_pixels(dehaze(paths)), read_pixels(dehaze(hazy)))


def test_a_gradient_in_every_frame_does_not_accumulate_along_a_strip(tmp_path, dehaze):
    clear = make_scene(300, 2200)
    hazy, illumination = simulate_date(clear, 2), np.linspace(1.1, 0.9, 400)
    paths = [
        write_raster(
            tmp_path / f"{left:04}.tif",
            (hazy[..., left : left + 400] * illumination).clip(1, 254).astype(np.uint8),
            **make_offset_profile(0, left),
        )
        for left in range(0, 2000, 200)
    ]
    output_means, clear_means = (
        pixels.reshape(-1, 11, 200).mean(axis=(0, 2)) for pixels in (read_pixels(dehaze(paths)), clear)
    )
    gains = output_means / clear_means
    assert gains.max() / gains.min() < 1.25
