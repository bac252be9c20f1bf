"""The context that every job runs in: settings, model, task runner, work directory and report."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsdehaze.core.errors import OptionError
from tsdehaze.core.runner import ProgressCallback, Runner, ignore_progress
from tsdehaze.core.work_directory import WorkDirectory, get_work_path, open_work_directory
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.pipeline.cluster import open_runner
from tsdehaze.pipeline.preflight import resolve_setting_paths
from tsdehaze.pipeline.provenance import get_output_affecting_settings
from tsdehaze.pipeline.report import Result, record_failure, write_report
from tsdehaze.settings.job import Settings

type PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Job:
    dehazer: Dehazer
    runner: Runner

    @property
    def settings(self) -> Settings:
        return self.dehazer.settings

    def get_work_path(self, output: Path, qualifier: str = "") -> Path:
        """`qualifier` separates jobs that may write `output` concurrently."""
        return get_work_path(output, qualifier, self.settings.work_dir)

    def open_work_directory(
        self, output: Path, qualifier: str, fingerprint: str
    ) -> AbstractContextManager[WorkDirectory]:
        """Lock the directory, beside `output` or in --work-dir, that holds the job's resumable state."""
        return open_work_directory(self.get_work_path(output, qualifier), fingerprint)

    def report_results(self, results: Sequence[Result]) -> list[Result]:
        """Write the report, if one was requested, and return `results` without URL secrets."""
        redacted, model = [result.redact() for result in results], self.dehazer.model
        if self.settings.report and not self.settings.dry_run:
            write_report(
                self.settings.report,
                redacted,
                model.name,
                model.digest,
                get_output_affecting_settings(self.dehazer),
            )
        return redacted


def merge_settings(settings: Settings | None, options: Mapping[str, Any]) -> Settings:
    if not isinstance(settings, Settings | None):
        raise OptionError(
            f"settings is a {type(settings).__name__}; pass a Settings object or keyword options."
        )
    return (settings or Settings()).replace_options(**options)


def convert_path(parameter: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not (path := os.fsdecode(value)) or "\0" in path:
        raise OptionError(f"{parameter}={value!r} is not a path or a URL.")
    return path


@contextmanager
def open_job(
    settings: Settings | None,
    options: Mapping[str, Any],
    progress: ProgressCallback | None,
    *,
    inputs: object = "",
    output: object = "",
    check_settings: Callable[[Settings], None] = lambda settings: None,
) -> Iterator[Job]:
    """Validate the settings, load the model and start the runner. `options` override `settings`.

    Any exception writes a failure report that names `inputs` and `output`.
    """
    report, dry_run = (options.get(name, getattr(settings, name, None)) for name in ("report", "dry_run"))
    with record_failure(None if dry_run else report, inputs, output):
        if not (progress is None or callable(progress)):
            raise OptionError(f"progress={progress!r} is not callable.")
        check_settings(settings := merge_settings(settings, options))
        dehazer = Dehazer.load(resolve_setting_paths(settings))
        with open_runner(dehazer.settings, progress or ignore_progress) as runner:
            yield Job(dehazer, runner)
