"""`tsdehaze run`."""

from typing import Any

import click

from tsdehaze.cli.console import add_verbosity_options, log, open_progress_display, print_fields
from tsdehaze.cli.options import FILE, JobCommand


@click.command("run", cls=JobCommand)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--out", "-o", type=click.Path(), metavar="PATH", required=True, help="Output file or directory."
)
@click.option("--save-field", type=FILE, metavar="FILE", help="Also write the haze field, a small GeoTIFF.")
@click.option("--field", metavar="FILE", help="Use a saved field instead of estimating one.")
@add_verbosity_options
def command(inputs: tuple[str, ...], out: str, **options: Any) -> None:
    """Dehaze a raster, or several as one mosaic.

    An input may also be a satellite product as delivered, or a directory of tiles.

    \b
    Examples:
      tsdehaze run hazy.tif --out clean.tif
      tsdehaze run west.tif east.tif --out tiles --format xyz --preview check.html
    """
    from tsdehaze.jobs.run import dehaze_file

    with open_progress_display() as progress:
        result = dehaze_file(inputs, out, progress=progress, **options)
    if result.status == "planned":
        print_fields({"input": result.input, "output": result.output, **result.details})
    else:
        haze = "" if result.haze is None else f"; the haze level was {result.haze:.2f}"
        log.info("Wrote %s in %.1f s%s.", out, result.seconds, haze)
