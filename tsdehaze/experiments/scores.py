"""Per-image scores, their means by group, and output formats."""

import csv
import io
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

import numpy as np

from tsdehaze.learn.data.dataset import LabelledImage

FORMAT_VERSION = 1
_UNKNOWN = "unknown"
_DECIMALS = {"ssim": 3, "lpips_vgg": 3, "variance": 0, "seconds_per_mpx": 3}


def _format_resolution_group(image: LabelledImage) -> str:
    """Round the resolution to the nearest power of two, in metres."""
    metres = image.resolution or 0
    return f"{2 ** round(math.log2(metres)):g} m" if 0 < metres < math.inf else _UNKNOWN


GROUPINGS: dict[str, Callable[[LabelledImage], str]] = {
    "haze": lambda image: image.haze or _UNKNOWN,
    "terrain": lambda image: image.terrain or _UNKNOWN,
    "resolution": _format_resolution_group,
    "scene": lambda image: image.scene,
    "image": lambda image: image.path.name,
}


@dataclass(frozen=True)
class Score:
    """The metrics of one method on one image."""

    method: str
    image: LabelledImage
    values: dict[str, float]


@dataclass(frozen=True)
class Summary:
    """One method's means over a group of images. `psnr_p5` is the 5th percentile."""

    by: str
    group: str
    method: str
    images: int
    values: dict[str, float]


def _summarise_group(by: str, group: str, scores: Sequence[Score]) -> Summary:
    values = {}
    for name in scores[0].values:
        column = [score.values[name] for score in scores]
        values[name] = fmean(column)
        if name == "psnr":
            values["psnr_p5"] = float(np.percentile(column, 5))
    return Summary(by, group, scores[0].method, len(scores), values)


def summarise_scores(scores: Sequence[Score], groupings: Sequence[str] = ()) -> list[Summary]:
    """The overall means, then those of each grouping."""
    summaries = []
    for by in ("all", *groupings):
        groups: dict[tuple[str, str], list[Score]] = {}
        for score in scores:
            groups.setdefault(
                ("all" if by == "all" else GROUPINGS[by](score.image), score.method), []
            ).append(score)
        for (group, _), members in sorted(groups.items(), key=lambda item: _get_sort_key(by, item[0][0])):
            summaries.append(_summarise_group(by, group, members))
    return summaries


def _get_sort_key(by: str, group: str) -> tuple[bool, float, str]:
    metres = float(group.removesuffix(" m")) if by == "resolution" and group != _UNKNOWN else 0
    return group == _UNKNOWN, metres, group


def _list_columns(summaries: Sequence[Summary]) -> list[str]:
    return list(dict.fromkeys(name for summary in summaries for name in summary.values))


def format_csv_rows(rows: Iterable[Sequence[object]]) -> str:
    """Prefix an apostrophe to strings that a spreadsheet would evaluate as formulas."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


def format_csv(summaries: Sequence[Summary]) -> str:
    columns = _list_columns(summaries)
    rows = [
        [summary.by, summary.group, summary.method, summary.images, *map(summary.values.get, columns)]
        for summary in summaries
    ]
    return format_csv_rows([["by", "group", "method", "images", *columns], *rows])


def format_json(summaries: Sequence[Summary]) -> str:
    return (
        json.dumps({"format_version": FORMAT_VERSION, "scores": list(map(asdict, summaries))}, indent=1)
        + "\n"
    )


def format_table(summaries: Sequence[Summary]) -> str:
    """Markdown, aligned so that it also reads well on a terminal."""
    columns = _list_columns(summaries)
    rows = [["group", "method", "images", *columns]]
    for summary in summaries:
        values = summary.values
        cells = [f"{values[name]:.{_DECIMALS.get(name, 2)}f}" if name in values else "" for name in columns]
        labels = [label.replace("|", r"\|") for label in (summary.group, summary.method)]
        rows.append([*labels, str(summary.images), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)


FORMATTERS: dict[str, Callable[[Sequence[Summary]], str]] = {
    "table": format_table,
    "json": format_json,
    "csv": format_csv,
}
