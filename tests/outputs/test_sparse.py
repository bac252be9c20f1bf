"""The cost and the size estimate of an output depend on its valid pixels, not its extent."""

import numpy as np
import pytest
import rasterio
from affine import Affine

from tests.outputs.stores import list_validation_errors, plan_export, read_public_files
from tests.rasters import make_clear_image, make_offset_profile, read_pixels, read_valid_mask, write_raster
from tsdehaze import dehaze_file
from tsdehaze.raster.mosaic import Mosaic


def write_sheets(directory, top, left, **profile):
    return [
        write_raster(directory / "a.tif", make_clear_image(256), **profile),
        write_raster(
            directory / "b.tif", make_clear_image(256, seed=1), **make_offset_profile(top, left), **profile
        ),
    ]


def list_tile_contents(output_path):
    """Pixels and masks at every level; a GeoTIFF's tags are left out."""
    if output_path.is_dir():
        return {
            name: list_tile_contents(output_path / name) if name.endswith(".tif") else content
            for name, content in read_public_files(output_path).items()
        }
    with rasterio.open(output_path) as dataset:
        levels = [{}, *({"overview_level": index} for index in range(len(dataset.overviews(1))))]
    return [
        (
            hash(read_pixels(output_path, **level).tobytes()),
            hash(read_valid_mask(output_path, **level).tobytes()),
        )
        for level in levels
    ]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.tif", {}),
        ("out.tif", {"dst_crs": "EPSG:4326"}),
        ("out", {"format": "tiles", "sheet_size": 1024}),
        ("out", {"format": "xyz", "zoom": "14-16"}),
    ],
)
def test_gap_between_sheets_is_neither_read_nor_estimated(tmp_path, monkeypatch, name, options):
    sheets, read_areas, read_block = write_sheets(tmp_path, 24_000, 24_000), [], Mosaic.read
    monkeypatch.setattr(
        Mosaic, "read", lambda self, rect: read_areas.append(rect.area) or read_block(self, rect)
    )
    size_estimate = dehaze_file(sheets, tmp_path / name, dry_run=True, **options).details
    details = dehaze_file(sheets, tmp_path / name, **options).details
    assert sum(read_areas) < 24_000**2 / 10
    assert 1 / 3 < size_estimate["expected_bytes"] / details["bytes"] < 3


@pytest.mark.parametrize(
    ("name", "profile", "options"),
    [
        ("out.tif", {}, {}),
        ("out.tif", {"nodata": 255}, {}),
        ("out.tif", {}, {"dst_crs": "EPSG:4326", "res": 1e-5, "rgb8": True}),
        ("out", {}, {"format": "tiles", "sheet_size": 512}),
        ("out", {}, {"format": "xyz"}),
    ],
)
def test_skipping_gaps_changes_no_pixel(tmp_path, monkeypatch, name, profile, options):
    sheets, results = write_sheets(tmp_path, 300, 9000, **profile), []
    for max_fraction in (0.75, 0):
        monkeypatch.setattr("tsdehaze.raster.coverage._MAX_SPARSE_FRACTION", max_fraction)
        output_path = tmp_path / str(max_fraction) / name
        output_path.parent.mkdir()
        dehaze_file(sheets, output_path, **options)
        assert list_validation_errors(output_path) == []
        results.append(list_tile_contents(output_path))
    assert results[0] == results[1]


@pytest.mark.parametrize("crs", ["EPSG:3031", "EPSG:3413"])
def test_polar_raster_is_not_oversampled_in_longitude(tmp_path, crs):
    pixels = np.full((3, 300, 300), 90, np.uint8)
    source = write_raster(
        tmp_path / "in.tif", pixels, crs=crs, transform=Affine(100, 0, -15_000, 0, -100, 15_000)
    )
    profile = plan_export(source, tmp_path / "out.tif", dst_crs="EPSG:4326").output_transform.profile
    # The circle through the corners is 1,333 input pixels long, and 212 pixels from the pole.
    assert profile.bounds.shape == pytest.approx((212, 1333), rel=0.05)
    dehaze_file(source, tmp_path / "out.tif", dst_crs="EPSG:4326", strength=0)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert (dataset.bounds.left, dataset.bounds.right) == pytest.approx((-180, 180))
    assert (read_pixels(tmp_path / "out.tif")[:, read_valid_mask(tmp_path / "out.tif")] == 90).all()
