"""Reruns of a batch that writes one store."""

import numpy as np
import pytest
from affine import Affine

from tests.rasters import UTM, make_offset_profile, read_pixels, write_raster
from tsdehaze import dehaze_batch, validate


def make_constant_image(value, size=200):
    return np.full((3, size, size), value, np.uint8)


def run_batch(directory, out="tiles.mbtiles", **options):
    return [
        result.status for result in dehaze_batch(directory / "in", directory / out, strength=0, **options)
    ]


def test_coarse_imagery_is_merged_first_regardless_of_name(tmp_path):
    write_raster(tmp_path / "in/airport.tif", make_constant_image(200), **make_offset_profile(400, 400))
    write_raster(
        tmp_path / "in/base.tif", make_constant_image(60, 128), transform=UTM["transform"] @ Affine.scale(8)
    )
    run_batch(tmp_path, "xyz", format="xyz")
    for level in ("15", "18"):
        assert max(read_pixels(tile)[0].max() for tile in (tmp_path / "xyz" / level).glob("*/*.png")) == 200


def test_rewritten_sheet_stays_beneath_later_sheet(tmp_path):
    for name, value, left in (("2019", 60, 0), ("2024", 200, 20), ("far", 200, 1000)):
        write_raster(tmp_path / f"in/{name}.tif", make_constant_image(value), **make_offset_profile(0, left))
    run_batch(tmp_path)
    write_raster(tmp_path / "in/2019.tif", make_constant_image(70))
    assert run_batch(tmp_path) == ["done", "done", "skipped"]
    top_band = read_pixels(tmp_path / "tiles.mbtiles")[0]
    assert (top_band == 200).sum() > 10 * (top_band == 70).sum() > 0


def test_shards_rewrite_deleted_store(tmp_path):
    for left in (0, 1000):
        write_raster(tmp_path / f"in/{left}.tif", make_constant_image(99), **make_offset_profile(0, left))
    for _ in range(2):
        assert [run_batch(tmp_path, shard=(index, 2)) for index in (1, 2)] == [["done"], ["done"]]
        (tmp_path / "tiles.mbtiles").unlink()


def test_changed_merge_options_are_refused(tmp_path):
    write_raster(tmp_path / "in/a.tif", make_constant_image(99))
    assert (run_batch(tmp_path), run_batch(tmp_path, nodata=0)) == (["done"], ["failed"])


def test_store_validates_after_larger_batch_covers_interrupted_one(tmp_path):
    def interrupt(progress):
        if progress.stage == "tiles" and progress.done:
            raise KeyboardInterrupt

    write_raster(tmp_path / "in/a.tif", make_constant_image(99))
    with pytest.raises(KeyboardInterrupt):
        run_batch(tmp_path, "xyz", format="xyz", progress=interrupt)
    assert validate(tmp_path / "xyz").faults
    write_raster(tmp_path / "in/b.tif", make_constant_image(99), **make_offset_profile(0, 200))
    assert run_batch(tmp_path, "xyz", format="xyz") == ["done", "done"]
    assert not validate(tmp_path / "xyz").faults
