import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsdehaze.outputs.codecs.deflate import compress_rows


def make_noise(rows, columns, spread=6, seed=0):
    return np.random.default_rng(seed).normal(0, spread, (rows, columns)).astype(int).astype(np.uint8)


@given(st.integers(1, 300), st.integers(1, 2000), st.sampled_from([0, 0.7, 6, 500]), st.integers(1, 3))
def test_zlib_decompresses_any_tile(rows, columns, spread, repeats):
    tile = make_noise(rows, columns, spread).repeat(repeats, 0)
    assert zlib.decompress(compress_rows(tile)) == tile.tobytes()


def make_upsampled_tile_with_collar():
    tile = make_noise(256, 1536).repeat(2, 0)
    tile[250:] = 0
    return tile


@pytest.mark.parametrize(
    "tile",
    [make_noise(512, 1536), make_noise(256, 1536).repeat(2, 0), make_upsampled_tile_with_collar()],
    ids=["grain", "enlarged", "enlarged above a collar"],
)
def test_compressed_size_is_close_to_zlib(tile):
    assert len(compress_rows(tile)) < 1.08 * len(zlib.compress(tile))
