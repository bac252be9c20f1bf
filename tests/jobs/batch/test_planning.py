"""Cataloguing inputs from their headers, and finding adjacent sheets."""

from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rasters import make_hazy_image, make_offset_profile, write_raster
from tsdehaze import Settings
from tsdehaze.core.rect import Rect
from tsdehaze.jobs.batch import catalog
from tsdehaze.jobs.batch.adjacency import find_layers, find_neighbours
from tsdehaze.jobs.batch.discovery import Entry
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.io.source import open_source


def make_input_file(name, rect):
    return catalog.InputFile(name, name, SimpleNamespace(grid_key="one"), rect, name)


@pytest.mark.parametrize(
    "profile", [{}, {"bigtiff": "yes", "endianness": "big"}, {"tags": {"AREA_OR_POINT": "Point"}}]
)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_only_one_file_per_header_signature_is_opened(tmp_path, monkeypatch, profile, dtype):
    offsets = [(0, 0), (-7.5, 40), (123_456.25, -98_765)]
    paths = [
        str(
            write_raster(
                tmp_path / f"{top}.tif",
                make_hazy_image(20, 30 + index).astype(dtype),
                photometric="rgb",
                **make_offset_profile(top, left),
                **profile,
            )
        )
        for index, (top, left) in enumerate(offsets)
    ]
    opened_paths = []
    monkeypatch.setattr(
        catalog, "open_input", lambda path, settings: opened_paths.append(path) or open_source(path)
    )
    inputs = catalog.create_catalog(Settings(), [Entry(path, path) for path in paths])
    assert opened_paths == paths[:1]
    assert [input_file.global_rect for input_file in inputs] == [
        get_global_extent(open_source(path).profile) for path in paths
    ]


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("LC08_L2SP_190026_20200101_{}.tif", {}),
        ("{}.tif", {"BOA_ADD_OFFSET": "-1000"}),
        ("{}.tif", {"TIFFTAG_IMAGEDESCRIPTION": '{"BOA_ADD_OFFSET": -1000}'}),
    ],
)
def test_products_with_and_without_subtracted_offset_get_different_signatures(tmp_path, name, tags):
    pixels = make_hazy_image(100).astype("uint16")
    paths = [
        str(write_raster(tmp_path / name.format(offset), pixels + offset, photometric="rgb", tags=tags))
        for offset in (8000, 0)
    ]
    inputs = catalog.create_catalog(Settings(), [Entry(path, path) for path in paths])
    actual = [input_file.grid_signature.radiometry_key for input_file in inputs]
    assert actual == [
        catalog.GridSignature.from_profile(open_source(path).profile).radiometry_key for path in paths
    ]
    assert actual[0] != actual[1]


@given(
    st.lists(
        st.builds(
            Rect.from_size, st.integers(5, 60), st.integers(5, 60), st.integers(-50, 50), st.integers(-50, 50)
        ),
        min_size=1,
        max_size=25,
    )
)
def test_neighbours_match_exhaustive_search(rects):
    adjacent_pairs, overlapping_pairs = (
        set(map(tuple, pairs.tolist()))
        for pairs in find_neighbours([make_input_file("", rect) for rect in rects])
    )
    for (first, first_rect), (second, second_rect) in combinations(enumerate(rects), 2):
        overlap = first_rect.intersect(second_rect)
        overlap_shape = overlap.bottom - overlap.top, overlap.right - overlap.left
        is_overlapping = overlap.area > 0.9 * max(first_rect.area, second_rect.area)
        assert ((first, second) in overlapping_pairs) == is_overlapping
        assert ((first, second) in adjacent_pairs) == (
            not is_overlapping and min(overlap_shape) >= -2 and max(overlap_shape) > 2
        )


@pytest.mark.parametrize(
    "pattern", ["{year}/{row}_{column}", "{row}_{column}_{year}", "ortho{year}-{column}x{row}"]
)
def test_acquisitions_are_separated_by_name_despite_gaps(pattern):
    archive = [
        make_input_file(
            pattern.format(year=year, row=row, column=column),
            Rect.from_size(100, 100, 100 * row, 100 * column),
        )
        for row in range(3)
        for column in range(3)
        for year in (2019, 2024)
        if (year, row, column) != (2019, 0, 1)
    ]
    layers = [
        {"2019" in input_file.path for input_file in layer}
        for layer in find_layers(sorted(archive, key=lambda input_file: input_file.path))
    ]
    assert sorted(layers, key=max) == [{False}, {True}]
