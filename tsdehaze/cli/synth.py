"""`tsdehaze synth`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tsdehaze.cli.console import add_verbosity_options, open_progress_display
from tsdehaze.cli.options import NumberList
from tsdehaze.core.errors import OptionError

_PATH = click.Path(path_type=Path)


@click.command("synth")
@click.argument("inputs", nargs=-1, required=True, type=_PATH)
@click.option(
    "--out", type=_PATH, required=True, help="Directory for the dataset, or with --mosaic a GeoTIFF."
)
@click.option(
    "--protocol", type=click.Choice(["atmospheric", "dmrsi", "uav"]), default="atmospheric", show_default=True
)
@click.option("--size", type=click.IntRange(16), default=512, show_default=True, help="Tile size in pixels.")
@click.option(
    "--levels",
    type=click.IntRange(1, 10),
    default=10,
    show_default=True,
    help="Maximum number of pyramid levels.",
)
@click.option(
    "--variants", type=click.IntRange(1), help="Variants of a tile per haze type.  [default: the protocol's]"
)
@click.option(
    "--test-share",
    type=click.FloatRange(0, 1),
    default=0.2,
    show_default=True,
    help="Fraction of the inputs for test/, split by scene.",
)
@click.option("--terrain", default="", help="Label for inputs that no manifest.csv labels.")
@click.option(
    "--mosaic",
    type=click.Choice(["smooth", "atmospheric", "mist", "hazy", "uav"]),
    help="Add this haze to one raster instead of writing pairs.",
)
@click.option("--reference", type=_PATH, help="A clear raster: cut real pairs from it and the hazy INPUTS.")
@click.option(
    "--range",
    "value_range",
    type=NumberList(float, "0,3000"),
    metavar="BLACK,WHITE",
    help="With --reference: its pixel values of black and white.  [default: from the data]",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--overwrite", is_flag=True, help="Replace an existing dataset or mosaic.")
@add_verbosity_options
def command(
    inputs: tuple[Path, ...],
    out: Path,
    mosaic: str | None,
    reference: Path | None,
    value_range: tuple[float, float] | None,
    seed: int,
    overwrite: bool,
    **dataset_options: Any,
) -> None:
    """Make hazy and clear pairs from clear imagery, or from two dates.

    INPUTS are clear 8-bit rasters, or directories of them. The same seed gives the same pixels. With --reference,
    INPUTS are hazy rasters of any data type that overlap it.
    """
    if value_range and not reference:
        raise OptionError("--range is for real pairs; add --reference, or drop it.")
    if reference:
        _reject_options(["mosaic", "protocol", "levels", "variants", "seed"], "synthetic haze", "--reference")
    if mosaic:
        _reject_options(dataset_options, "sets of pairs", "--mosaic")
        if len(inputs) > 1:
            raise OptionError("--mosaic takes one raster; join several with gdalbuildvrt.")
        from tsdehaze.experiments.synthetic_mosaic import write_hazy_mosaic

        with open_progress_display() as progress_callback:
            write_hazy_mosaic(
                inputs[0],
                out,
                haze=mosaic,
                seed=seed,
                overwrite=overwrite,
                progress_callback=progress_callback,
            )
        click.echo(out)
        return
    with open_progress_display() as progress_callback:
        if reference:
            from tsdehaze.experiments.date_pairs import DatePairOptions, cut_date_pairs

            size, test_share, terrain = (dataset_options[name] for name in ("size", "test_share", "terrain"))
            options = DatePairOptions(size, test_share, terrain, value_range)
            counts = cut_date_pairs(
                inputs, reference, out, options, overwrite=overwrite, progress_callback=progress_callback
            )
        else:
            from tsdehaze.experiments.synthetic_pairs import SynthOptions, synthesise_pairs

            counts = synthesise_pairs(
                inputs,
                out,
                SynthOptions(seed=seed, **dataset_options),
                overwrite=overwrite,
                progress_callback=progress_callback,
            )
    for split, count in counts.items():
        click.echo(f"{out / split}: {count} pairs")


def _reject_options(names: Iterable[str], purpose: str, mode_flag: str) -> None:
    get_source = click.get_current_context().get_parameter_source
    if specified := [name for name in names if get_source(name) is not ParameterSource.DEFAULT]:
        raise OptionError(f"--{specified[0].replace('_', '-')} is for {purpose}; drop it or {mode_flag}.")
