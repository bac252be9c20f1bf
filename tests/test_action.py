"""The GitHub Action and the manual's workflow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.rasters import make_hazy_image, write_raster
from tests.test_docs import ROOT, read_code_blocks

SCRIPTS = [step["run"] for step in yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][1:]]


def run_program(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr


def test_actionlint_accepts_the_action_in_the_manuals_workflow(tmp_path):
    for directory in (".git", ".github/workflows", "tools/tsdehaze"):
        (tmp_path / directory).mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / "tools/tsdehaze")
    (tmp_path / ".github/workflows/dehaze.yml").write_text(read_code_blocks("docs/install.md", "yaml")[0])
    run_program("actionlint", cwd=tmp_path)


def test_shellcheck_accepts_the_scripts():
    for script in SCRIPTS:
        assert "${{" not in script
        run_program("shellcheck", "--shell=bash", "-", input=script)


def test_batch_step_passes_its_inputs_as_text(tmp_path):
    write_raster(tmp_path / "my archive/a.tif", make_hazy_image(64))
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RUNNER_TEMP": str(tmp_path),
        "SOURCE": "my archive/*.tif",
        "OUT": "$HOME out",
        "SHARD": "1/1",
        "ARGUMENTS": "--strength 0.5\n--preview 'my page.html'",
        "REPORT": "it's.json",
    }
    run_program("bash", "-eo", "pipefail", "-c", SCRIPTS[-1], cwd=tmp_path, env=environment)
    assert json.loads((tmp_path / "it's.json").read_text())["settings"]["strength"] == 0.5
    assert (tmp_path / "$HOME out/a.tif").exists()
    assert (tmp_path / "my page.html").exists()
