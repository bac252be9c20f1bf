"""Tile paths, compared with the examples in each format's documentation and programs."""

import math

import morecantile
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsdehaze.outputs.formats import cdb, flightgear, mbtiles, msfs, ortho4xp, tms, xyz
from tsdehaze.outputs.tiling.grids import Tile

XYZ, TMS = xyz.Scheme("xyz", "mercator", "png", 256), tms.Scheme("tms", "mercator", "png", 256)
GEODETIC = tms.Scheme("tms", "geodetic", "png", 256)
CDB = cdb.Scheme("cdb", "geocells", "jp2", 1024)
MSFS = msfs.Scheme("msfs", "mercator", "png16", 256)
ORTHO4XP = ortho4xp.Scheme("ortho4xp", "mercator", "jpeg", 4096, "BI")
FLIGHTGEAR = flightgear.Scheme("flightgear", "buckets", "png", 2048)
LONGITUDES, LATITUDES = st.floats(-179.99, 179.99), st.floats(-85, 85)


def find_tile(scheme, longitude, latitude, level):
    """A point on an edge belongs to the tile north-east of it."""
    grid = scheme.tile_grid
    x, y, _, _ = grid.project_boxes(np.array([[longitude, latitude] * 2]))[0] + 1e-10 * grid.east
    rows = grid.get_extent(level, grid.zones[0]).height
    row = math.floor((1 - y / grid.north) / 2 * rows)
    columns = grid.get_extent(level, grid.get_zone(Tile(level, row, 0))).width
    return Tile(level, row, math.floor((1 + x / grid.east) / 2 * columns))


def get_tile_bounds(scheme, tile):
    transform, (height, width) = scheme.tile_grid.get_transform(tile), scheme.tile_grid.get_tile_shape(tile)
    return *(transform @ (0, height)), *(transform @ (width, 0))


@pytest.mark.parametrize(
    ("longitude", "latitude", "level", "name"),
    [
        (-117.1, 32.4, 2, "N32/W118/004_Imagery/L02/U1/N32W118_D004_S001_T001_L02_U1_R3"),
        (-117.1, 32.4, -1, "N32/W118/004_Imagery/LC/U0/N32W118_D004_S001_T001_LC01_U0_R0"),
        (45.2, -5.2, 2, "S06/E045/004_Imagery/L02/U3/S06E045_D004_S001_T001_L02_U3_R0"),
        (-160.4, 62.3, 7, "N62/W162/004_Imagery/L07/U38/N62W162_D004_S001_T001_L07_U38_R102"),
    ],
)
def test_cdb_examples(longitude, latitude, level, name):
    assert CDB.get_paths(find_tile(CDB, longitude, latitude, level)) == [f"Tiles/{name}.jp2"]


@pytest.mark.parametrize(
    ("souths", "width"),
    [
        ((0, 49, -1, -50), 1),
        ((50, 69, -51, -70), 2),
        ((70, 74, -71, -75), 3),
        ((75, 79, -76, -80), 4),
        ((80, 88, -81, -89), 6),
        ((89, -90), 12),
    ],
)
def test_cdb_zones(souths, width):
    for south in souths:
        assert get_tile_bounds(CDB, find_tile(CDB, -0.5, south + 0.5, -10)) == pytest.approx(
            (-width, south, 0, south + 1)
        )


@pytest.mark.parametrize(
    ("scheme", "longitude", "latitude", "level", "name"),
    [
        (XYZ, -122.375, 37.619, 12, "12/655/1585"),
        (TMS, -122.375, 37.619, 12, "12/655/2510"),
        (GEODETIC, -122.375, 37.619, 12, "12/1311/2904"),
        (MSFS, -122.8594, 47.0008, 20, "PackageSources/CGL/aerial_images/02123020101020302010"),
        (FLIGHTGEAR, 2.295, 48.858, 0, "Orthophotos/e000n40/e002n48/2990769"),
        (FLIGHTGEAR, -122.375, 37.619, 0, "Orthophotos/w130n30/w123n37/942050"),
        (FLIGHTGEAR, 151.177, -33.946, 0, "Orthophotos/e150s40/e151s34/5426688"),
        (FLIGHTGEAR, -0.1, -0.1, 0, "Orthophotos/w010s10/w001s01/2938495"),
        (FLIGHTGEAR, -10, -10, 0, "Orthophotos/w010s10/w010s10/2790400"),
        (FLIGHTGEAR, 7, 87, 0, "Orthophotos/e000n80/e004n87/3025984"),
    ],
)
def test_other_examples(scheme, longitude, latitude, level, name):
    assert scheme.get_paths(find_tile(scheme, longitude, latitude, level)) == [f"{name}.png"]


