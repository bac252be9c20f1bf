"""`tsdehaze train`."""

from pathlib import Path

import click

from tsdehaze.cli.console import add_verbosity_options, log, open_progress_display
from tsdehaze.nets.devices import DEVICES


@click.command("train")
@click.argument("recipe", type=click.Path(path_type=Path))
@click.option(
    "--data", type=click.Path(path_type=Path), required=True, help="Directory of images, or of pairs."
)
@click.option(
    "--pairs",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Directory of real hazy/ and clear/ pairs to mix in. Repeatable.",
)
@click.option(
    "--veils",
    multiple=True,
    type=click.Path(path_type=Path),
    help="As --pairs, but use only their haze, over the images of --data. Repeatable.",
)
@click.option(
    "--out", type=click.Path(path_type=Path), required=True, help="Directory for the weights and the log."
)
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key of the recipe.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", show_default=True)
@click.option("--overwrite", is_flag=True, help="Replace the run in --out, finished or not.")
@add_verbosity_options
def command(
    recipe: Path,
    data: Path,
    pairs: tuple[Path, ...],
    veils: tuple[Path, ...],
    out: Path,
    overrides: tuple[str, ...],
    device: str,
    overwrite: bool,
) -> None:
    """Train or fine-tune a network from a recipe.

    RECIPE is a TOML file, or the name of an installed one such as field. The same command resumes a run that
    was stopped. Use the result with --model OUT/model.safetensors.
    """
    from tsdehaze.learn.recipe import read_recipe
    from tsdehaze.learn.training import WEIGHTS_FILE, train_network

    with open_progress_display() as progress_callback:
        train_network(
            read_recipe(recipe, overrides),
            data,
            out,
            pair_directories=pairs,
            veil_directories=veils,
            device=device,
            overwrite=overwrite,
            progress_callback=progress_callback,
            log_callback=log.info,
        )
    click.echo(out / WEIGHTS_FILE)
