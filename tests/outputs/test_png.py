import imagecodecs
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.rasters import make_clear_image
from tsdehaze.outputs.codecs.png import build_png


@given(
    st.tuples(st.integers(1, 600), st.integers(1, 70), st.sampled_from([3, 4])),
    st.sampled_from([(0, 1, 2, 3), (0, 127, 128, 254, 255), range(256)]),
)
def test_libpng_reads_back_every_pixel_at_both_depths(shape, values):
    image = np.random.default_rng(0).choice(values, shape).astype(np.uint8)[:, ::-1]
    assert np.array_equal(imagecodecs.png_decode(build_png(image, b"x")), image)
    assert np.array_equal(imagecodecs.png_decode(build_png(image, b"x", 16)), image * np.uint16(257))


def test_encoded_size_is_close_to_libpng():
    image = np.ascontiguousarray(make_clear_image(256).transpose(1, 2, 0))
    assert len(build_png(image, b"x")) < 1.1 * len(imagecodecs.png_encode(image, level=6))
