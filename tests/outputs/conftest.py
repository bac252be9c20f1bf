import pytest

from tsdehaze.outputs.formats.cdb import Scheme as CdbScheme


@pytest.fixture
def small_cdb_tiles(monkeypatch):
    monkeypatch.setitem(CdbScheme.defaults, "tile_size", 128)
    monkeypatch.setattr(CdbScheme, "level_range", (-7, 23))
