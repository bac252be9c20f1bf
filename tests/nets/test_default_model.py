"""End-to-end tests of the default model on a generated airfield."""

import numpy as np
import pytest

from tsdehaze import dehaze_array
from tsdehaze.metrics.psnr import compute_psnr


@pytest.fixture(scope="module")
def airfield():
    """Return the clear pixels and the mask of the runway markings."""
    rng = np.random.default_rng(0)
    light = rng.gamma(3, 1 / 3, (128, 128)).repeat(4, 0).repeat(4, 1)
    pixels = np.array([70, 90, 55])[:, None, None] * light + rng.normal(0, 4, (3, 512, 512))
    pixels[:, 230:290] = 90
    markings = np.zeros((512, 512), bool)
    markings[259:262] = np.arange(512) % 37 < 21
    markings[240, 101] = True
    pixels[:, markings] = 235
    return pixels.clip(0, 255).astype(np.uint8), markings


def add_haze(clear):
    transmission = np.linspace(0.45, 0.8, 512)
    return (clear * transmission + 204 * (1 - transmission)).round().astype(np.uint8)


def test_haze_is_removed_and_clear_image_is_preserved(airfield):
    clear, _ = airfield
    assert compute_psnr(dehaze_array(add_haze(clear)), clear) > compute_psnr(add_haze(clear), clear) + 10
    assert compute_psnr(dehaze_array(clear), clear) > 40


def test_markings_are_neither_moved_nor_added(airfield):
    clear, markings = airfield
    runway = dehaze_array(add_haze(clear)).mean(0)[230:290]
    np.testing.assert_array_equal(runway > 165, markings[230:290])
    is_unmarked = ~markings[230:290]
    assert np.abs(np.diff(runway))[is_unmarked[:, 1:] & is_unmarked[:, :-1]].max() <= 4
