"""Reports, messages and output-path checks that all commands share."""

import json
import zipfile

import pytest

from tests.processes import run_tsdehaze
from tests.rasters import make_clear_image, make_hazy_image, write_raster, write_vrt


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "in/a.tif", make_hazy_image(100))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (("run", "in/a.tif", "--model", "typo"), 1),
        (("run", "in/a.tif", "--strength", "5"), 2),
        (("run", "in/a.tif", "--strength", "high"), 2),
        (("batch", "missing"), 1),
    ],
)
def test_any_failure_replaces_previous_report(cli, tmp_path, arguments, status):
    cli("run", "in/a.tif", "--out", "first.tif", "--report", "report.json")
    cli(*arguments, "--out", "second.tif", "--report", "report.json", status=status)
    assert json.loads((tmp_path / "report.json").read_text())["counts"] == {"failed": 1}


@pytest.mark.parametrize(
    ("command", "source", "report"), [("run", "in/a.tif", "-"), ("batch", "in", "/dev/stdout")]
)
def test_report_is_written_to_a_pipe(tmp_path, command, source, report):
    process = run_tsdehaze(command, source, "--out", "out.tif", "--report", report)
    assert json.loads(process.stdout)["counts"] == {"done": 1}
    assert not (tmp_path / "-").exists()


@pytest.mark.parametrize(("command", "source"), [("run", "in/a.tif"), ("batch", "in")])
def test_report_may_be_inside_a_new_output_directory(cli, tmp_path, command, source):
    cli(command, source, "--out", "out", "--format", "tiles", "--report", "out/logs/report.json")
    assert json.loads((tmp_path / "out/logs/report.json").read_text())["counts"] == {"done": 1}


@pytest.mark.parametrize("command", [("synth", "--mosaic", "smooth"), ("models", "k-map"), ("run",)])
def test_no_command_replaces_the_source_of_a_vrt(cli, tmp_path, command):
    source = tmp_path / "in/a.tif"
    original, mosaic = source.read_bytes(), write_vrt(tmp_path / "a.vrt", 100, 100, [(source, 0, 0)])
    assert "would replace the input" in cli(*command, mosaic, "--out", source, "--overwrite", status=1).output
    assert source.read_bytes() == original


def test_eval_does_not_replace_its_input(cli):
    assert "would replace the input" in cli("eval", "in", "--out", "in/a.tif", "--overwrite", status=1).output


def test_output_may_have_the_name_of_the_model(cli, tmp_path):
    for _ in range(2):
        cli("run", "in/a.tif", "--model", "dcp", "--out", "dcp", "--format", "tiles", "--overwrite")
    assert (tmp_path / "dcp/mosaic.vrt").exists()


def test_reference_may_be_inside_a_zip_archive(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "base.zip", "w") as archive:
        archive.write(write_raster(tmp_path / "base.tif", make_clear_image(100)), "base.tif")
    cli("run", "in/a.tif", "--out", "out.tif", "--match", f"/vsizip/{tmp_path}/base.zip/base.tif")
    assert (tmp_path / "out.tif").exists()


def test_format_variable_applies_only_to_commands_that_accept_its_value(cli):
    assert "input" in cli("eval", "in", env={"TSDEHAZE_FORMAT": "cog"}).stdout
    assert json.loads(cli("eval", "in", env={"TSDEHAZE_FORMAT": "json"}).stdout)
    cli("run", "in/a.tif", "--out", "out.tif", env={"TSDEHAZE_FORMAT": "json"})


def test_missing_input_is_reported_as_missing(cli):
    assert "missing.tif does not exist" in cli("run", "missing.tif", "--out", "out.tif", status=1).output


def test_interrupted_inspection_does_not_suggest_resuming(cli, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("rasterio.open", raise_interrupt)
    assert cli("inspect", "in/a.tif", status=130).output.strip() == "Interrupted."


@pytest.mark.parametrize(
    ("ring", "message"),
    [
        ([[49, 14], [49, 16], [50, 16], [49, 14]], "does not intersect"),
        ([[14, 49], [16, None], [16, 50], [14, 49]], "null"),
        ([[14, 49], [16, 50]], "fewer than 3"),
    ],
)
def test_invalid_protect_mask_is_refused(cli, tmp_path, ring, message):
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    (tmp_path / "mask.json").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    assert message in cli("run", "in/a.tif", "--out", "out.tif", "--protect", "mask.json", status=1).output
