"""--seamlines as polygons and as label rasters."""

import json
import pickle
import shutil

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from affine import Affine
from pyproj import Transformer
from rasterio.features import shapes
from rasterio.warp import reproject

from tests.rasters import UTM, add_haze, make_clear_image, make_offset_profile, read_pixels, write_raster
from tsdehaze import InputError, Settings, dehaze_file
from tsdehaze.core.rect import Rect
from tsdehaze.mosaic.seamlines import open_seamlines
from tsdehaze.pipeline.inputs import list_auxiliary_files
from tsdehaze.raster.io.source import open_source

SIZE = 600
ROWS, COLUMNS = np.mgrid[:SIZE, :SIZE]
LABELS = (250 + 40 * np.sin(ROWS / 50) < COLUMNS).astype(np.int32)
LABELS[np.hypot(ROWS - 300, COLUMNS - 450) < 70] = 2  # a hole in label 1
LABELS[20:90, 400:500] = 0  # a second part of label 0


def write_polygons(path, geometries, crs=UTM["crs"], has_z=False, **options):
    """`geometries` are in the pixel coordinates of UTM."""
    transformer = Transformer.from_crs(UTM["crs"], crs or UTM["crs"], always_xy=True)
    geometries = shapely.transform(
        geometries, lambda x, y: transformer.transform(*UTM["transform"] @ (x, y)), interleaved=False
    )
    geometries = shapely.force_3d(geometries, 120) if has_z else geometries
    geometry_type = geometries[0].geom_type + " Z" * has_z
    path.parent.mkdir(exist_ok=True)
    pyogrio.raw.write(
        path, shapely.to_wkb(geometries), [], [], geometry_type=geometry_type, crs=crs, **options
    )
    return path


def trace_labels(labels=LABELS):
    return [
        shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes(labels, labels == label)])
        for label in np.unique(labels)
    ]


@pytest.fixture
def source(tmp_path):
    pixels = add_haze(make_clear_image(SIZE), np.array([0.9, 0.55, 0.7])[LABELS])
    return open_source(write_raster(tmp_path / "in.tif", pixels))


def read_labels(path, source):
    """Read in blocks, and check that their size does not matter."""
    labels = pickle.loads(pickle.dumps(open_seamlines(path, source.profile, source)))
    bounds, result = source.profile.bounds, np.empty(source.profile.bounds.shape, np.int32)
    for rect in bounds.split_on_grid(170):
        result[rect.to_slices(bounds)] = labels.read(rect)
    assert (result == labels.read(bounds)).all()
    return result


@pytest.mark.parametrize(
    ("name", "crs"),
    [("a.geojson", "EPSG:4326"), ("a.gpkg", "EPSG:3035"), ("a.shp", "EPSG:32634"), ("a.zip", "EPSG:3857")],
)
def test_polygons_reproduce_their_labels(tmp_path, source, name, crs):
    path = write_polygons(tmp_path / "vector" / name.replace(".zip", ".shp"), trace_labels(), crs, has_z=True)
    if name == "a.zip":
        path = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "vector")
    assert (read_labels(path, source) == LABELS).all()
    assert open_seamlines(path, source.profile).read(Rect(400, 350, 600, 600)) == 1


def test_gaps_take_the_nearest_label_and_later_features_win(tmp_path, source):
    boxes = [
        shapely.box(3, 0, 250, 400),
        shapely.box(262, 0, 600, 400),
        shapely.box(100.4, 50.6, 400.6, 99.4),
    ]
    expected = np.where(ROWS < 400, COLUMNS >= 256, -1)
    expected[51:99, 100:401] = 2
    differs = read_labels(write_polygons(tmp_path / "a.gpkg", boxes), source) != expected
    differs[45:105, 250:262] = differs[360:400, 250:262] = differs[360:400, :3] = (
        False  # the ends of the gaps
    )
    assert not differs.any()


def test_sliver_beside_nodata_is_no_acquisition(tmp_path):
    pixels = make_clear_image(SIZE) * (COLUMNS < 303)
    source = open_source(write_raster(tmp_path / "in.tif", pixels, nodata=0))
    labels = read_labels(write_polygons(tmp_path / "a.gpkg", [shapely.box(0, 0, 300, SIZE)]), source)
    assert (labels[:, :303] == 0).all()


