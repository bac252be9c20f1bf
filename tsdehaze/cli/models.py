"""`tsdehaze models`."""

import json
from pathlib import Path

import click

from tsdehaze.cli.console import add_verbosity_options, open_progress_display


@click.group("models", invoke_without_command=True)
@click.option("--model", "names", multiple=True, metavar="NAME|PATH", help="Describe this model in full.")
@click.option("--json", "as_json", is_flag=True, help="Print all checkpoint metadata as JSON.")
def command(names: tuple[str, ...], as_json: bool) -> None:
    """List the models that --model can name."""
    if click.get_current_context().invoked_subcommand:
        return
    from tsdehaze.nets.bundled import list_bundled_models
    from tsdehaze.nets.registry import describe_model

    models = [describe_model(name) for name in names or list_bundled_models()]
    if as_json:
        click.echo(json.dumps({"format_version": 1, "models": models}, indent=1))
        return
    for model in models:
        click.echo(f"{model['name']:<12} {model['kind']:<7} {model['values']:>10,}  {model['summary']}")
        for line in model["history"] if names else ():
            click.echo(f"  {line}")


@command.command("k-map")
@click.argument("hazy", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), required=True, help="The GeoTIFF to write.")
@click.option("--model", default="kcnn", show_default=True, metavar="NAME|PATH")
@click.option("--overwrite", is_flag=True, help="Replace --out.")
@add_verbosity_options
def k_map_command(hazy: Path, out: Path, model: str, overwrite: bool) -> None:
    """Save the K(x) map that a kcnn model estimates."""
    from tsdehaze.experiments.k_map import save_k_map

    with open_progress_display() as progress_callback:
        save_k_map(hazy, out, model=model, overwrite=overwrite, progress_callback=progress_callback)
    click.echo(out)
