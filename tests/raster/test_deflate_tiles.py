import numpy as np
import pytest
import rasterio

from tests.rasters import make_clear_image, read_pixels, write_raster
from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.io.deflate_tiles import read_deflate_tiles
from tsdehaze.raster.io.source import open_source

TILES = {"tiled": True, "blockxsize": 48, "blockysize": 32, "compress": "deflate"}
WINDOW = Rect(7, 50, 100, 130)


@pytest.mark.parametrize(
    ("count", "profile", "uses_fast_path"),
    [
        (3, {}, True),
        (3, {"predictor": 2, "endianness": "big"}, True),
        (5, {"predictor": 2, "bigtiff": "yes"}, True),
        (1, {"predictor": 2}, True),
        (1, {"photometric": "miniswhite"}, True),
        (1, {"nbits": 7}, False),
        (3, {"interleave": "band"}, False),
        (3, {"nbits": 7}, False),
        (3, {"sparse_ok": True}, False),
        (4, {"photometric": "cmyk"}, False),
        (3, {"compress": "lerc_deflate"}, False),
    ],
)
def test_pixels_match_gdal(tmp_path, count, profile, uses_fast_path):
    pixels = np.resize(make_clear_image(100, 130) // 2, (count, 100, 130))
    pixels[:, :32] = 0
    path = write_raster(tmp_path / "in.tif", pixels, **TILES | profile)
    source = open_source(path, is_imagery=False)  # min-is-white values stay as stored
    assert (source.read(WINDOW).pixels == read_pixels(path)[:, 7:, 50:].transpose(1, 2, 0)).all()
    with rasterio.open(path) as dataset:
        assert (
            read_deflate_tiles(dataset, WINDOW, np.empty((*WINDOW.shape, dataset.count), np.uint8))
            == uses_fast_path
        )


def test_damaged_tile_raises_input_error(tmp_path):
    path = write_raster(tmp_path / "in.tif", make_clear_image(100, 130), **TILES)
    with rasterio.open(path) as dataset:
        offset = int(dataset.get_tag_item("BLOCK_OFFSET_1_1", "TIFF", 1))
    with path.open("r+b") as file:
        file.seek(offset + 200)
        file.write(bytes(50))
    with pytest.raises(InputError, match="cannot be read"):
        open_source(path).read(WINDOW)
