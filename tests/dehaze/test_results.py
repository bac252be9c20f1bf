"""The effect of dehazing on pixels, tested through `dehaze_array`."""

from dataclasses import dataclass, replace
from functools import partialmethod

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.rasters import (
    add_haze,
    compute_abs_difference,
    compute_psnr,
    make_clear_image,
    make_hazy_image,
    make_smooth_noise,
    read_pixels,
)
from tsdehaze import InputError, OptionError, Settings, dehaze_array
from tsdehaze.dehaze import dehazer
from tsdehaze.dehaze.estimation import estimator
from tsdehaze.nets.model import Model
from tsdehaze.nets.registry import load_model


@dataclass(frozen=True)
class ConstantModel(Model):
    """A model that applies a constant gain and offset, regardless of its input."""

    gain: float = 1
    offset: float = 0

    def __call__(self, batch):
        if self.model_type == "pixels":
            return self.gain * batch + np.float32(self.offset)
        planes = np.array(3 * [self.offset] + 3 * [self.gain] + [-3], np.float32)
        return np.tile(planes[:, None, None], (len(batch), 1, *batch.shape[2:]))


def patch_model(monkeypatch, model_type, max_scale=16, **changes):
    model = replace(
        ConstantModel(**vars(load_model("field", "cpu"))),
        model_type=model_type,
        max_scale=max_scale,
        **changes,
    )
    monkeypatch.setattr(dehazer, "load_model", lambda *_: model)


sizes = st.one_of(st.integers(1, 40), st.sampled_from([511, 512, 513, 1024]), st.integers(1, 1300))


@pytest.mark.parametrize(("model_type", "max_scale"), [("field", 16), ("field", 1), ("pixels", 1)])
@given(sizes, sizes)
@example(512, 513)
@settings(max_examples=12)
def test_every_pixel_is_fully_corrected_at_any_size(monkeypatch, model_type, max_scale, height, width):
    patch_model(monkeypatch, model_type, max_scale, gain=2, offset=-100 / 255)
    hazy = np.random.default_rng(0).integers(60, 170, (3, height, width), np.uint8)
    assert (dehaze_array(hazy) == 2 * hazy.astype(int) - 100).all()


