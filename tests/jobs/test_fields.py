"""Saved fields, protected areas and matching to a base layer."""

import json

import cv2
import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.warp import transform_geom

from tests.rasters import (
    UTM,
    add_haze,
    compute_abs_difference,
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    write_raster,
)
from tsdehaze import InputError, dehaze_file
from tsdehaze.dehaze.correction.protection import FEATHER_WIDTH
from tsdehaze.nets.model import Model


@pytest.mark.parametrize(
    "profile", [make_offset_profile(3, 13), {"crs": None, "transform": None}], ids=["georeferenced", "plain"]
)
def test_a_saved_field_gives_the_same_pixels_without_the_network(dehaze, tmp_path, monkeypatch, profile):
    hazy, field = make_hazy_image(500, 2300), tmp_path / "field.tif"
    full, half = (
        read_pixels(dehaze(hazy, profile)),
        read_pixels(dehaze(hazy, profile, strength=0.5, save_field=field)),
    )
    monkeypatch.delattr(Model, "__call__")
    assert (read_pixels(dehaze(hazy, profile, field=field)) == full).all()
    assert (read_pixels(dehaze(hazy, profile, field=field, strength=0.5)) == half).all()


def test_saved_field_is_aligned_and_follows_documented_formula(dehaze, tmp_path):
    hazy = make_hazy_image(300)
    result = read_pixels(dehaze(hazy, make_offset_profile(3, 13), save_field=tmp_path / "field.tif"))
    with rasterio.open(tmp_path / "field.tif") as field:
        assert field.descriptions[2:4] == ("offset blue", "gain red")
        values = next(field.sample([make_offset_profile(3, 13)["transform"] @ (103.5, 201.5)]))
    assert np.abs(values[3:6] * hazy[:, 201, 103] + 255 * values[:3] - result[:, 201, 103]).max() < 1.5


def test_mismatched_or_newer_field_is_refused(dehaze, hazy_file, tmp_path):
    dehaze(hazy_file, save_field=(field := tmp_path / "field.tif"))
    for pixels, profile in (
        (make_hazy_image(600, 701), {}),
        (make_hazy_image(600, 700), make_offset_profile(0, 800)),
    ):
        with pytest.raises(InputError, match="another size or position"):
            dehaze(pixels, profile, field=field)
    with pytest.raises(InputError, match="not a haze field"):
        dehaze(hazy_file, field=hazy_file)
    later = write_raster(
        tmp_path / "later.tif", read_pixels(field), tags={"TSDEHAZE_FIELD": '{"version": 99}'}
    )
    with pytest.raises(InputError, match="upgrade"):
        dehaze(hazy_file, field=later)


AREA = slice(200, 300), slice(2000, 2100)  # across the edge of a region


def make_polygon(crs):
    ring = [
        UTM["transform"] @ corner
        for corner in ((2000, 200), (2100, 200), (2100, 300), (2000, 300), (2000, 200))
    ]
    return transform_geom(UTM["crs"], crs, {"type": "Polygon", "coordinates": [ring]})


def write_mask(mask_type, directory):
    if mask_type.startswith("EPSG"):
        document = {
            "type": "FeatureCollection",
            "features": [{"type": "Feature", "geometry": make_polygon(mask_type)}],
        }
        if mask_type != "EPSG:4326":
            document["crs"] = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
        (directory / "mask.geojson").write_text(json.dumps(document), encoding="utf-8-sig")
        return directory / "mask.geojson"
    if mask_type == "png":
        mask = np.zeros((1, 500, 2400), np.uint8)
        mask[0][AREA] = 1
        return write_raster(directory / "mask.png", mask, driver="PNG", crs=None, transform=None)
    factor = {"inset": 1, "coarse": 10}[mask_type]
    transform = make_offset_profile(200, 2000)["transform"] @ Affine.scale(factor)
    return write_raster(
        directory / "mask.tif", np.ones((1, 100 // factor, 100 // factor), np.uint8), transform=transform
    )


@pytest.mark.parametrize("mask_type", ["EPSG:4326", "EPSG:32633", "png", "inset", "coarse"])
def test_protected_area_is_unchanged_and_feathered(dehaze, tmp_path, mask_type):
    hazy = make_hazy_image(500, 2400)
    unprotected, result = (
        read_pixels(dehaze(hazy)),
        read_pixels(dehaze(hazy, protect=write_mask(mask_type, tmp_path))),
    )
    assert (result[:, *AREA] == hazy[:, *AREA]).all()
    assert (result[:, :, : 1998 - FEATHER_WIDTH] == unprotected[:, :, : 1998 - FEATHER_WIDTH]).all()
    fraction = compute_abs_difference(result, hazy)[:, 200:300].mean((0, 1)) / compute_abs_difference(
        unprotected, hazy
    )[:, 200:300].mean((0, 1))
    assert np.abs(np.diff(fraction)).max() < 0.04


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be used"),
        ("[]", "cannot be used"),
        ('{"type": "Point", "coordinates": [1, 2]}', "Point has no area"),
        ('{"type": "FeatureCollection", "features": []}', "no polygon"),
        (json.dumps(make_polygon("EPSG:32633")), "latitudes past 90"),
    ],
)
def test_geojson_that_would_protect_nothing_is_refused(dehaze, hazy_file, tmp_path, text, message):
    (tmp_path / "mask.json").write_text(text)
    with pytest.raises(InputError, match=message):
        dehaze(hazy_file, protect=tmp_path / "mask.json")


