"""Flat fill: when it is refused, and that later imagery replaces it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.outputs.stores import (
    BLUE,
    GREY_CDB,
    RED,
    export,
    find_web_tiles,
    list_validation_errors,
    make_wgs84_georeference,
    plan_export,
    read_files,
    read_rgba,
    write_constant_raster,
)
from tests.outputs.test_simulators import get_cdb_tile_path, read_image, write_square
from tests.rasters import compute_abs_difference, write_raster
from tsdehaze.core.errors import OptionError
from tsdehaze.outputs.codecs import fill_mask
from tsdehaze.outputs.codecs import tiles as codecs

JPEG_TILES = {"format": "xyz", "grid": "geodetic", "tile_format": "jpeg", "tile_size": 64}
GREEN = (30, 160, 60)


def write_strip(path, fraction):
    """The western `fraction` of the geodetic tile 2/4/1."""
    shape = 64, round(64 * fraction)
    return write_constant_raster(path, RED, shape, **make_wgs84_georeference(0, 0, 45 * fraction, 45, shape))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out", JPEG_TILES),
        ("out.mbtiles", {"tile_format": "jpeg"}),
        ("out", {"format": "cdb"}),
        ("out", {"format": "ortho4xp"}),
    ],
)
def test_mostly_grey_output_is_refused_while_planning(tmp_path, name, options):
    source = write_square(tmp_path / "in.tif", RED, 0.4, 0.4, 0.0001, 2)
    with pytest.raises(OptionError, match=r"100% .* flat grey.*--background"):
        plan_export(source, tmp_path / name, **options)
    plan_export(source, tmp_path / name, background="grey", **options)
    assert list(tmp_path.iterdir()) == [source]


def test_limit_is_a_quarter(tmp_path):
    report = export(write_strip(tmp_path / "a.tif", 0.75), tmp_path / "a", **JPEG_TILES)
    assert report["flat_fill_share"] == 0.25
    assert compute_abs_difference(read_rgba(tmp_path / "a/2/4/1.jpg")[:, -8:, :3], 128).max() < 4
    with pytest.raises(OptionError, match="31% of the finest level"):
        export(write_strip(tmp_path / "b.tif", 11 / 16), tmp_path / "b", **JPEG_TILES)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_nodata_counts_before_any_tile_is_written(tmp_path, monkeypatch, is_sampled):
    if is_sampled:
        monkeypatch.setattr("tsdehaze.outputs.pyramid.flat_fill._SAMPLE_PIXELS", 0)
    pixels = np.full((3, 512, 512), 200, np.uint8)
    pixels[:, :, np.arange(512) % 64 >= 32] = 0
    georeference = make_wgs84_georeference(0, 0, 45, 45, (512, 512))
    source = write_raster(tmp_path / "in.tif", pixels, nodata=0, **georeference)
    with pytest.raises(OptionError, match="50% of the finest level"):
        export(source, tmp_path / "out", merge=True, **JPEG_TILES)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("small_cdb_tiles")
def test_stored_imagery_or_colour_needs_no_background(tmp_path):
    inset = write_square(tmp_path / "inset.tif", RED, 0, 0, 0.125, 64)
    export(write_square(tmp_path / "base.tif", BLUE, 0, 0, 1, 64), tmp_path / "base", format="cdb")
    assert export(inset, tmp_path / "base", format="cdb")["flat_fill_share"] == 0
    with pytest.raises(OptionError, match="flat grey"):  # another geocell
        plan_export(write_square(tmp_path / "far.tif", RED, 2, 0, 0.125, 64), tmp_path / "base", format="cdb")
    export(tmp_path / "far.tif", tmp_path / "colour", format="cdb", background=GREEN)
    export(inset, tmp_path / "colour", format="cdb")
    assert (read_image(get_cdb_tile_path(tmp_path / "colour", "L02"))[0, -1] == GREEN).all()


@pytest.mark.usefixtures("small_cdb_tiles")
@pytest.mark.parametrize("quality", [100, 85])
def test_cdb_fill_is_replaced_by_a_later_base(tmp_path, quality):
    out, tolerance = tmp_path / "out", 0 if quality == 100 else 12
    export(write_square(tmp_path / "inset.tif", RED, 0, 0, 0.125, 64), out, quality=quality, **GREY_CDB)
    report = export(
        write_square(tmp_path / "base.tif", BLUE, 0, 0, 1, 64), out, format="cdb", quality=quality
    )
    assert report["finer_kept"] == 1
    for lod, inset_size in (("L02", 64), ("L01", 32), ("L00", 16)):
        expected = np.full((128, 128, 3), BLUE, np.uint8)
        expected[-inset_size:, :inset_size] = RED
        difference = compute_abs_difference(read_image(get_cdb_tile_path(out, lod)), expected)
        assert np.percentile(difference, 99 if tolerance else 100) <= tolerance
    assert list_validation_errors(out) == []


@pytest.mark.usefixtures("small_cdb_tiles")
def test_fill_is_not_counted_as_finer_imagery(tmp_path):
    out = tmp_path / "out"
    export(write_square(tmp_path / "inset.tif", RED, 0, 0, 0.125, 64), out, **GREY_CDB)
    report = export(write_square(tmp_path / "base.tif", BLUE, 0.5, 0.5, 0.5, 32), out, format="cdb")
    assert "finer_kept" not in report
    pixels = read_image(get_cdb_tile_path(out, "L00"))
    assert pixels[[0, 0, -1], [-1, 0, 0]].tolist() == [list(BLUE), [128] * 3, list(RED)]


@pytest.mark.parametrize(("tile_format", "background"), [("png", None), ("webp", None), ("jpeg", "grey")])
def test_later_base_shows_around_finer_web_tiles(tmp_path, tile_format, background):
    out, options = tmp_path / "out", JPEG_TILES | {"tile_format": tile_format, "merge": True}
    export(write_strip(tmp_path / "inset.tif", 0.5), out, background=background, **options)
    georeference = make_wgs84_georeference(0, -90, 180, 90, (64, 64))
    base = write_constant_raster(tmp_path / "base.tif", BLUE, (64, 64), **georeference)
    export(base, out, **options)
    image = read_rgba(find_web_tiles(out)[2, 4, 1])
    assert compute_abs_difference(image[:, :28], (*RED, 255)).max() < 8
    assert compute_abs_difference(image[:, 36:], (*BLUE, 255)).max() < 8
    finest_files = read_files(out / "2")
    export(base, out, **options)
    assert read_files(out / "2") == finest_files


@given(st.integers(0, 2**32 - 1), st.tuples(*[st.integers(0, 255)] * 3))
def test_flattening_is_stable(seed, colour):
    image = np.random.default_rng(seed).integers(0, 256, (16, 16, 4), np.uint8)
    flattened, payload = fill_mask.flatten_image(image, colour)
    restored = fill_mask.restore_alpha(flattened, payload)
    assert np.array_equal(restored[..., 3], image[..., 3])
    assert compute_abs_difference(fill_mask.flatten_image(restored, colour)[0], flattened).max() <= 1


def test_fill_mask_larger_than_a_jpeg_segment(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (512, 512, 4), np.uint8)
    flattened, payload = fill_mask.flatten_image(image, fill_mask.GREY)
    plain = codecs.encode_jpeg(flattened, 90)
    (tmp_path / "plain.jpg").write_bytes(plain)
    (tmp_path / "masked.jpg").write_bytes(data := fill_mask.embed_payload(plain, payload))
    assert codecs.is_signed(data)
    assert np.array_equal(codecs.decode_image(data, (512, 512))[..., 3], image[..., 3])
    assert np.array_equal(read_rgba(tmp_path / "masked.jpg"), read_rgba(tmp_path / "plain.jpg"))