@pytest.mark.parametrize("model_type", ["field", "pixels"])
def test_an_identity_network_returns_a_ramp_exactly(monkeypatch, model_type):
    patch_model(monkeypatch, model_type)
    ramp = (np.add.outer(np.arange(1100), np.arange(1300)) * 255 // 2398).astype(np.uint8)
    assert (dehaze_array(ramp, overlap=64) == ramp).all()


@given(sizes, sizes)
@settings(max_examples=10)
def test_bundled_model_accepts_any_size(height, width):
    hazy = make_hazy_image(height, width)
    result = dehaze_array(hazy)
    assert (result.shape, result.dtype) == (hazy.shape, hazy.dtype)
    assert result.min() < 255


@given(st.integers(1, 40), st.integers(1, 5))
@settings(max_examples=4)
def test_neither_batch_size_nor_threads_change_the_result(batch_size, threads):
    hazy = make_hazy_image(600, 2500)
    assert (
        compute_abs_difference(
            dehaze_array(hazy, batch_size=batch_size, threads=threads), dehaze_array(hazy)
        ).max()
        <= 1
    )


@pytest.mark.parametrize("size", [400, 1500])
def test_haze_is_reduced_and_clear_image_is_preserved(size):
    clear = make_clear_image(size)
    hazy = add_haze(clear, 0.4 + 0.45 * make_smooth_noise(size, size, 700, np.random.default_rng(1)))
    assert compute_psnr(dehaze_array(hazy), clear) > compute_psnr(hazy, clear) + 7
    assert compute_psnr(dehaze_array(clear), clear) > 38


def test_strength_scales_the_change():
    hazy = make_hazy_image(300)
    assert (dehaze_array(hazy, strength=0) == hazy).all()
    full, half = dehaze_array(hazy), dehaze_array(hazy, Settings(strength=0.5))
    assert compute_abs_difference(half, (hazy + full.astype(float)) / 2)[(full > 0) & (full < 255)].max() <= 1


def test_detail_is_neither_invented_nor_moved():
    """Permuting pixels within cells does not change the field, so each result must be an increasing function of
    only the pixel's value and a smooth map.
    """
    hazy = make_hazy_image(512).astype(np.float32) / 255
    mirrored = hazy.reshape(3, 512, 64, 8)[..., ::-1].reshape(3, 512, 512)
    flipped = hazy.reshape(3, 64, 8, 512)[:, :, ::-1].reshape(3, 512, 512)
    first, second, third = (dehaze_array(image, range=(0, 1)) for image in (hazy, mirrored, flipped))
    usable = (np.abs(mirrored - hazy) > 0.02) & (np.minimum(np.minimum(first, second), third) > 0)
    gain = (second - first)[usable] / (mirrored - hazy)[usable]
    assert gain.min() > 0.9
    assert np.abs(first[usable] + gain * (flipped - hazy)[usable] - third[usable]).max() < 0.002


def test_coastal_scene_is_stable_under_grid_shift():
    clear = make_clear_image(1600)
    clear[:, :, 800:] = np.array([20, 45, 60])[:, None, None] + np.random.default_rng(0).integers(
        0, 4, (1600, 800)
    )
    hazy = add_haze(clear)
    assert (
        compute_abs_difference(dehaze_array(hazy)[:, 77:, 131:], dehaze_array(hazy[:, 77:, 131:])).mean() < 3
    )


@pytest.mark.parametrize(("angle", "amplitude"), [(0.3, 0), (2.0, 0), (4.4, 20)])
def test_a_step_in_the_haze_is_followed_to_within_a_cell(angle, amplitude):
    clear, (rows, columns) = make_clear_image(3000, 1500), np.ogrid[:3000, :1500]
    distance = (
        (columns - 740) * np.cos(angle) + (rows - 1500) * np.sin(angle) + amplitude * np.sin(columns / 70)
    )
    errors = compute_abs_difference(dehaze_array(np.where(distance > 0, add_haze(clear), clear)), clear)
    strip, hazy_side = (np.abs(distance) > 8) & (np.abs(distance) < 64), distance > 200
    assert errors[:, strip].mean() < errors[:, hazy_side].mean() + 1


@pytest.mark.parametrize(
    ("size", "min_size", "input_sizes"), [(256, 128, {24, 32, 40}), (256, 0, {64, 72}), (40, 128, {16, 24})]
)
def test_small_image_is_padded_only_to_minimum_window_size(monkeypatch, size, min_size, input_sizes):
    patch_model(monkeypatch, "field", min_window_size=min_size)
    widths, original_call = set(), ConstantModel.__call__
    monkeypatch.setattr(
        ConstantModel,
        "__call__",
        lambda self, batch: widths.add(batch.shape[3]) or original_call(self, batch),
    )
    dehaze_array(make_hazy_image(size))
    assert widths == input_sizes  # a shifted view has 8 cells of margin


def count_windows_at_scale_4(monkeypatch, pixels, **model_changes):
    patch_model(monkeypatch, "field", **model_changes)
    scales, original_call = [], ConstantModel.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            ConstantModel,
            "__call__",
            lambda self, batch: scales.extend(2 ** batch[:, 9, 0, 0]) or original_call(self, batch),
        )
        result = dehaze_array(pixels, resolution=0.5, tile=128, seamlines="none")
    return scales.count(4), result


def test_most_windows_are_skipped_over_clear_ground_and_none_under_haze(monkeypatch):
    pixels = np.tile(make_clear_image(512)[:1], (6, 6))
    clear_count, unchanged = count_windows_at_scale_4(monkeypatch, pixels)
    hazy_count, _ = count_windows_at_scale_4(monkeypatch, pixels, offset=-0.1)
    assert hazy_count == 14**2
    assert clear_count < 0.6 * hazy_count
    np.testing.assert_array_equal(unchanged, pixels)


def test_skipping_clear_windows_keeps_the_correction_of_a_plume(monkeypatch):
    rows, columns = np.ogrid[:2048, :2048]
    transmission = 1 - 0.5 * np.exp(-((rows - 900) ** 2 + (columns - 1100) ** 2) / 200**2, dtype=np.float32)
    hazy = add_haze(np.tile(make_clear_image(512), (4, 4)), transmission)
    options = {"resolution": 0.5, "tile": 128, "seamlines": "none"}
    result = dehaze_array(hazy, **options)
    monkeypatch.setattr(estimator, "infer_clear_field", lambda probes, fields: None)
    assert compute_abs_difference(result, hazy).max() > 10
    assert compute_abs_difference(result, dehaze_array(hazy, **options)).max() <= 2


