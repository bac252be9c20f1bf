"""The width of a feathered seamline is measured, and its band is corrected with the same blend."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tests.mosaic.scenes import make_scene, simulate_date
from tests.rasters import write_raster
from tsdehaze.core.array_store import MemoryArrayStore
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.field import GAIN, OFFSET, create_identity_field
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.feathered_joins import BlendedField, FeatheredJoin
from tsdehaze.mosaic.join_widths import measure_join_widths
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.regions import collect_regions
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.io.source import open_source

SIZE = 768
CLEAR = (make_scene(SIZE, SIZE) * 0.3 + 40).astype(np.uint8)
ROWS, COLUMNS = np.mgrid[:SIZE, :SIZE]


def collect_statistics(tmp_path, labels, width):
    weights = cv2.blur(labels.astype(np.float32), (width, width))
    pixels = (CLEAR + (simulate_date(CLEAR, 1) - CLEAR.astype(np.float32)) * weights).round().astype(np.uint8)
    source = open_source(write_raster(tmp_path / "mosaic.tif", pixels))
    profile, array_store = source.profile, MemoryArrayStore()
    label_source = SimpleNamespace(read=lambda rect: labels[rect.to_slices(profile.bounds)].astype(np.int32))
    layer = Layer("mosaic", source, get_global_extent(profile), source.list_chunks(), labels=label_source)
    regions, _ = collect_regions([layer], profile, profile.value_range, array_store, Runner())
    return [CellStatistics(profile, region.cells, array_store) for region in regions]


@pytest.mark.parametrize("width", [1, 17, 33, 49])
@pytest.mark.parametrize("seed", range(2))
def test_width_is_measured_on_any_cutline(tmp_path, width, seed):
    slope, amplitude = np.random.default_rng(seed).uniform((-0.4, 0), (0.4, 60))
    labels = 380 + slope * (ROWS - 384) + amplitude * np.sin(ROWS / 80) < COLUMNS
    widths = measure_join_widths(collect_statistics(tmp_path, labels, width), [0, 1], Runner())
    assert widths == ({} if width == 1 else {(0, 1): pytest.approx(width / CELL_SIZE, rel=0.3)})


def test_both_sides_invert_the_blend_of_their_veils(tmp_path):
    sides, transmissions = collect_statistics(tmp_path, COLUMNS >= 384, 41), (1, 0.5)

    def create_field(transmission):
        def read_planes(rect):
            planes = create_identity_field(rect.shape)
            planes[GAIN], planes[OFFSET] = 1 / transmission, 0.8 - 0.8 / transmission
            return planes

        return SimpleNamespace(read=read_planes)

    rect = get_global_extent(sides[0].profile).scale_down(CELL_SIZE)
    fractions = ((np.arange(rect.width) + 0.5 - 384 / CELL_SIZE) / 5 + 0.5).clip(0, 1)
    expected = 1 - fractions / 2
    for own, other in ((0, 1), (1, 0)):
        joins = [(FeatheredJoin(sides[other].chunks, 5), create_field(transmissions[other]))]
        planes = BlendedField(create_field(transmissions[own]), sides[own].chunks, joins).read(rect)[:, 40]
        np.testing.assert_allclose(planes[GAIN][0], 1 / expected, atol=0.002)
        np.testing.assert_allclose(planes[OFFSET][0], 0.8 - 0.8 / expected, atol=0.002)
