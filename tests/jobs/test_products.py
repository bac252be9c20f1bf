"""Products in `run`, `batch` and `inspect`."""

import shutil

import numpy as np
import pytest

from tests.products import (
    make_reflectance,
    write_dimap,
    write_landsat,
    write_maxar,
    write_planet,
    write_sentinel2,
)
from tests.rasters import read_pixels, read_valid_mask
from tsdehaze import dehaze_batch, dehaze_file, inspect_file, validate
from tsdehaze.raster.grade import LUMA_WEIGHTS

CLEAR = make_reflectance(192)
HAZY = CLEAR * 0.75 + np.reshape([0.04, 0.055, 0.08], (3, 1, 1))


def add_cloud(reflectance, index):
    cloudy, flags = reflectance.copy(), np.zeros(reflectance.shape[1:], bool)
    cloudy[:, *index], flags[index] = 0.7, True
    return cloudy, flags


@pytest.mark.parametrize("build", [write_sentinel2, write_landsat, write_planet, write_dimap, write_maxar])
def test_download_becomes_a_valid_cdb(build, tmp_path):
    directory = build(tmp_path, HAZY[:, :96, :96])
    archive = shutil.make_archive(str(directory), "zip", directory)
    result = dehaze_file(archive, tmp_path / "cdb", format="cdb", zoom=-2, background="grey")
    assert result.haze > 0.1
    assert validate(tmp_path / "cdb").ok


def test_picture_is_natural_and_bright_ground_is_not_clipped(tmp_path):
    reflectance = CLEAR.copy()
    reflectance[:, :20, :20] = np.linspace(0.3, 0.9, 20)
    dehaze_file(write_sentinel2(tmp_path, reflectance), tmp_path / "out.tif", rgb8=True)
    colour = read_pixels(tmp_path / "out.tif")[:3]
    assert 70 <= np.median(np.tensordot(LUMA_WEIGHTS, colour, 1)) <= 140
    assert colour.max() < 255
    assert (np.diff(colour[0, 5, :20].astype(int)) > 0).all()


def test_all_dates_get_the_same_curve(tmp_path):
    colours = []
    for day, reflectance in enumerate((CLEAR.copy(), HAZY * 2), 1):
        reflectance[:, 0, 0] = 0.1
        product = write_sentinel2(tmp_path, reflectance, day=day, offset=1000 * (day - 1))
        dehaze_file(product, tmp_path / f"{day}.tif", rgb8=True, strength=0)
        colours.append(read_pixels(tmp_path / f"{day}.tif")[:3, 0, 0].tolist())
    assert colours[0] == colours[1]


def test_output_named_after_its_product_is_read_without_the_offset(tmp_path):
    product = write_sentinel2(tmp_path, CLEAR + 0.15)
    dehaze_file(product, product.with_suffix(".tif"), strength=0)
    assert inspect_file(product.with_suffix(".tif")).range[0] == 0


def test_cloud_does_not_affect_the_ground_and_leaves_no_hole(tmp_path):
    results = []
    for day, brightness in enumerate((1, 1.3), 1):
        cloudy, flags = add_cloud(HAZY, np.s_[48:144, 48:144])
        cloudy[:, flags] *= brightness
        dehaze_file(write_sentinel2(tmp_path, cloudy, flags, day=day), tmp_path / f"{day}.tif")
        assert read_valid_mask(tmp_path / f"{day}.tif").all()
        results.append(read_pixels(tmp_path / f"{day}.tif"))
    assert (results[0] == results[1])[:, ~flags].all()
    assert np.abs(results[0] / 1e4 - CLEAR)[:, ~flags].mean() < np.abs(HAZY - CLEAR).mean() / 2


def test_haze_that_the_provider_flags_as_cloud_is_corrected(tmp_path):
    for day, flags in enumerate((np.zeros((192, 192), bool), np.ones((192, 192), bool)), 1):
        dehaze_file(write_sentinel2(tmp_path, HAZY, flags, day=day), tmp_path / f"{day}.tif")
    assert (read_pixels(tmp_path / "1.tif") == read_pixels(tmp_path / "2.tif")).all()


