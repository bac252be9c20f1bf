"""Console output: log lines, progress as a bar or as log lines, and key-value results."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from tsdehaze.core.redaction import redact_secrets

if TYPE_CHECKING:
    from tsdehaze.core.runner import Progress, ProgressCallback

_LOG_INTERVAL_SECONDS = 10
log = logging.getLogger("tsdehaze")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        # Not click.echo: the bar replaces sys.stderr so that lines appear above it.
        print(prefix + redact_secrets(self.format(record)), file=sys.stderr)


def add_verbosity_options[Command: Callable[..., object]](command: Command) -> Command:
    """Add -q and -v, which set the level of the `tsdehaze` logger and are not passed to the command."""

    def create_callback(level: int) -> Callable[[click.Context, click.Parameter, bool], None]:
        def set_level(ctx: click.Context, parameter: click.Parameter, is_set: bool) -> None:
            log.handlers = [_StderrHandler()]
            log.setLevel(
                ctx.meta.setdefault("level", level) if is_set else ctx.meta.get("level", logging.INFO)
            )

        return set_level

    for names, level, text in (
        (("-v", "--verbose"), logging.DEBUG, "Also show choices, timings and tracebacks."),
        (("-q", "--quiet"), logging.ERROR, "Show errors only."),
    ):
        command = click.option(
            *names, is_flag=True, expose_value=False, callback=create_callback(level), help=text
        )(command)
    return command


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one field per line on standard output. Keys that end in _bytes or _seconds are formatted with units."""
    from tsdehaze.core.files import format_size

    for key, value in fields.items():
        if key.endswith("_bytes") and isinstance(value, int):
            key, value = key.removesuffix("_bytes") + " size", format_size(value)
        elif key.endswith("_seconds") and isinstance(value, int | float):
            key, value = key.removesuffix("_seconds") + " time", _format_duration(max(value, 1))
        elif isinstance(value, list | tuple):
            value = ", ".join(f"{item:g}" for item in value)
        click.echo(f"{key.replace('_', ' '):<16}{'none' if value is None else value}")


def _format_duration(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remainder:02}"


@contextmanager
def open_progress_display() -> Iterator["ProgressCallback"]:
    """Yield a progress callback that draws a bar on a terminal, and otherwise logs periodically."""
    estimator = _RateEstimator()
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield estimator.log_progress
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description:<10}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[rate]}"),
    )
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as display:
        bar = display.add_task("starting", rate="")

        def update_bar(progress: "Progress") -> None:
            text = estimator.describe_rate(progress)
            display.update(
                bar, description=progress.stage, completed=progress.done, total=progress.total, rate=text
            )

        yield update_bar


class _RateEstimator:
    """Estimates the rate and remaining time of the current stage."""

    def __init__(self) -> None:
        self.stage = ""
        self.start_time = self.last_log_time = time.monotonic()

    def describe_rate(self, progress: "Progress") -> str:
        if progress.done == 0 or progress.stage != self.stage:
            self.stage, self.start_time = progress.stage, time.monotonic()
            return ""
        seconds, fraction = max(time.monotonic() - self.start_time, 1e-6), progress.done / progress.total
        if progress.pixels:
            rate = f"{progress.pixels * fraction / seconds / 1e6:.1f} Mpx/s"
        else:
            rate = f"{progress.done / seconds:.1f}/s"
        return (
            f"{rate}, {_format_duration(seconds / fraction - seconds)} left"
            if fraction < 1
            else f"{rate}, in {seconds:.1f} s"
        )

    def log_progress(self, progress: "Progress") -> None:
        rate, now = self.describe_rate(progress), time.monotonic()
        is_finished = progress.done == progress.total
        if rate and (is_finished or now - self.last_log_time >= _LOG_INTERVAL_SECONDS):
            is_brief = now - self.start_time < 1 and not progress.pixels
            level = logging.DEBUG if is_finished and is_brief else logging.INFO
            log.log(level, "%s: %d of %d, %s", progress.stage, progress.done, progress.total, rate)
            self.last_log_time = now
