"""The manual's commands run, its links resolve, and it names every flag."""

import json
import re
import shlex
from pathlib import Path
from string import Template

import click
import pytest
from rasterio.warp import transform

from tests.rasters import UTM, make_clear_image, make_hazy_image, make_offset_profile, write_raster
from tsdehaze.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("models/*.md"))]
# The other pages' commands train for hours, or need imagery that is not part of the project.
RUNNABLE = [
    "README.md",
    *(f"docs/{name}.md" for name in ("commands", "checking", "mosaics", "recipes", "archives", "look")),
]


def read_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with the files that the manual's examples use."""
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "mosaic.tif", make_hazy_image(300))
    write_raster(tmp_path / "base.tif", make_clear_image(300))
    for index in range(2):
        write_raster(
            tmp_path / f"archive/north/{index}.tif",
            make_hazy_image(200),
            **make_offset_profile(0, 200 * index),
        )
    corners = zip(*(UTM["transform"] @ corner for corner in ((9, 9), (60, 9), (60, 60), (9, 9))), strict=True)
    ring = list(zip(*transform(UTM["crs"], "EPSG:4326", *corners), strict=True))
    for name in ("airports.geojson", "seamlines.geojson"):
        (tmp_path / name).write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    (tmp_path / "build.toml").write_text(read_code_blocks("docs/commands.md", "toml")[0])
    return tmp_path


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_commands_run(page, project, cli):
    commands = [shlex.split(line) for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    assert commands
    for program, *arguments in commands:
        assert program == "tsdehaze"
        cli(*arguments)
        if "--out" in arguments and "--dry-run" not in arguments:
            assert (project / arguments[arguments.index("--out") + 1]).exists()


def test_the_python_example_runs(project):
    names = {}
    exec(read_code_blocks("docs/api.md", "python")[0], names)
    assert names["clear"].shape == (3, 300, 300)


def test_slurm_tasks_partition_archive(project, cli):
    command = read_code_blocks("docs/archives.md", "bash")[0].split("\ntsdehaze ")[1].replace("\\\n", "")
    for task in "12":
        values = {"SLURM_CPUS_PER_TASK": "1", "SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": "2"}
        cli(*shlex.split(Template(command).substitute(values)))
        assert len(list(project.glob("clean/north/*.tif"))) == int(task)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_flag_is_in_the_manual():
    manual, context = "".join(page.read_text(encoding="utf-8") for page in PAGES), click.Context(main)
    flags = {
        max(option.opts[:1] + option.opts[-1:], key=len)
        for name in main.list_commands(context)
        for option in main.get_command(context, name).params
        if isinstance(option, click.Option)
    }
    assert {flag for flag in flags - {"--quiet", "--verbose"} if not re.search(rf"{flag}\b", manual)} == set()
