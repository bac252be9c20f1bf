"""The `tsdehaze` program."""

import io
import logging
import os
import sys
import traceback
from importlib import import_module
from typing import Any

import click

from tsdehaze.cli.interrupts import EXIT_STATUS, start_interrupt_watchdog
from tsdehaze.core.allocator import retain_freed_memory
from tsdehaze.core.errors import OptionError, TsdehazeError
from tsdehaze.core.extras import describe_install
from tsdehaze.core.redaction import redact_secrets
from tsdehaze.core.version import VERSION

# Each is a module of this package with a `command`, which imports the library only when it runs.
COMMANDS = ("run", "batch", "demo", "inspect", "validate", "models", "synth", "train", "eval")
_RESUMABLE_COMMANDS = ("run", "batch", "train")
_SCORE_FORMATS = ("table", "json", "csv")

log = logging.getLogger("tsdehaze")


class Program(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The process entry point, and the only place that changes process-wide state."""
        # Jobs run one task per core, so library thread pools would only oversubscribe the CPU.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
        retain_freed_memory()
        sys.excepthook = _print_redacted_traceback
        start_interrupt_watchdog()
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command = import_module(f"tsdehaze.cli.{cmd_name}").command
        for option in command.params:
            if isinstance(option, click.Option):
                flag = next(name for name in option.opts if name.startswith("--"))
                option.envvar = "TSDEHAZE_" + flag[2:].replace("-", "_").upper()
                # `eval --format` and the output `--format` share a variable, but none of their values.
                if flag == "--format" and (os.environ.get(option.envvar) in _SCORE_FORMATS) != (
                    cmd_name == "eval"
                ):
                    option.envvar = None
        return command

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(
            sys.stdout, io.TextIOWrapper
        ):  # redirected on Windows, it cannot encode every file name
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if report := ctx.meta.get("report"):
                from tsdehaze.pipeline.report import write_failure_report

                write_failure_report(report, error.format_message())
            if (message := redact_secrets(error.format_message())) != error.format_message():
                raise click.UsageError(message, error.ctx) from None
            raise
        except TsdehazeError as error:
            log.debug("Traceback of the error:", exc_info=True)
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, OptionError) else 1)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            click.echo(f"Error: This command needs torch; {describe_install('gpu')}.", err=True)
            ctx.exit(1)
        except KeyboardInterrupt:
            advice = "; the same command resumes it" if ctx.invoked_subcommand in _RESUMABLE_COMMANDS else ""
            click.echo(f"\nInterrupted{advice}.", err=True)
            ctx.exit(EXIT_STATUS)


def _print_redacted_traceback(error_type: type[BaseException], error: BaseException, trace: object) -> None:
    click.echo(redact_secrets("".join(traceback.format_exception(error))), err=True, nl=False)


def _show_versions(ctx: click.Context, parameter: click.Parameter, is_set: bool) -> None:
    if not is_set or ctx.resilient_parsing:
        return
    import platform
    from importlib.metadata import version

    import rasterio

    from tsdehaze.core.runner import get_cpu_count
    from tsdehaze.nets.devices import has_torch, is_gpu_usable

    device = f"cpu, {get_cpu_count()} cores"
    if is_gpu_usable():
        import torch

        device = f"cuda, {torch.cuda.get_device_name()}"
    click.echo(f"tsdehaze {VERSION}\nGDAL {rasterio.__gdal_version__}")
    for package in ("rasterio", "torch", "onnxruntime"):
        is_installed = package != "torch" or has_torch()
        click.echo(f"{package} {version(package) if is_installed else 'not installed'}")
    click.echo(
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}\ndevice {device}"
    )
    ctx.exit()


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_versions,
    help="Show the versions of tsdehaze, GDAL and torch, and the device.",
)
def main() -> None:
    """Remove haze from aerial and satellite mosaics.

    A flag such as --batch-size can also be given as the environment variable TSDEHAZE_BATCH_SIZE.
    """
