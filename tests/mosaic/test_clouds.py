"""--composite clearest and --cloud-mask."""

import cv2
import numpy as np
import pytest

from tests.mosaic.scenes import SIZE, compute_max_bias, make_scene, simulate_date
from tests.rasters import compute_abs_difference, read_pixels, write_raster
from tsdehaze import OptionError, dehaze_file

CLEAR = make_scene()


def make_disc(row, column, radius=70):
    return cv2.GaussianBlur(
        cv2.circle(np.zeros((SIZE, SIZE), np.float32), (column, row), radius, 1, -1), (0, 0), 5
    )


def add_cloud(image, cloud, shadow=0):
    return (image * (1 - 0.55 * shadow) * (1 - cloud) + 243 * cloud).round().astype(np.uint8)


def test_the_clearest_date_shows_whatever_its_position(tmp_path, dehaze):
    clear = CLEAR.copy()
    clear[:, 100:110, 100:110] = 30  # exists on the clear date only
    paths = [
        write_raster(tmp_path / "a.tif", clear),
        write_raster(tmp_path / "b.tif", simulate_date(CLEAR, 1)),
    ]
    for order in (paths, paths[::-1]):
        assert compute_abs_difference(read_pixels(dehaze(order, composite="clearest")), clear).max() <= 6


@pytest.mark.parametrize("cloudy_date", [0, 1])
@pytest.mark.parametrize(
    "clear", [CLEAR, (255 * (CLEAR / 255) ** 0.5).astype(np.uint8)], ids=["dark", "bright"]
)
def test_cloud_and_shadow_are_filled_from_another_date(tmp_path, cloudy_date, clear):
    images = [simulate_date(clear, index) for index in range(2)]
    images[cloudy_date] = add_cloud(images[cloudy_date], make_disc(250, 250), make_disc(480, 480))
    paths = [write_raster(tmp_path / f"{index}.tif", image) for index, image in enumerate(images)]
    result = dehaze_file(paths, tmp_path / "out.tif", composite="clearest")
    assert compute_max_bias(read_pixels(tmp_path / "out.tif"), clear) < 12
    assert result.details["unfilled_cloud_fraction"] == 0


@pytest.mark.parametrize("uses_mask", [False, True])
def test_cloud_on_every_date_is_reported_and_stays_valid(tmp_path, uses_mask):
    cloud = make_disc(300, 300, 150)
    paths = [
        write_raster(tmp_path / f"{index}.tif", add_cloud(simulate_date(CLEAR, index), cloud))
        for index in range(2)
    ]
    mask = write_raster(tmp_path / "mask.tif", (cloud > 0.5).astype(np.uint8)[None])
    options = {"cloud_mask": [mask, mask]} if uses_mask else {"composite": "clearest"}
    result = dehaze_file(paths, tmp_path / "out.tif", **options)
    assert result.details["unfilled_cloud_fraction"] == pytest.approx(cloud.mean(), abs=0.025)
    assert read_pixels(tmp_path / "out.tif")[:, cloud > 0.99].min() > 200


def test_a_mask_fills_the_top_input_from_the_one_below(tmp_path, dehaze):
    cloud = make_disc(250, 250)
    paths = [
        write_raster(tmp_path / "a.tif", CLEAR),
        write_raster(tmp_path / "b.tif", add_cloud(simulate_date(CLEAR, 2), cloud)),
    ]
    mask = write_raster(tmp_path / "mask.tif", (cloud > 0.01).astype(np.uint8)[None])
    assert compute_max_bias(read_pixels(dehaze(paths, cloud_mask=["none", mask])), CLEAR) < 6
    with pytest.raises(OptionError, match="once for each"):
        dehaze(paths, cloud_mask=mask)
