"""Tests of the wheel and of the import layers."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.rasters import read_pixels

ROOT = Path(__file__).parents[1]
# From top to bottom. A package imports only from lower layers, never from its own layer.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"experiments"},
    {"jobs"},
    {"preview"},
    {"pipeline", "learn"},
    {"mosaic"},
    {"dehaze", "outputs", "metrics"},
    {"raster", "nets"},
    {"settings"},
    {"core"},
]


def test_wheel_is_complete_and_runs_demo_outside_repository(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for directory in ("tsdehaze", "weights", "models"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source) for path in (source / "tsdehaze").rglob("*.*")}
    expected |= {Path("tsdehaze/weights", path.name) for path in (source / "weights").iterdir()}
    expected |= {Path("tsdehaze/recipes", path.name) for path in (source / "models").glob("*.toml")}

    def run_python(*arguments, **options):
        return subprocess.run(
            [sys.executable, *arguments], check=True, cwd=tmp_path, capture_output=True, text=True, **options
        )

    run_python("-m", "build", "--no-isolation", source)  # the wheel is built from the source archive
    run_python(
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
        *source.glob("dist/*.whl"),
    )
    assert {path for path in expected if not (site / path).exists()} == set()
    installed = {"env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run_python("-c", "import tsdehaze; print(tsdehaze.__file__)", **installed).stdout
    run_python("-m", "tsdehaze", "demo", "--out", "demo", **installed)
    assert (read_pixels(tmp_path / "demo/clean.tif") != read_pixels(tmp_path / "demo/hazy.tif")).any()


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield f"{node.module}.__init__" if node.module == "tsdehaze" else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_and_only_cli_imports_click_and_rich():
    ranks = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
    violations = []
    for path in (ROOT / "tsdehaze").rglob("*.py"):
        package = path.relative_to(ROOT / "tsdehaze").with_suffix("").parts[0]
        for module in iter_imported_modules(path):
            root, imported, *_ = [*module.split("."), None]
            is_upward = root == "tsdehaze" and imported != package and ranks[imported] <= ranks[package]
            if is_upward or (root in ("click", "rich") and package != "cli"):
                violations.append((path.relative_to(ROOT).as_posix(), module))
    assert violations == []
