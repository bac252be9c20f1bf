"""Window grids, cell statistics and scale selection."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.estimation.scales import choose_scales
from tsdehaze.dehaze.field import get_source_rect, upsample_array
from tsdehaze.dehaze.statistics.cells import COUNT, MAX, MIN, SUM, compute_cell_statistics, downsample_cells
from tsdehaze.dehaze.windows import WindowGrid
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.resample import compute_reflection_indices

rects = st.builds(
    Rect.from_size, st.integers(1, 200), st.integers(1, 200), st.integers(-99, 99), st.integers(-99, 99)
)


@given(st.sampled_from([8, 16, 64]), st.floats(0.25, 1))
def test_blend_weights_sum_to_one(size, stride_fraction):
    grid, middle = (
        WindowGrid(size, round(size * stride_fraction), Rect(-500, -500, 500, 500)),
        Rect(-3, 5, 70, 90),
    )
    total = np.zeros(middle.shape)
    for window in grid.find_intersecting(middle):
        intersection = window.intersect(middle)
        total[intersection.to_slices(middle)] += grid.weights[intersection.to_slices(window)]
    assert np.allclose(total, 1, atol=1e-5)
    assert grid.weights.min() > 0


@given(rects, st.integers(16, 64))
def test_window_cores_partition_extent(extent, stride):
    grid, cores = WindowGrid(64, stride, extent), np.zeros(extent.shape, int)
    for window in grid.find_intersecting(extent):
        core = grid.get_core(window).intersect(extent)
        if core.area:
            assert core.intersect(window) == core
            cores[core.to_slices(extent)] += 1
    assert (cores == 1).all()


@given(
    rects, st.sampled_from(["uint8", "int16", "uint32", "float32"]), st.sampled_from([1, 3]), st.booleans()
)
def test_cell_statistics_are_those_of_the_valid_pixels(rect, dtype, count, masked):
    rng = np.random.default_rng(rect.area)
    pixels = rng.integers(0, 256, (*rect.shape, count)).astype(dtype)
    valid = rng.random(rect.shape) > 0.5 if masked else None
    cells, grid = compute_cell_statistics(pixels, valid, rect), rect.scale_down(CELL_SIZE)
    for cell in list(grid.split_on_grid(1))[:: grid.area // 20 + 1]:
        index = cell.scale_up(CELL_SIZE).intersect(rect).to_slices(rect)
        values = pixels[index][valid[index]] if masked else pixels[index].reshape(-1, count)
        actual = cells[:, cell.top - grid.top, cell.left - grid.left]
        assert actual[COUNT] == len(values)
        if len(values):
            for planes, expected in ((SUM, values.sum(0)), (MIN, values.min(0)), (MAX, values.max(0))):
                assert (actual[planes] == expected).all()


def test_a_coarse_cell_keeps_its_darkest_pixel():
    pixels = np.full((128, 128, 3), 200, np.uint8)
    pixels[77, 31] = 9
    cells = downsample_cells(
        compute_cell_statistics(pixels, None, Rect.from_size(128, 128)).astype(np.float32), 16
    )
    assert (cells[MIN] == 9).all()
    assert cells[COUNT] == 128 * 128


@given(rects, st.sampled_from([1, 2, 4, 8]))
def test_upsampling_preserves_ramp_position(rect, factor):
    coarse = get_source_rect(rect, factor)
    centres = (np.arange(coarse.left, coarse.right, dtype=np.float32) + 0.5) * factor
    fine = upsample_array(np.tile(centres, (coarse.height, 1)), rect, factor)
    assert np.allclose(fine, np.arange(rect.left, rect.right) + 0.5, atol=1e-3)
    assert fine.shape == rect.shape


def test_invalid_pixels_are_filled_by_reflection():
    valid = np.zeros((4, 12), bool)
    valid[:, 4:7] = True
    rows, columns = compute_reflection_indices(valid)
    assert columns[2].tolist() == np.pad([4, 5, 6], (4, 5), "symmetric").tolist()
    assert valid[rows, columns].all()


@pytest.mark.parametrize("resolution", [0.1, 0.5, 10, 300, None])
def test_the_scales_of_a_large_raster_do_not_depend_on_its_size(resolution):
    assert choose_scales(4000, 3000, resolution, 16) == choose_scales(900_000, 50_000, resolution, 16)


@given(st.integers(64, 5000))
def test_scale_weights_are_continuous_in_size(size):
    uncropped, cropped = (choose_scales(length, length, 0.5, 16) for length in (size, size - size // 50))
    assert (
        sum(abs(uncropped.get(scale, 0) - cropped.get(scale, 0)) for scale in {*uncropped, *cropped}) < 0.15
    )


def test_single_scale_model_uses_only_scale_1():
    assert choose_scales(10_000, 10_000, 0.5, 1) == {1: 1}
