"""A plain install, which has none of the extras."""

import configparser
import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rasters import UTM, make_hazy_image, write_raster
from tsdehaze import ModelError
from tsdehaze.nets import devices
from tsdehaze.nets.checkpoint import ModelConfig, write_checkpoint

# With None in `sys.modules`, `import torch` raises ModuleNotFoundError and `find_spec` returns None.
SCRIPT = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "pyogrio", "obstore", "botocore", "distributed"]))
from click.testing import CliRunner
from tsdehaze.cli.main import main
results = [CliRunner().invoke(main, line.split(), catch_exceptions=False) for line in sys.argv[1:]]
print(json.dumps([(result.exit_code, result.output) for result in results]))
"""
WORKING_COMMANDS = [
    "--version",
    "--help",
    "models",
    "run archive/a.tif --out a.tif --preview a.html --protect area.geojson",
    "batch archive --out clean",
    "inspect archive/a.tif",
    "validate a.tif",
    "eval set",
]
REFUSED_COMMANDS = {
    "train field --data archive --out training": "gpu",
    "synth archive/a.tif --out synthetic": "gpu",
    "models k-map archive/a.tif --out k.tif": "gpu",
    "run archive/a.tif --out b.tif --device cuda": "gpu",
    "run archive/a.tif --out b.tif --model custom.safetensors": "gpu",
    "run archive/a.tif --out b.tif --protect area.shp": "vector",
    "run archive/a.tif --out b.tif --save-seamlines b.gpkg": "vector",
    "batch archive --out clean --workers 2": "dask",
}


def test_commands_work_or_name_the_install_line(tmp_path):
    for name in ("archive/a.tif", "set/hazy/a.tif", "set/clear/a.tif"):
        write_raster(tmp_path / name, make_hazy_image(64))
    write_checkpoint(tmp_path / "custom.safetensors", ModelConfig("msga", {"width": 3}), {})
    ring = [UTM["transform"] @ corner for corner in ((0, 0), (9, 0), (9, 9))]
    polygon = {"type": "Polygon", "coordinates": [ring], "crs": {"properties": {"name": UTM["crs"]}}}
    (tmp_path / "area.geojson").write_text(json.dumps(polygon))
    (tmp_path / "area.shp").touch()
    command = [sys.executable, "-c", SCRIPT, *WORKING_COMMANDS, *REFUSED_COMMANDS]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    assert "torch not installed" in results[0][1]
    for status, output in results[: len(WORKING_COMMANDS)]:
        assert status == 0, output
    for (status, output), extra in zip(
        results[len(WORKING_COMMANDS) :], REFUSED_COMMANDS.values(), strict=True
    ):
        assert status != 0
        assert f'pip install ".[{extra}]"' in output


@pytest.mark.parametrize(
    ("has_driver", "device", "warning_count"), [(1, "auto", 1), (1, "cpu", 0), (0, "auto", 0)]
)
def test_unused_gpu_is_reported_once(has_driver, device, warning_count, monkeypatch, caplog):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    monkeypatch.setattr(devices, "_has_nvidia_driver", lambda: has_driver)
    monkeypatch.setattr(devices, "log", logging.getLogger("test"))
    devices._warn_of_unused_gpu.cache_clear()
    assert [devices.resolve_device(device) for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count('pip install ".[gpu]"') == warning_count
    with pytest.raises(ModelError, match="torch is not installed"):
        devices.resolve_device("cuda")


def test_torch_is_only_an_extra():
    (config := configparser.ConfigParser()).read(Path(__file__).parents[2] / "setup.cfg")
    assert "torch" not in config["options"]["install_requires"]
    assert "torch" in config["options.extras_require"]["gpu"]