def test_scales_of_small_image_alternate_transforms(monkeypatch):
    def record_transform(self, batch):
        row_slope, column_slope = (np.median(slope) for slope in np.gradient(batch[0, 0]))
        views.setdefault(batch[0, 9, 0, 0], set()).add((row_slope > 0, abs(row_slope) > abs(column_slope)))
        return original_call(self, batch)

    patch_model(monkeypatch, "field")
    views, original_call, ramp = (
        {},
        ConstantModel.__call__,
        np.add.outer(np.arange(512) / 8, np.arange(512) / 4),
    )
    monkeypatch.setattr(ConstantModel, "__call__", record_transform)
    dehaze_array(np.stack(3 * [ramp + 30]).astype(np.uint8))
    assert [len(views[level]) for level in range(3)] == [2, 2, 2]
    assert len(views[0] | views[1]) == len(views[1] | views[2]) == 4


def test_single_window_averages_stride_phase_errors(monkeypatch):
    def darken_by_cell(self, batch, ripple):
        field = original_call(self, batch)
        # This ripple is invariant under rotation and reflection of the window.
        wave = ripple * np.cos((np.arange(batch.shape[3]) + 0.5) * np.pi / 4)
        field[:, :3] = np.add.outer(wave, wave) - batch[:, :3] / 4
        return field

    patch_model(monkeypatch, "field", 1)
    hazy, original_call = (
        np.random.default_rng(0).integers(60, 170, (3, 64, 64), np.uint8),
        ConstantModel.__call__,
    )
    hazy = hazy.repeat(8, 1).repeat(8, 2)
    results = []
    for ripple in (0, 20 / 255):
        monkeypatch.setattr(ConstantModel, "__call__", partialmethod(darken_by_cell, ripple=ripple))
        results.append(dehaze_array(hazy))
    assert compute_abs_difference(results[0], 0.75 * hazy)[:, 4::8, 4::8].max() < 4
    assert compute_abs_difference(*results).max() <= 1


def test_window_cache_avoids_repeated_inference_without_changing_pixels(monkeypatch):
    patch_model(monkeypatch, "pixels")
    window_hashes = []

    def record_windows(self, batch):
        window_hashes.extend(hash(window.tobytes()) for window in batch)
        return batch - batch.mean((1, 2, 3), keepdims=True) / 4

    monkeypatch.setattr(ConstantModel, "__call__", record_windows)
    hazy = make_hazy_image(2200)
    shared = dehaze_array(hazy, batch_size=3)
    assert len(window_hashes) == len(set(window_hashes)) == 36
    monkeypatch.setattr("tsdehaze.dehaze.correction.windowed._MAX_CACHED_PIXELS", 0)
    assert (dehaze_array(hazy) == shared).all()
    assert len(window_hashes) > 72


def test_masked_array_keeps_mask_and_masked_values():
    hazy = make_hazy_image(300)
    mask = np.zeros(hazy.shape, bool)
    mask[:, :100] = True
    result = dehaze_array(np.ma.array(hazy, mask=mask))
    assert (result.mask == mask).all()
    assert (result.data[:, :100] == hazy[:, :100]).all()
    assert (result.data == dehaze_array(hazy, valid=~mask[0])).all()


@pytest.mark.parametrize(
    ("array", "options", "error", "message"),
    [
        (np.zeros((200, 200, 3), np.uint8), {}, InputError, "bands last"),
        (np.zeros((3, 0, 5), np.uint8), {}, InputError, "not an image"),
        (np.zeros((3, 9, 9), np.uint8), {"valid": np.ones((4, 4), bool)}, InputError, "shape"),
        (np.zeros((3, 9, 9), np.uint8), {"format": "cdb"}, OptionError, "dehaze_file"),
        (np.zeros((3, 9, 9), np.uint8), {"strenght": 1}, OptionError, "strenght"),
    ],
)
def test_invalid_array_is_refused(array, options, error, message):
    with pytest.raises(error, match=message):
        dehaze_array(array, **options)


def test_psnr_of_real_scenes_under_smooth_haze(sample_data):
    scores = []
    for path in sorted((sample_data / "scenes").glob("*.tif")):
        clear = read_pixels(path)
        noise = make_smooth_noise(*clear.shape[1:], 1024, np.random.default_rng(0))
        result = dehaze_array(add_haze(clear, cv2.normalize(noise, None, 0.4, 0.85, cv2.NORM_MINMAX)))
        scores.append(compute_psnr(result[:, ::5, ::5], clear[:, ::5, ::5]))
    assert len(scores) == 4
    assert np.mean(scores) > 27
