import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tsdehaze.core.rect import Rect, RectIndex

FRAME = Rect(-60, -60, 120, 120)
rects = st.builds(
    Rect.from_size, st.integers(1, 50), st.integers(1, 50), st.integers(-50, 50), st.integers(-50, 50)
)


def count_coverage(parts):
    counts = np.zeros(FRAME.shape, int)
    for part in parts:
        counts[part.to_slices(FRAME)] += 1
    return counts


@given(rects, st.integers(1, 20))
def test_grid_chunks_cover_rect_once(rect, tile_size):
    assert (count_coverage(rect.split_on_grid(tile_size)) == count_coverage([rect])).all()


@given(rects, rects)
def test_subtract_returns_exact_difference(rect, hole):
    assert (
        count_coverage(rect.subtract(hole)) == count_coverage([rect]) * (1 - count_coverage([hole]))
    ).all()


@given(st.lists(rects, max_size=20), rects)
def test_index_matches_linear_search(members, query):
    expected = [index for index, member in enumerate(members) if member.intersect(query).area]
    assert RectIndex(members).find_intersecting(query) == expected
