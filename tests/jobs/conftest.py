from itertools import count

import pytest

from tests.rasters import make_hazy_image, write_raster
from tsdehaze import dehaze_file


@pytest.fixture
def hazy_file(tmp_path):
    return write_raster(tmp_path / "hazy.tif", make_hazy_image(600, 700))


@pytest.fixture
def dehaze(tmp_path):
    """Return a function that dehazes files, or pixels written with `profile`, and returns the output path."""
    indices = count()

    def run_dehaze(source, profile=None, **options):
        index = next(indices)
        if hasattr(source, "shape"):
            source = write_raster(tmp_path / f"in{index}.tif", source, **(profile or {}))
        dehaze_file(source, tmp_path / f"out{index}.tif", **options)
        return tmp_path / f"out{index}.tif"

    return run_dehaze