def test_mbtiles_rows_count_from_the_south():
    assert mbtiles.Scheme("mbtiles", "mercator", "png", 256).get_stems(Tile(11, 791, 327)) == ["11/327/1256"]


def test_ortho4xp_example():
    names = ORTHO4XP.get_paths(find_tile(ORTHO4XP, 11.05, 47.29, 13))
    assert names == ["Orthophotos/+40+010/+47+011/BI_17/45936_69552_BI17.jpg"]


def test_ortho4xp_texture_is_copied_to_each_intersecting_degree_cell():
    directories = [name.split("/")[1:3] for name in ORTHO4XP.get_paths(find_tile(ORTHO4XP, -10, -30, 12))]
    assert directories == [
        ["-40-020", "-31-011"],
        ["-40-010", "-31-010"],
        ["-30-020", "-30-011"],
        ["-30-010", "-30-010"],
    ]


@pytest.mark.parametrize(
    ("souths", "width"),
    [
        ((21, -22), 0.125),
        ((22, 61, -23, -62), 0.25),
        ((62, 75, -76), 0.5),
        ((76, 82, -83), 1),
        ((83, 85, -86), 2),
        ((86, 88, -89), 4),
        ((89, -90), 12),
    ],
)
def test_flightgear_zones(souths, width):
    for south in souths:
        tile = find_tile(FLIGHTGEAR, 0.01, south + 0.01, 0)
        assert get_tile_bounds(FLIGHTGEAR, tile) == pytest.approx((0, south, width, south + 0.125), abs=1e-9)


@pytest.mark.parametrize(("scheme", "name"), [(XYZ, "WebMercatorQuad"), (GEODETIC, "WorldCRS84Quad")])
@given(longitude=LONGITUDES, latitude=LATITUDES, level=st.integers(0, 22))
def test_web_grids_agree_with_morecantile(scheme, name, longitude, latitude, level):
    tile = find_tile(scheme, longitude, latitude, level)
    expected = morecantile.tms.get(name).xy_bounds(tile.column, tile.row, level)
    assert get_tile_bounds(scheme, tile) == pytest.approx(tuple(expected), abs=1e-9 * scheme.tile_grid.east)


@pytest.mark.parametrize(
    "scheme", [XYZ, TMS, GEODETIC, CDB, MSFS, ORTHO4XP, FLIGHTGEAR], ids=lambda s: s.format
)
@given(data=st.data(), longitude=LONGITUDES)
def test_tile_path_round_trips(scheme, data, longitude):
    latitude = data.draw(LATITUDES if scheme.grid == "mercator" else st.floats(-89.99, 89.99))
    tile = find_tile(scheme, longitude, latitude, data.draw(st.integers(*scheme.level_range)))
    assert {scheme.parse_path(name) for name in scheme.get_paths(tile)} == {tile}


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        (XYZ, "2/4/0.png"),
        (XYZ, "2/01/0.png"),
        (XYZ, "2/1/0.png.aux.xml"),
        (CDB, "Tiles/N62/W161/004_Imagery/L00/U0/N62W161_D004_S001_T001_L00_U0_R0.jp2"),
        (CDB, "Tiles/N32/W119/004_Imagery/L02/U1/N32W118_D004_S001_T001_L02_U1_R3.jp2"),
        (CDB, "Tiles/N32/W118/004_Imagery/L02/U4/N32W118_D004_S001_T001_L02_U4_R3.jp2"),
        (ORTHO4XP, "Orthophotos/+40+010/+47+011/BI_17/45937_69552_BI17.jpg"),
        (FLIGHTGEAR, "Orthophotos/e000n40/e002n48/99999999999.png"),
    ],
)
def test_invalid_paths_parse_to_none(scheme, name):
    assert scheme.parse_path(name) is None


@given(
    st.lists(st.tuples(st.floats(-200, 200), st.floats(-89, 80), st.floats(0.1, 9)), min_size=1, max_size=6)
)
def test_tile_ranges_contain_each_tile_once(corners):
    boxes = np.array(
        [(west, south, west + side_length, south + side_length) for west, south, side_length in corners]
    )
    rects = CDB.tile_grid.find_tile_ranges(boxes, 1)
    tiles = [
        (1, r, c)
        for rect in rects
        for r in range(rect.top, rect.bottom)
        for c in range(rect.left, rect.right)
    ]
    assert len(set(tiles)) == len(tiles)
    for west, south, side_length in corners:
        for fraction in (0.001, 0.5, 0.999):
            longitude = (west + fraction * side_length + 180) % 360 - 180
            assert find_tile(CDB, min(longitude, 179.999), south + fraction * side_length, 1) in tiles