def write_reference(path, image, **profile):
    coarse = cv2.resize(image.transpose(1, 2, 0), None, fx=1 / 20, fy=1 / 20, interpolation=cv2.INTER_AREA)
    return write_raster(
        path, coarse.transpose(2, 0, 1), **{"transform": UTM["transform"] @ Affine.scale(20), **profile}
    )


def test_match_follows_reference_and_rejects_outliers(dehaze, tmp_path):
    clear = make_clear_image(1600)
    tint = np.array([1.15, 0.95, 0.75])[:, None, None] * np.linspace(0.9, 1.05, 1600)
    target = (clear * tint).clip(0, 255).astype(np.uint8)
    cloudy = target.copy()
    cloudy[:, 200:700, 300:900], cloudy[:, 1100:1400, 1000:1300] = 245, np.array([20, 40, 90])[:, None, None]
    unmatched, matched, matched_to_cloudy = (
        read_pixels(dehaze(add_haze(clear), match=reference))
        for reference in (
            None,
            write_reference(tmp_path / "base.tif", target),
            write_reference(tmp_path / "cloudy.tif", cloudy),
        )
    )

    def compute_block_mean_error(first, second):
        return np.abs((first.astype(float) - second).reshape(3, 8, 200, 8, 200).mean(axis=(2, 4))).max()

    assert compute_block_mean_error(matched, target) < 6 < 15 < compute_block_mean_error(unmatched, target)
    assert compute_block_mean_error(matched_to_cloudy, matched) < 3


def test_disjoint_reference_is_refused(dehaze, hazy_file, tmp_path):
    with pytest.raises(InputError, match="no valid pixel over the image"):
        dehaze(
            hazy_file,
            match=write_reference(
                tmp_path / "base.tif", make_clear_image(400), **make_offset_profile(90_000, 0)
            ),
        )


def test_reflectance_is_matched_in_input_units(dehaze, tmp_path):
    clear = make_clear_image(800) * np.float32(6) + np.random.default_rng(0).uniform(
        0, 6, (3, 800, 800)
    ).astype(np.float32)
    beside_snow = np.concatenate([clear, np.full((3, 800, 1600), 8000, np.float32)], axis=2).astype(np.uint16)
    result = read_pixels(
        dehaze(
            (0.7 * clear + 500).astype(np.uint16), match=write_reference(tmp_path / "base.tif", beside_snow)
        )
    )
    assert result.mean(axis=(1, 2)) == pytest.approx(clear.mean(axis=(1, 2)), rel=0.04)


def test_collar_or_grey_reference_preserves_colour(dehaze, tmp_path):
    clear = make_clear_image(800)
    collared, grey = (
        clear * (np.arange(800) < 260),
        clear.mean(axis=0, keepdims=True).astype(np.uint8).repeat(3, 0),
    )
    grey_layer = write_raster(
        tmp_path / "grey.tif",
        read_pixels(write_reference(tmp_path / "rgb.tif", grey))[:1],
        transform=UTM["transform"] @ Affine.scale(20),
    )
    for reference in (write_reference(tmp_path / "collar.tif", collared), grey_layer):
        result = read_pixels(dehaze(add_haze(clear), match=reference))
        assert result.mean(axis=(1, 2)) == pytest.approx(clear.mean(axis=(1, 2)), rel=0.08)


def test_a_darker_base_layer_leaves_no_white_speckle(dehaze, tmp_path):
    clear = make_clear_image(800)
    clear[:, 100:200, 100:200] = np.random.default_rng(0).integers(249, 254, (100, 100))
    result = read_pixels(
        dehaze(clear, match=write_reference(tmp_path / "base.tif", (0.6 * clear).astype(np.uint8)))
    )
    assert np.ptp(result[:, 100:200, 100:200]) < 25


def test_paletted_mask_uses_indices(dehaze, tmp_path):
    hazy, mask = make_hazy_image(300), np.zeros((1, 300, 300), np.uint8)
    mask[0, :50] = 1
    colours = {0: (255, 255, 255, 255), 1: (0, 0, 0, 255)}
    path = write_raster(tmp_path / "mask.tif", mask, edit=lambda dataset: dataset.write_colormap(1, colours))
    changed = (read_pixels(dehaze(hazy, protect=path)) != hazy).any(axis=(0, 2))
    assert (changed[:50].any(), changed[100:].all()) == (False, True)


def test_polygon_beyond_crs_domain_protects(hazy_file, tmp_path):
    def run_protected(west, south, east, north):
        ring = [(west, south), (east, south), (east, north), (west, north), (west, south)]
        (tmp_path / "mask.json").write_text(json.dumps({"type": "Polygon", "coordinates": [ring, []]}))
        return dehaze_file(hazy_file, tmp_path / "out.tif", protect=tmp_path / "mask.json", overwrite=True)

    assert not run_protected(-90, 0, 120, 80).warnings
    assert (read_pixels(tmp_path / "out.tif") == read_pixels(hazy_file)).all()