def test_fully_clouded_product_is_written_unchanged(tmp_path):
    dehaze_file(write_landsat(tmp_path, *add_cloud(CLEAR, np.s_[:, :])), tmp_path / "out.tif")
    assert (read_pixels(tmp_path / "out.tif") == 7000).all()


@pytest.mark.parametrize("composite", ["last", "clearest"])
def test_cloud_is_filled_from_another_date_where_that_is_clear(composite, tmp_path):
    write_sentinel2(tmp_path / "dates", *add_cloud(CLEAR, np.s_[:96, :96]), day=1)
    write_sentinel2(tmp_path / "dates", *add_cloud(CLEAR, np.s_[48:144, 48:144]), day=2, offset=0)
    result = dehaze_file(tmp_path / "dates", tmp_path / "out.tif", composite=composite)
    is_cloud = read_pixels(tmp_path / "out.tif").min(axis=0) > 3000
    assert read_valid_mask(tmp_path / "out.tif").all()
    assert is_cloud[48:96, 48:96].all()
    assert is_cloud.sum() == 48 * 48
    assert result.details["unfilled_cloud_fraction"] == pytest.approx(1 / 16, abs=0.04)


def test_batch_writes_one_output_per_product_and_skips_them_on_a_rerun(tmp_path):
    archive, small = tmp_path / "archive", HAZY[:, :64, :64]
    safe, landsat = write_sentinel2(archive, small), write_landsat(archive / "landsat", small)
    shutil.make_archive(str(safe), "zip", archive, safe.name)  # the download, beside its extracted copy
    shutil.make_archive(str(landsat), "tar", landsat)
    shutil.rmtree(landsat)
    for build in (write_planet, write_dimap, write_maxar):
        build(archive, small)
    (archive / "truncated.zip").write_bytes(b"PK\x03\x04")
    for status in ("done", "skipped"):
        results = dehaze_batch(archive, tmp_path / "out", balance=False)
        assert sorted(result.status for result in results) == sorted(["failed", *[status] * 5])
    assert {path.relative_to(tmp_path / "out").as_posix() for path in (tmp_path / "out").rglob("*.tif")} == {
        f"{safe.stem}.tif",
        f"landsat/{landsat.name}.tif",
        "PSScene/20230405_091500_12_2475_3B_AnalyticMS_SR_clip.tif",
        "PHR_ORDER/IMG_PHR1A_MS_001/PHR1A_MS_202304051000000_ORT_1.tif",
        "012345678010_01_P001_MUL/23APR05100000-M2AS-012345678010_01_P001.tif",
    }


def test_batch_excludes_cloud_as_run_does(tmp_path):
    product = write_landsat(tmp_path / "archive", *add_cloud(HAZY, np.s_[48:144, 48:144]))
    expected = dehaze_file(product, tmp_path / "run.tif")
    (result,) = dehaze_batch(tmp_path / "archive", tmp_path / "out")
    assert result.haze == pytest.approx(expected.haze, abs=0.01)
    assert np.abs(read_pixels(result.output) / read_pixels(expected.output) - 1).mean() < 0.02


def test_batch_fills_cloud_in_a_store_from_an_earlier_date(tmp_path):
    write_sentinel2(tmp_path / "dates", CLEAR, day=1)
    write_sentinel2(tmp_path / "dates", *add_cloud(CLEAR, np.s_[48:144, 48:144]), day=2)
    results = dehaze_batch(tmp_path / "dates", tmp_path / "out", format="xyz", zoom=13)
    assert [result.status for result in results] == ["done", "done"]
    assert max(read_pixels(path)[:3].max() for path in (tmp_path / "out").glob("13/*/*.png")) < 220


def test_inspect_takes_band_files_as_one_image(tmp_path, cli):
    output = cli("inspect", *write_landsat(tmp_path, HAZY).glob("*_B?.TIF")).output
    assert output.count("Landsat 8 Level 2") == 1


@pytest.mark.parametrize("name", ["landsat8_c2_l2", "landsat5_l1"])
def test_real_landsat_delivery_becomes_a_valid_cdb(name, sample_data, tmp_path):
    dehaze_file(sample_data / "products" / name, tmp_path / "cdb", format="cdb", zoom=-2, background="grey")
    assert validate(tmp_path / "cdb").ok