def test_thousands_of_features_keep_their_indices(tmp_path, source):
    boxes = [shapely.box(x, y, x + 10, y + 10) for y in range(0, SIZE, 10) for x in range(0, SIZE, 10)]
    labels = read_labels(write_polygons(tmp_path / "a.gpkg", boxes, "EPSG:4326"), source)
    assert (labels == ROWS // 10 * 60 + COLUMNS // 10).all()


def test_self_intersecting_polygon_covers_both_lobes(tmp_path, source):
    polygon = shapely.Polygon([(0, 0), (600, 600), (600, 0), (0, 600)])
    labels = read_labels(write_polygons(tmp_path / "a.gpkg", [polygon]), source)
    assert labels[[300, 300, 50], [50, 550, 300]].tolist() == [0, 0, -1]


def test_polygons_split_at_the_antimeridian(tmp_path):
    x, y = Transformer.from_crs(4326, 32660, always_xy=True).transform(180, 50)
    profile = {"crs": "EPSG:32660", "transform": Affine(1, 0, x - 100, 0, -1, y + 100)}
    source = open_source(write_raster(tmp_path / "in.tif", make_clear_image(200), **profile))
    boxes = shapely.to_wkb([shapely.box(0, -80, 180, 80), shapely.box(-180, -80, 0, 80)])
    pyogrio.raw.write(tmp_path / "a.gpkg", boxes, [], [], geometry_type="Polygon", crs="EPSG:4326")
    assert read_labels(tmp_path / "a.gpkg", source)[100].tolist() == [0] * 100 + [1] * 100


def test_geopackage_layer_is_selected(tmp_path, source):
    path = write_polygons(tmp_path / "a.gpkg", [shapely.LineString([(0, 0), (9, 9)])], layer="lines")
    write_polygons(path, trace_labels(), layer="seams")
    assert (read_labels(path, source) == LABELS).all()
    write_polygons(path, [shapely.box(0, 0, SIZE, SIZE)], layer="index")
    with pytest.raises(InputError, match=r"one of seams, index as a\.gpkg:LAYER"):
        open_seamlines(path, source.profile)
    result = dehaze_file(source.name, tmp_path / "out.tif", seamlines=f"{path}:seams")
    assert [entry["label"] for entry in result.details["acquisitions"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint8", [0, 7, 255]),
        ("int16", [-300, 0, 5]),
        ("uint32", [1, 20240115, 20240116]),
        ("int64", [1, 2, 3]),
        ("float64", [1, 2, 3]),
    ],
)
def test_label_raster_keeps_its_values(tmp_path, source, dtype, values):
    expected = np.array(values, dtype)[LABELS]
    assert (read_labels(write_raster(tmp_path / "labels.tif", expected[None]), source) == expected).all()


def test_paletted_labels_are_indices(tmp_path, source):
    colours = dict.fromkeys(range(3), (9, 9, 9, 255))
    path = write_raster(
        tmp_path / "labels.tif",
        LABELS[None].astype(np.uint8),
        edit=lambda dataset: dataset.write_colormap(1, colours),
    )
    assert (read_labels(path, source) == LABELS).all()


@pytest.mark.parametrize("crs", [UTM["crs"], "EPSG:4326"])
def test_label_raster_on_another_grid_is_resampled(tmp_path, source, crs):
    x, y = Transformer.from_crs(UTM["crs"], crs, always_xy=True).transform(*UTM["transform"] @ (-30.1, -30.1))
    transform = Affine.translation(x, y) @ (
        Affine.scale(1.5, -1.5) if crs == UTM["crs"] else Affine.scale(2e-5, -2e-5)
    )
    coarse = LABELS[::2, ::2].astype(np.uint8)
    path = write_raster(tmp_path / "labels.tif", coarse[None], crs=crs, transform=transform)
    expected = np.zeros((SIZE, SIZE), np.uint8)
    with rasterio.open(path) as dataset:
        reproject(
            rasterio.band(dataset, 1),
            expected,
            dst_transform=UTM["transform"],
            dst_crs=UTM["crs"],
            tolerance=0,
        )
    assert np.count_nonzero(read_labels(path, source) != expected) <= 2


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda path: write_polygons(path / "a.shp", [shapely.LineString([(0, 0), (9, 9)])]),
            "LineString has no area",
        ),
        (lambda path: write_polygons(path / "a.shp", [shapely.box(0, 0, 9, 9)], None), "has no CRS"),
        (lambda path: write_polygons(path / "a.gpkg", [shapely.box(0, 0, 9, 9)], None), "has no CRS"),
        (lambda path: write_polygons(path / "a.gpkg", [shapely.box(700, 0, 900, 9)]), "does not intersect"),
        (
            lambda path: write_raster(path / "a.tif", LABELS[None], **make_offset_profile(0, 900)),
            "does not intersect",
        ),
        (lambda path: write_raster(path / "a.tif", LABELS[None], crs="EPSG:32610"), "does not intersect"),
        (
            lambda path: write_raster(path / "a.tif", (ROWS // 8 * 75 + COLUMNS // 8)[None]),
            "continuous values",
        ),
        (lambda path: write_raster(path / "a.tif", make_clear_image(SIZE)[:1]), "continuous values"),
        (lambda path: write_raster(path / "a.tif", LABELS[None] / 2), "fractional values"),
        (lambda path: path / "missing.shp", "does not exist"),
        (lambda path: path / "missing.gpkg", "does not exist"),
    ],
)
def test_unusable_seamlines_are_refused_by_a_dry_run(tmp_path, source, write, message):
    with pytest.raises(InputError, match=message):
        dehaze_file(source.name, tmp_path / "out.tif", seamlines=write(tmp_path), dry_run=True)


def test_shapefile_sidecars_are_auxiliary_files(tmp_path):
    path = write_polygons(tmp_path / "a.shp", trace_labels())
    assert set(list_auxiliary_files(Settings(seamlines=path))) == set(map(str, tmp_path.iterdir()))


def test_polygons_apply_across_inputs(tmp_path, source):
    path, pixels = write_polygons(tmp_path / "a.gpkg", trace_labels()), read_pixels(source.name)
    sheets = [
        write_raster(tmp_path / f"{top}.tif", pixels[:, top : top + 304], **make_offset_profile(top, 0))
        for top in (0, 304)
    ]
    dehaze_file(sheets, tmp_path / "out.tif", seamlines=path, report=tmp_path / "report.json")
    (report,) = json.loads((tmp_path / "report.json").read_text())["files"]
    assert [(entry["label"], len(entry["inputs"])) for entry in report["details"]["acquisitions"]] == [
        (0, 2),
        (1, 2),
        (2, 2),
    ]


def test_protect_takes_a_shapefile(tmp_path, source):
    dehaze_file(
        source.name, tmp_path / "out.tif", protect=write_polygons(tmp_path / "a.shp", trace_labels()[2:])
    )
    is_changed = (read_pixels(tmp_path / "out.tif") != read_pixels(source.name)).any(axis=0)
    assert not is_changed[LABELS == 2].any()
    assert is_changed[500:, 350:].mean() > 0.9
