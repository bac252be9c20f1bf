"""`tsdehaze eval`."""

from pathlib import Path

import click

from tsdehaze.cli.console import add_verbosity_options, open_progress_display
from tsdehaze.nets.devices import DEVICES, resolve_device

_PATH = click.Path(path_type=Path)


@click.command("eval")
@click.argument("data", type=_PATH)
@click.option("--model", "models", multiple=True, metavar="NAME|PATH", help="Repeatable.  [default: field]")
@click.option("--results", multiple=True, type=_PATH, help="Directory of another tool's results. Repeatable.")
@click.option("--clear", is_flag=True, help="The images are clear: use each as its own reference.")
@click.option(
    "--agreement", is_flag=True, help="Dehaze clear/ too, and score the two dates against each other."
)
@click.option(
    "--by",
    multiple=True,
    type=click.Choice(["haze", "terrain", "resolution", "scene", "image"]),
    help="Also give the means of these groups.",
)
@click.option("--every", type=click.IntRange(1), default=1, metavar="N", help="Score every Nth image only.")
@click.option("--lpips", is_flag=True, help="Add LPIPS-VGG. Downloads VGG-16 once, unless --vgg is given.")
@click.option("--vgg", type=_PATH, help="VGG-16 as a safetensors file. Implies --lpips.")
@click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv"]), default="table", show_default=True
)
@click.option("--out", type=_PATH, help="Write the scores to this file, not to standard output.")
@click.option("--sheet", type=_PATH, help="Write a contact sheet to this PNG file.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", show_default=True)
@click.option("--overwrite", is_flag=True, help="Replace --out and --sheet.")
@add_verbosity_options
def command(
    data: Path,
    models: tuple[str, ...],
    results: tuple[Path, ...],
    clear: bool,
    agreement: bool,
    by: tuple[str, ...],
    every: int,
    lpips: bool,
    vgg: Path | None,
    form: str,
    out: Path | None,
    sheet: Path | None,
    device: str,
    overwrite: bool,
) -> None:
    """Score models, or other tools' results.

    If DATA holds hazy/ and clear/, the scores are PSNR and SSIM. If it holds just images, they are mean
    gradient, edge strength, entropy and variance.
    """
    from tsdehaze.experiments.contact_sheet import ContactSheet
    from tsdehaze.experiments.evaluation import Evaluation, evaluate_methods
    from tsdehaze.experiments.scores import FORMATTERS, summarise_scores
    from tsdehaze.pipeline.documents import write_document
    from tsdehaze.pipeline.preflight import check_document

    output_paths = [check_document(path, None, overwrite=overwrite) for path in (out, sheet) if path]
    models = models if models or results else ("field",)
    evaluation = Evaluation(data, models, results, clear, every, device, output_paths, agreement)
    contact_sheet = ContactSheet() if sheet else None
    lpips_metric = None
    if lpips or vgg:
        from tsdehaze.experiments.lpips import load_lpips  # the only score that needs torch

        lpips_metric = load_lpips(vgg, resolve_device(device))
    with open_progress_display() as progress_callback:
        scores = evaluate_methods(
            evaluation, lpips=lpips_metric, sheet=contact_sheet, progress_callback=progress_callback
        )
    text = FORMATTERS[form](summarise_scores(scores, by))
    if out:
        write_document(out, text)
    else:
        click.echo(text, nl=False)
    if contact_sheet and sheet:
        contact_sheet.save(sheet)
