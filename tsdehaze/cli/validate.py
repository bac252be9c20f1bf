"""`tsdehaze validate`."""

import click

from tsdehaze.cli.console import add_verbosity_options, open_progress_display

_MAX_PRINTED_ERRORS = 20


@click.command("validate")
@click.argument("path", type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option(
    "--upgrade", is_flag=True, help="First migrate a store of an earlier release, and rewrite its metadata."
)
@add_verbosity_options
def command(path: str, as_json: bool, upgrade: bool) -> None:
    """Check a written output, and exit with 1 if it is invalid.

    Checks names, sizes, parent tiles and the rules of the format's consumers, and decodes every tile.
    """
    import json
    from dataclasses import asdict

    from tsdehaze.jobs.validate import validate

    with open_progress_display() as progress_callback:
        result = validate(path, upgrade=upgrade, progress=progress_callback)
    if as_json:
        click.echo(json.dumps({"version": 1, "ok": result.ok, **asdict(result)}, indent=1))
    else:
        for message in result.faults[:_MAX_PRINTED_ERRORS]:
            click.echo(message)
        for message in result.warnings[:_MAX_PRINTED_ERRORS]:
            click.echo(f"Warning: {message}")
        click.echo(f"{path}: {result.format}, {result.checked:,} checked, faults: {result.fault_count:,}")
    click.get_current_context().exit(0 if result.ok else 1)
