"""The acquisitions of a mosaic on its page: the seamline overlay and the table."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import cv2
import numpy as np

_MAX_NUMBERED_ACQUISITIONS = 200
_MAX_ROWS, _MAX_INPUT_NAMES = 500, 3


def render_seamlines(indices: np.ndarray, step: int) -> str:
    """Return SVG elements for a map of acquisition indices (-1 at nodata) that has one value per `step` pixels."""
    segments = []
    for values, template in ((indices, "M{1} {0}H{2}"), (indices.T, "M{0} {1}V{2}")):
        is_seamline = (values[1:] != values[:-1]) & (np.minimum(values[1:], values[:-1]) >= 0)
        lines, ends = np.nonzero(np.diff(is_seamline, prepend=False, append=False))
        runs = np.column_stack([lines[::2] + 1, ends[::2], ends[1::2]]) * step
        segments += [template.format(*run) for run in runs.tolist()]
    numbers = [
        f'<text x="{(column + 0.5) * step}" y="{(row + 0.5) * step}">{index + 1}</text>'
        for index, row, column in _find_anchors(indices)
    ]
    return f'<path class="seamlines" d="{"".join(segments)}"/>{"".join(numbers)}'


def _find_anchors(indices: np.ndarray) -> list[tuple[int, int, int]]:
    """Return each acquisition's index, and the row and column that are furthest from its boundary."""
    is_interior = np.zeros(np.add(indices.shape, 2), np.uint8)
    is_interior[1:-2, 1:-2] = (indices[:-1, :-1] == indices[1:, :-1]) & (
        indices[:-1, :-1] == indices[:-1, 1:]
    )
    distances = cv2.distanceTransform(is_interior, cv2.DIST_L2, cv2.DIST_MASK_5)[1:-1, 1:-1].ravel()
    order = np.argsort(-distances)
    values, positions = np.unique(indices.ravel()[order], return_index=True)
    anchors = np.column_stack([values, *np.unravel_index(order[positions], indices.shape)])[values >= 0]
    return anchors.tolist() if len(anchors) <= _MAX_NUMBERED_ACQUISITIONS else []


def render_acquisition_table(entries: Sequence[Mapping[str, Any]]) -> str:
    """`entries` are those of the report. Of too many, those with the largest remaining steps are listed."""
    ranked = sorted(range(len(entries)), key=lambda index: -(entries[index]["remaining_step"] or 0))
    rows = []
    for index in sorted(ranked[:_MAX_ROWS]):
        entry = entries[index]
        names = [Path(name).name for name in entry["inputs"]]
        if len(names) > _MAX_INPUT_NAMES:
            names[_MAX_INPUT_NAMES:] = [f"and {len(names) - _MAX_INPUT_NAMES} more"]
        cells = (
            index + 1,
            ", ".join(names),
            entry["label"],
            None if entry["haze"] is None else f"{entry['haze']:.2f}",
            ", ".join(f"{gain:.3f}" for gain in entry["gain"]),
            ", ".join(f"{offset:.3g}" for offset in entry["offset"]),
            entry["remaining_step"],
        )
        rows.append("".join(f"<td>{escape('' if cell is None else str(cell))}</td>" for cell in cells))
    titles = ("Number", "Inputs", "Label", "Haze", "Gain (RGB)", "Offset (RGB)", "Remaining step")
    rows.insert(0, "".join(f"<th>{title}</th>" for title in titles))
    note = f": the {_MAX_ROWS} of {len(entries):,} with the largest steps" if len(entries) > _MAX_ROWS else ""
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<section id="acquisitions"><h2>Acquisitions{note}</h2><div><table>{table}</table></div></section>'
    )
