"""Removes haze from aerial and satellite mosaics."""

from importlib import import_module
from typing import TYPE_CHECKING

from tsdehaze.core.errors import InputError, ModelError, OptionError, OutputError, TsdehazeError
from tsdehaze.core.version import VERSION

if TYPE_CHECKING:
    from tsdehaze.core.runner import Progress
    from tsdehaze.jobs.array import dehaze_array
    from tsdehaze.jobs.batch.job import dehaze_batch
    from tsdehaze.jobs.inspection import Inspection, inspect_file
    from tsdehaze.jobs.run import dehaze_file
    from tsdehaze.jobs.validate import validate
    from tsdehaze.pipeline.report import Result
    from tsdehaze.settings.job import Settings
    from tsdehaze.settings.output import OutputOptions

__version__ = VERSION
__all__ = [
    "InputError",
    "Inspection",
    "ModelError",
    "OptionError",
    "OutputError",
    "OutputOptions",
    "Progress",
    "Result",
    "Settings",
    "TsdehazeError",
    "dehaze_array",
    "dehaze_batch",
    "dehaze_file",
    "inspect_file",
    "validate",
]

# Loaded on first use, so that `--help` and training start without GDAL.
_LAZY_EXPORTS = {
    "OutputOptions": "settings.output",
    "Progress": "core.runner",
    "Result": "pipeline.report",
    "Settings": "settings.job",
    "dehaze_array": "jobs.array",
    "dehaze_batch": "jobs.batch.job",
    "dehaze_file": "jobs.run",
    "Inspection": "jobs.inspection",
    "inspect_file": "jobs.inspection",
    "validate": "jobs.validate",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'tsdehaze' has no attribute {name!r}")
    return getattr(import_module(f"tsdehaze.{_LAZY_EXPORTS[name]}"), name)
