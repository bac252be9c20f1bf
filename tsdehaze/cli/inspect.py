"""`tsdehaze inspect`."""

from typing import Any

import click

from tsdehaze.cli.console import add_verbosity_options, log, print_fields
from tsdehaze.cli.options import (
    DEVICE_OPTIONS,
    FILE,
    LOOK_OPTIONS,
    MODEL_OPTION,
    READING_OPTIONS,
    STRENGTH_OPTION,
    add_options,
)
from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.redaction import redact_path


@click.command("inspect")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--max-haze", type=click.FloatRange(0, 1), metavar="0..1", help="Exit with 1 if an input has more haze."
)
@click.option("--preview", type=FILE, metavar="FILE", help="Write an HTML preview of a run.")
@click.option("--overwrite", is_flag=True, help="Let the preview replace a file that is not a preview.")
@add_options(READING_OPTIONS, [MODEL_OPTION, STRENGTH_OPTION], LOOK_OPTIONS, DEVICE_OPTIONS)
@add_verbosity_options
def command(inputs: tuple[str, ...], as_json: bool, max_haze: float | None, **options: Any) -> None:
    """Measure the haze and the acquisitions of rasters, and show how they are read.

    A directory stands for the inputs that a batch finds in it.
    """
    import json
    from dataclasses import asdict

    from tsdehaze.jobs.inspection import FORMAT_VERSION, inspect_file, list_images

    images = list_images(inputs)
    if options["preview"] and len(images) > 1:
        raise OptionError("--preview shows one raster; inspect one at a time, or a VRT of them all.")
    files, errors = [], []
    for name in images:
        try:
            inspection = inspect_file(name, **options)
        except InputError as error:
            files.append(
                {"input": redact_path(name if isinstance(name, str) else name[0]), "error": str(error)}
            )
            errors.append(str(error))
            continue
        files.append(fields := asdict(inspection))
        if max_haze is not None and (inspection.haze or 0) > max_haze:
            errors.append(
                f"{inspection.input} has a haze level of {inspection.haze}, above {max_haze}; use tsdehaze run."
            )
        if not as_json:
            for warning in fields.pop("warnings"):
                log.warning("%s", warning)
            metrics = fields.pop("metrics")
            for key in ("product", "exposure"):
                if fields[key] is None:
                    del fields[key]
            print_fields(fields | metrics)
            click.echo()
    if as_json:
        click.echo(json.dumps({"version": FORMAT_VERSION, "files": files}, indent=1))
    for message in errors:
        log.error("%s", message)
    if errors:
        raise SystemExit(1)
