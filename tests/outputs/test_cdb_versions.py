"""Chained CDB Versions, and monthly and quarterly imagery."""

import pytest

from tests.outputs.stores import BLUE, RED, export, list_validation_errors, plan_export, read_files
from tests.outputs.test_simulators import get_cdb_tile_path, read_image, write_foreign_tile, write_square
from tsdehaze import validate
from tsdehaze.core.errors import OptionError, OutputError

pytestmark = pytest.mark.usefixtures("small_cdb_tiles")
GREEN = (30, 160, 60)


def create_version(root, predecessor):
    (root / "Metadata").mkdir(parents=True, exist_ok=True)
    (root / "Metadata/Version.xml").write_text(
        '<Version xmlns="http://www.opengis.net/cdb/1.2/Version">'
        f'<PreviousIncrementalRootDirectory name="{predecessor}"/></Version>',
        encoding="utf-8-sig",
    )
    return root


def select_component(path, selectors):
    return path.with_name(path.name.replace("S001_T001", selectors))


@pytest.fixture
def base(tmp_path):
    export(write_square(tmp_path / "base.tif", GREEN, 0, 0, 1, 256), tmp_path / "base", format="cdb")
    return tmp_path / "base"


@pytest.fixture
def inset(tmp_path):
    return write_square(tmp_path / "inset.tif", RED, 0, 0, 0.125, 64)


@pytest.mark.parametrize("predecessor", ["../base", "..\\base\\", "{base}"])
def test_update_is_composited_over_the_chain(tmp_path, base, inset, predecessor):
    expected_files = read_files(base)
    create_version(tmp_path / "sparse", predecessor.format(base=base))
    out = create_version(tmp_path / "out", "../sparse")
    export(inset, out, format="cdb")
    for lod, fraction in (("L02", 1 / 4), ("L01", 1 / 16), ("L00", 1 / 64), ("LC04", 1 / 64)):
        pixels = read_image(get_cdb_tile_path(out, lod))
        assert [(pixels == colour).all(axis=2).mean() for colour in (RED, GREEN)] == [fraction, 1 - fraction]
    assert not get_cdb_tile_path(out, "L01", 1, 1).exists()
    assert read_files(base) == expected_files
    assert list_validation_errors(out) == []


def test_empty_file_deletes_a_tile(tmp_path, base, inset):
    write_foreign_tile(get_cdb_tile_path(base, "L02"), BLUE, 128)
    deletion_path = get_cdb_tile_path(create_version(tmp_path / "deletion", "../base"), "L02")
    deletion_path.parent.mkdir(parents=True)
    deletion_path.touch()
    export(inset, out := create_version(tmp_path / "out", "../deletion"), format="cdb")
    assert (read_image(get_cdb_tile_path(out, "L02"))[0, -1] == GREEN).all()


def test_sparse_version_validates(tmp_path, base):
    out = create_version(tmp_path / "out", "../base")
    for name in ("Schema", "Stylesheet"):
        (out / "Metadata" / name).mkdir()
    assert list_validation_errors(out) == []
    write_foreign_tile(get_cdb_tile_path(out, "L02"), BLUE, 128)
    write_foreign_tile(deletion_path := get_cdb_tile_path(out, "L01", 0, 1), BLUE, 128)
    deletion_path.write_bytes(b"")
    assert list_validation_errors(out) == []
    get_cdb_tile_path(out, "L01").touch()
    assert "L02_U0_R0.jp2 lacks its parent" in list_validation_errors(out)[0]


@pytest.mark.parametrize(
    ("predecessor", "message"), [("../missing", "does not exist"), (".", "cycle"), ('"<', "is damaged")]
)
def test_broken_chain_is_refused(tmp_path, inset, predecessor, message):
    out = create_version(tmp_path / "out", predecessor)
    with pytest.raises(OutputError, match=message):
        plan_export(inset, out, format="cdb", background="grey")
    assert message in list_validation_errors(out)[0]


def test_root_holds_only_standard_entries(base, inset):
    create_version(base, "")  # as some generators write it
    export(inset, base, format="cdb")
    assert sorted(path.name for path in base.iterdir()) == ["ExtMetadata", "Metadata", "Tiles"]
    assert sorted(path.name for path in base.glob("Metadata/*")) == ["Schema", "Stylesheet", "Version.xml"]


@pytest.mark.parametrize("selectors", ["S003_T007", "S004_T003"])
def test_hidden_yearly_imagery_is_refused(tmp_path, base, inset, selectors):
    export(tmp_path / "base.tif", base, format="cdb", selectors=selectors)
    for out in (base, create_version(tmp_path / "out", "../base")):
        with pytest.raises(OptionError, match=f"hidden; give --selectors {selectors}"):
            plan_export(inset, out, format="cdb", merge=True)
    plan_export(write_square(tmp_path / "far.tif", RED, 1, 0, 1, 16), base, format="cdb")
    export(inset, base, format="cdb", selectors="S001_T001")
    validation = validate(base)
    assert (validation.faults, validation.checked) == ([], len(list(base.rglob("*.jp2"))))
    assert "Clients prefer" in validation.warnings[0]


def test_monthly_imagery_is_filled_from_quarterly_then_yearly(tmp_path, base, inset):
    yearly_files = read_files(base / "Tiles")
    quarterly = write_square(tmp_path / "quarterly.tif", BLUE, 0, 0, 0.5, 64)
    export(quarterly, base, format="cdb", selectors="S004_T003")
    export(inset, base, format="cdb", selectors="S003_T007")
    pixels = read_image(select_component(get_cdb_tile_path(base, "L00"), "S003_T007"))
    assert pixels[[-1, -40, 0], [0, 40, -1]].tolist() == [list(RED), list(BLUE), list(GREEN)]
    assert read_files(base / "Tiles").items() >= yearly_files.items()
    select_component(get_cdb_tile_path(base, "L01"), "S003_T007").unlink()
    assert "S003_T007_L02_U0_R0.jp2 lacks its parent" in list_validation_errors(base)[0]
