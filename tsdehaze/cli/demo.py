"""`tsdehaze demo`."""

import click

from tsdehaze.cli.console import add_verbosity_options, log, open_progress_display


@click.command("demo")
@click.option("--out", "-o", metavar="DIR", default="demo", show_default=True, help="Output directory.")
@click.option("--overwrite", is_flag=True, help="Replace files that a previous demo did not write.")
@add_verbosity_options
def command(out: str, overwrite: bool) -> None:
    """Dehaze a bundled Landsat scene, and preview the result."""
    from tsdehaze.jobs.demo import CREDIT, run_demo

    with open_progress_display() as progress:
        paths = run_demo(out, overwrite=overwrite, progress=progress)
    log.info(CREDIT)
    click.echo("\n".join(map(str, paths)))
