"""The options that several commands share. Their names are the fields of `Settings`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from tsdehaze.cli.config import config_option
from tsdehaze.cli.output_options import OUTPUT_OPTIONS

FILE = click.Path(path_type=Path)


class NumberList(click.ParamType):
    """Numbers separated by commas."""

    name = "numbers"

    def __init__(self, item_type: type, example: str) -> None:
        self.item_type, self.example = item_type, example

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[float, ...]:
        try:
            return tuple(map(self.item_type, str(value).split(",")))
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers such as {self.example}.", param, ctx)


def _store_report_path(ctx: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Let `Program` write a failure report if a later argument cannot be parsed."""
    ctx.meta["report"] = path
    return path


def _parse_exposure(ctx: click.Context, parameter: click.Parameter, text: str | None) -> float | str | None:
    try:
        return text if text is None or text == "auto" else float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a number of stops, such as 0.5, nor auto.") from None


READING_OPTIONS = [
    click.option(
        "--bands",
        "--bidx",
        type=NumberList(int, "4,3,2"),
        metavar="R,G,B",
        help="Bands to dehaze, 1-based.  [default: by their tags]",
    ),
    click.option(
        "--range",
        type=NumberList(float, "0,4095"),
        metavar="BLACK,WHITE",
        help="Pixel values of black and white.  [default: from the data]",
    ),
    click.option("--nodata", type=float, metavar="VALUE", help="Nodata value, such as that of a collar."),
]

MODEL_OPTION = click.option(
    "--model",
    metavar="NAME|PATH",
    default="field",
    show_default=True,
    help="Bundled model or checkpoint file.",
)

DEVICE_OPTIONS = [
    click.option(
        "--device",
        type=click.Choice(["auto", "cpu", "cuda"]),
        default="auto",
        show_default=True,
        help="Inference device.",
    ),
    click.option(
        "--threads", "-j", type=int, metavar="N", help="Number of threads.  [default: one per core]"
    ),
]

STRENGTH_OPTION = click.option(
    "--strength",
    type=float,
    metavar="0..1.5",
    default=1.0,
    show_default=True,
    help="Fraction of the haze to remove.",
)

LOOK_OPTIONS = [
    click.option(
        "--exposure",
        metavar="EV|auto",
        callback=_parse_exposure,
        help="Stops to brighten by; auto lifts a dark result.  [default: 0]",
    ),
    click.option("--gamma", type=float, metavar="G", help="Above 1 brightens the midtones.  [default: 1]"),
    click.option(
        "--contrast",
        type=NumberList(float, "4,0.4"),
        metavar="C[,MIDPOINT]",
        help="Sigmoidal contrast; 3 is mild, and below 0 flattens.  [default: 0]",
    ),
    click.option("--saturation", type=float, metavar="S", help="0 is grey; above 1 is vivid.  [default: 1]"),
    click.option(
        "--white-balance",
        type=NumberList(float, "1.1,1,0.9"),
        metavar="R,G,B",
        help="Gain of each colour.  [default: 1,1,1]",
    ),
]

_MODEL_OPTIONS = [
    MODEL_OPTION,
    STRENGTH_OPTION,
    click.option("--protect", metavar="MASK", help="Raster or polygons of areas that must not change."),
    click.option(
        "--tile", type=int, metavar="PX", default=512, show_default=True, help="Inference window size."
    ),
    click.option(
        "--overlap", type=int, metavar="PX", help="Overlap of adjacent windows.  [default: by model]"
    ),
]

_MOSAIC_OPTIONS = [
    click.option(
        "--seamlines",
        metavar="auto|none|FILE",
        help="Detect the acquisitions in an input, or read them as polygons or labels.  [default: auto]",
    ),
    click.option(
        "--save-seamlines",
        type=FILE,
        metavar="FILE",
        help="Write the acquisitions as GeoJSON or a GeoPackage.",
    ),
    click.option(
        "--balance/--no-balance", default=True, help="Adjust acquisitions to one another.  [default: balance]"
    ),
    click.option(
        "--composite",
        type=click.Choice(["last", "clearest"]),
        default="last",
        show_default=True,
        help="Which input shows where several overlap.",
    ),
    click.option(
        "--cloud-mask",
        metavar="MASK",
        multiple=True,
        help="Cloud to fill from other inputs; one for each input.",
    ),
    click.option(
        "--match", metavar="RASTER", help="Base layer whose low-frequency colour the output matches."
    ),
    click.option(
        "--match-strength",
        type=float,
        metavar="0..1",
        default=1.0,
        show_default=True,
        help="How far to follow --match.",
    ),
    click.option(
        "--feather",
        type=float,
        metavar="METRES",
        help="Fade an inset into its base layer over this distance.",
    ),
]

_EXECUTION_OPTIONS = [
    *DEVICE_OPTIONS,
    click.option(
        "--batch-size", type=int, metavar="N", help="Windows per inference batch.  [default: by device]"
    ),
    click.option("--workers", type=int, metavar="N", help="Start a local Dask cluster of N processes."),
    click.option("--scheduler", metavar="ADDRESS", help="Use a Dask cluster that shares this file system."),
    click.option(
        "--work-dir", type=FILE, metavar="DIR", help="Directory for unfinished work.  [default: beside --out]"
    ),
]

_REPORTING_OPTIONS = [
    click.option(
        "--dry-run", is_flag=True, help="Print the plan and its estimated size and time; write nothing."
    ),
    click.option("--preview", type=FILE, metavar="FILE", help="Write an HTML preview of the result."),
    click.option(
        "--report",
        type=FILE,
        metavar="FILE",
        is_eager=True,
        callback=_store_report_path,
        help="Write the results as JSON; - is standard output.",
    ),
]

_JOB_OPTION_GROUPS = {
    "Input": READING_OPTIONS,
    "Output": OUTPUT_OPTIONS,
    "Dehazing": _MODEL_OPTIONS,
    "Look": LOOK_OPTIONS,
    "Mosaics": _MOSAIC_OPTIONS,
    "Execution": _EXECUTION_OPTIONS,
    "Reporting": _REPORTING_OPTIONS,
}


class JobCommand(click.Command):
    """A command that takes `--config` and the options of `Settings`, and lists those under headings in --help."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config_option(self)
        self._headings: dict[click.Parameter, str] = {}
        for heading, options in _JOB_OPTION_GROUPS.items():
            for add_option in options:
                self._headings[add_option(self).params[-1]] = f"{heading} options"

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading in ("Options", *dict.fromkeys(self._headings.values())):
            parameters = [
                param
                for param in self.get_params(ctx)
                if isinstance(param, click.Option) and self._headings.get(param, "Options") == heading
            ]
            with formatter.section(heading):
                formatter.write_dl([row for param in parameters if (row := param.get_help_record(ctx))])


def add_options[Command: Callable[..., object]](
    *groups: Sequence[Callable[[Command], Command]],
) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed([option for group in groups for option in group]):
            command = option(command)
        return command

    return decorate
