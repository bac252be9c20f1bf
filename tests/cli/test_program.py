"""What the command line prints, and how it is configured."""

import json
import os
import re
import subprocess
import sys

import pytest
import rasterio

from tests.processes import PROGRAM, run_tsdehaze
from tests.rasters import make_hazy_image, read_pixels, write_raster
from tsdehaze.cli.main import COMMANDS


@pytest.fixture
def run_arguments(tmp_path):
    return "run", write_raster(tmp_path / "hazy.tif", make_hazy_image(300)), "--out", tmp_path / "out.tif"


def list_imports(*arguments):
    log = run_tsdehaze(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert log.returncode == 0
    return set(re.findall(r"\| +(\w+)", log.stderr))


def read_settings_tag(path):
    with rasterio.open(path) as dataset:
        return json.loads(dataset.tags()["TSDEHAZE_SETTINGS"])


def test_help_has_no_heavy_imports_and_cpu_job_does_not_import_torch(run_arguments):
    assert "click" in (
        imported := list_imports("--help") | list_imports("run", "--help") | list_imports("batch", "-h")
    )
    assert not imported & {"torch", "rasterio", "numpy", "rich"}
    assert not list_imports(*run_arguments) & {"torch", "pyproj", "distributed"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(cli, name):
    assert f" {name} " in cli("--help").stdout
    assert "Usage:" in cli(name, "--help").stdout


@pytest.mark.parametrize("name", ["run", "batch"])
def test_job_help_groups_options_and_shows_an_example(cli, name):
    text = cli(name, "--help").stdout
    introduction, *parts = re.split(r"^(\w[\w ]*):\n", text, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    assert f"tsdehaze {name} " in introduction.partition("Examples:")[2]
    for heading, flag in (
        ("Input", "--range"),
        ("Output", "--co"),
        ("Dehazing", "--model"),
        ("Execution", "--workers"),
    ):
        assert f"  {flag} " in sections[f"{heading} options"]
        assert text.count(f"\n  {flag} ") == 1


def test_progress_is_plain_text_without_terminal_and_quiet_suppresses_it(cli, run_arguments):
    plain = cli(*run_arguments)
    assert re.search(r"write: 1 of 1, [\d.]+ Mpx/s", plain.stderr)
    assert not re.search("[\x1b\r]", plain.stderr)
    assert plain.stdout == cli(*run_arguments, "--overwrite", "-q").output == ""
    assert '"strength": 1.0' in cli(*run_arguments, "--overwrite", "-v").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_terminal_shows_progress_bar(run_arguments, no_color):
    controller_fd, terminal_fd = os.openpty()
    environment = {"TERM": "xterm-256color", "NO_COLOR": no_color, "LANG": "C.UTF-8"}
    with subprocess.Popen([*PROGRAM, *map(str, run_arguments)], stderr=terminal_fd, env=environment):
        screen = ""
        while "Wrote" not in screen and "Error" not in screen:
            screen += os.read(controller_fd, 65536).decode(errors="ignore")
    os.close(controller_fd)
    os.close(terminal_fd)
    assert re.search(r"100%.*Mpx/s", screen)
    assert bool(re.search(r"\x1b\[3\d", screen)) != bool(no_color)


def test_error_is_one_sentence_and_verbose_adds_the_traceback(cli, tmp_path):
    arguments = "run", tmp_path / "none.tif", "--out", tmp_path / "out.tif"
    assert re.fullmatch(r"Error: .*none\.tif .*; .*\.\n", cli(*arguments, status=1).stderr)
    assert "Traceback" in cli(*arguments, "-v", status=1).stderr
    assert "--strength" in cli(*arguments, "--strength", 2, status=2).stderr


def test_dry_run_prints_the_plan_and_writes_nothing(cli, run_arguments, tmp_path):
    plan = cli(*run_arguments, "--dry-run", "--report", tmp_path / "report.json").stdout
    assert re.search(
        r"300 x 300 px.*format +cog.*expected size +[\d.]+ kB.*expected time +0:00:0", plan, re.DOTALL
    )
    assert [path.name for path in tmp_path.iterdir()] == ["hazy.tif"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_environment_which_overrides_config_file(cli, run_arguments, tmp_path, encoding):
    lines = [
        "strength = 0.25",
        "",
        "tile = 256",
        "batch-size = 2",
        "overlap = 64",
        "bands = [3, 2, 1]",
        "[co]",
        'COMPRESS = "ZSTD"',
        "LEVEL = 3",
    ]
    (tmp_path / "build.toml").write_bytes("\r\n".join(lines).encode(encoding))
    environment = {"TSDEHAZE_STRENGTH": "0.5", "TSDEHAZE_TILE": "128"}
    cli(*run_arguments, "--config", tmp_path / "build.toml", "--strength", 0.75, env=environment)
    expected = {
        "strength": 0.75,
        "tile": 128,
        "overlap": 64,
        "bands": "3,2,1",
        "co": {"COMPRESS": "ZSTD", "LEVEL": "3"},
    }
    assert read_settings_tag(tmp_path / "out.tif").items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("strenght = 1", "'strenght'"),
        ("tile = 512.5", "--tile"),
        ("strength = true", "--strength"),
        ("tile =", "TOML"),
        ('report = "out\\new.json"', "single quotes"),
    ],
)
def test_invalid_config_file_error_names_the_cause(cli, run_arguments, tmp_path, text, message):
    (tmp_path / "build.toml").write_text(text)
    assert message in cli(*run_arguments, "--config", tmp_path / "build.toml", status=2).stderr


def test_version_lists_dependencies_and_device(cli):
    assert re.search(r"tsdehaze \d.*GDAL 3.*torch \d.*device (cpu|cuda)", cli("--version").stdout, re.DOTALL)


def test_shell_completes_flags():
    variables = {
        "_TSDEHAZE_COMPLETE": "bash_complete",
        "COMP_WORDS": "tsdehaze run --stre",
        "COMP_CWORD": "2",
    }
    assert run_tsdehaze(env=os.environ | variables).stdout.split() == ["plain,--strength"]


def test_demo_reduces_haze_and_replaces_only_generated_files(cli, tmp_path):
    for _ in range(2):
        cli("demo", "--out", tmp_path / "demo")
    before, after = read_pixels(tmp_path / "demo/hazy.tif"), read_pixels(tmp_path / "demo/clean.tif")
    assert after[2].min() < before[2].min() - 10
    assert (read_pixels(tmp_path / "demo/before-after.png")[..., -before.shape[2] :] == after).all()
    (tmp_path / "clean.tif").write_text("mine")
    assert "--overwrite" in cli("demo", "--out", tmp_path, status=1).stderr


def test_unencodable_file_name_is_escaped(tmp_path):
    source = write_raster(tmp_path / "東京.tif", make_hazy_image(20))
    assert (
        "\\u6771" in run_tsdehaze("inspect", source, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).stdout
    )
