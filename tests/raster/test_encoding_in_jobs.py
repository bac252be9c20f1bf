"""Fill values and offsets in arrays, mosaics, batches and --match references."""

import numpy as np
import pytest

from tests.raster.test_fill_values import VALID, make_filled_image
from tests.raster.test_offsets import SATELLITE_GRID, SENTINEL_NAME, make_scene
from tests.rasters import (
    compute_abs_difference,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    write_raster,
)
from tsdehaze import InputError, dehaze_array, dehaze_batch

OFFSET_TAGS = {"BOA_ADD_OFFSET": "-1000"}


@pytest.mark.parametrize("fill_value", [-9999, -1, 32767])
def test_array_fill_gives_the_result_of_nodata(fill_value):
    pixels = make_filled_image("int16", fill_value)
    assert (dehaze_array(pixels) == dehaze_array(pixels, nodata=fill_value)).all()


def test_array_with_an_undeclared_offset_is_refused():
    with pytest.raises(InputError, match="range 1000,"):
        dehaze_array(make_scene(1000), resolution=10)


def test_mosaic_preserves_the_fill_of_one_input(dehaze, tmp_path):
    sources = [
        write_raster(
            tmp_path / "a.tif", make_hazy_image(128).astype(np.int16) * 12, **make_offset_profile(0, 128)
        ),
        write_raster(tmp_path / "b.tif", make_filled_image("int16", -9999)),
    ]
    result = read_pixels(dehaze(sources))
    assert (result == read_pixels(dehaze(sources, nodata=-9999))).all()
    assert (result[..., :128][:, ~VALID] == -9999).all()


def test_dry_run_refuses_an_undeclared_offset(dehaze):
    with pytest.raises(InputError, match="--range 1000,"):
        dehaze(make_scene(1000), SATELLITE_GRID, dry_run=True)


def test_batch_resolves_the_offset_of_each_file(tmp_path):
    files = {"a": (0, {}), "b": (1000, OFFSET_TAGS), SENTINEL_NAME: (1000, {}), "undeclared": (1000, {})}
    for index, (stem, (offset, tags)) in enumerate(files.items()):
        profile = SATELLITE_GRID | make_offset_profile(0, 5000 * index, SATELLITE_GRID["transform"])
        write_raster(tmp_path / "in" / f"{stem}.tif", make_scene(offset), tags=tags, **profile)
    (failure,) = (
        result for result in dehaze_batch(tmp_path / "in", tmp_path / "out") if result.status == "failed"
    )
    assert failure.input.endswith("undeclared.tif")
    assert "--range 1000," in failure.error
    for stem in ("b", SENTINEL_NAME):
        assert (
            compute_abs_difference(
                read_pixels(tmp_path / "out" / f"{stem}.tif") - 1000.0, make_scene(0)
            ).mean()
            < 20
        )


@pytest.mark.parametrize(("image_offset", "reference_offset"), [(0, 1000), (1000, 0), (1000, 1000)])
def test_match_accounts_for_both_offsets(dehaze, tmp_path, image_offset, reference_offset):
    def match_scenes(image_offset, reference_offset):
        image, reference = (
            write_raster(
                tmp_path / f"{factor}_{offset}.tif",
                make_scene(offset + 200, factor),  # no shadow is dark enough to count as collar
                tags=OFFSET_TAGS if offset else {},
                **SATELLITE_GRID,
            )
            for offset, factor in ((image_offset, 7), (reference_offset, 8))
        )
        return read_pixels(dehaze(image, match=reference)) - float(image_offset)

    assert compute_abs_difference(match_scenes(image_offset, reference_offset), match_scenes(0, 0)).max() <= 1


def test_match_refuses_a_reference_with_an_undeclared_offset(dehaze, tmp_path):
    reference = write_raster(tmp_path / "reference.tif", make_scene(1000), **SATELLITE_GRID)
    with pytest.raises(InputError, match="--match reference"):
        dehaze(make_scene(0), SATELLITE_GRID, match=reference)
