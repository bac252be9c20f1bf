import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.outputs.stores import ReadRecorder
from tests.rasters import compute_abs_difference, make_clear_image
from tsdehaze.core.rect import Rect
from tsdehaze.outputs.images import add_alpha, composite_over, dilate_colour, downsample_image, upsample_image
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.profile import Band, RasterProfile
from tsdehaze.raster.tile_cache import TileCachedRaster

SEEDS = st.integers(0, 999)


def make_random_image(seed, side_length=8):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(side_length, side_length, 4), dtype=np.uint8)
    image[..., 3] = rng.choice([0, 1, 90, 255], size=(side_length, side_length))
    return image


@given(SEEDS)
def test_composite_over_matches_reference(seed):
    from PIL import Image

    top, lower_image = make_random_image(seed), make_random_image(seed + 1)
    expected = np.asarray(Image.alpha_composite(Image.fromarray(lower_image), Image.fromarray(top)))
    assert (
        compute_abs_difference(add_alpha(composite_over(top, lower_image)), expected)[
            expected[..., 3] > 0
        ].max()
        <= 1
    )


@given(SEEDS)
def test_downsampling_ignores_transparent_colour_and_keeps_visibility(seed):
    image = make_random_image(seed)
    other = np.where(image[..., 3:] > 0, image, (255, 0, 255, 0)).astype(np.uint8)
    assert np.array_equal(downsample_image(image), downsample_image(other))
    assert np.array_equal(
        downsample_image(image)[..., 3] > 0, image[..., 3].reshape(4, 2, 4, 2).any(axis=(1, 3))
    )


def test_downsampling_inverts_upsampling():
    image = cv2.merge(list(make_clear_image(64) // 2 + 60))
    assert compute_abs_difference(downsample_image(upsample_image(image)), image).max() <= 1


@given(SEEDS)
def test_colour_dilation_keeps_visible_pixels(seed):
    image = make_random_image(seed, 100)
    visible = image[..., 3] > 0
    assert np.array_equal(dilate_colour(image)[visible], image[visible])
    assert not dilate_colour(image)[~visible, 3].any()


PIXELS = np.random.default_rng(0).integers(9, size=(1300, 1700, 1), dtype=np.uint8)
CORNERS = st.tuples(st.integers(1, 900), st.integers(1, 900), st.integers(0, 1299), st.integers(0, 1699))


@given(st.lists(CORNERS, max_size=5))
def test_tile_cache_returns_source_blocks(corners):
    raster = ArrayRaster(RasterProfile(1300, 1700, "uint8", (Band(),), (0,), nodata=0), PIXELS)
    recorder = ReadRecorder()(raster)
    cached = TileCachedRaster(recorder)
    for rect in (Rect.from_size(*corner).intersect(raster.profile.bounds) for corner in corners):
        assert all(map(np.array_equal, cached.read(rect), raster.read(rect)))
