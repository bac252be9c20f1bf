"""`tsdehaze batch`."""

import re
from pathlib import PurePath
from typing import Any

import click

from tsdehaze.cli.console import add_verbosity_options, log, open_progress_display, print_fields
from tsdehaze.cli.options import JobCommand


def _parse_shard(ctx: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]+)[/,]([0-9]+)", text)):
        raise click.BadParameter(f"{text!r} is not I/N, such as 2/8.")
    return int(match[1]), int(match[2])


def _suggest_glob(paths: tuple[str, ...]) -> str:
    parts = [PurePath(path).parts or (".",) for path in paths]
    directories = [
        names[0] if len(set(names)) == 1 else "*"
        for names in zip(*(item[:-1] for item in parts), strict=False)
    ]
    recursion = ["**"] if len(set(map(len, parts))) > 1 else []
    suffixes = {PurePath(path).suffix for path in paths}
    return str(PurePath(*directories, *recursion, "*" + (suffixes.pop() if len(suffixes) == 1 else "")))


@click.command("batch", cls=JobCommand)
@click.argument("sources", metavar="SOURCE", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--out", "-o", type=click.Path(), metavar="DIR", required=True, help="Output directory or tile store."
)
@click.option("--shard", metavar="I/N", callback=_parse_shard, help="Process only shard I (1-based) of N.")
@click.option("--min-haze", type=float, metavar="0..1", help="Write inputs with less haze unchanged.")
@click.option("--keep-format", is_flag=True, help="Write JPEG, PNG and JPEG 2000 inputs in their own format.")
@add_verbosity_options
def command(sources: tuple[str, ...], out: str, **options: Any) -> None:
    """Dehaze an archive: a directory, a quoted glob, a list file, or an s3://, gs:// or az:// prefix.

    A rerun skips outputs that are up to date. The exit status is 1 if any file failed.

    \b
    Examples:
      tsdehaze batch archive --out clean --report report.json
      tsdehaze batch s3://imagery/archive --out s3://imagery/clean
      tsdehaze batch Orthophotos --out clean/Orthophotos
      tsdehaze batch "archive/**/*.jp2" --out scenery --format cdb --shard 1/4
    """
    if len(sources) > 1:
        raise click.UsageError(
            f"batch takes one SOURCE, and got {len(sources)}. If the shell expanded a glob, quote it: "
            f'tsdehaze batch "{_suggest_glob(sources)}" --out {out}. To join them into one output, use tsdehaze run.'
        )
    from tsdehaze.jobs.batch.job import dehaze_batch
    from tsdehaze.pipeline.report import describe_counts

    with open_progress_display() as progress:
        results = dehaze_batch(sources[0], out, progress=progress, **options)
    if options["dry_run"]:
        names = "expected_bytes", "expected_seconds"
        totals = {name: round(sum(result.details.get(name, 0) for result in results)) for name in names}
        print_fields({"files": describe_counts(results), "output": out, **totals})
    else:
        log.info("%s.", describe_counts(results))
    if any(result.status == "failed" for result in results):
        raise SystemExit(1)
