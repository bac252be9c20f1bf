"""Curves against the training step, drawn with Pillow."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tsdehaze.core.files import replace_atomically

_WIDTH, _HEIGHT, _MARGIN = 720, 300, 60


def _draw_panel(title: str, points: np.ndarray) -> Image.Image:
    panel = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw = ImageDraw.Draw(panel)
    left, top, right, bottom = _MARGIN, _MARGIN // 2, _WIDTH - _MARGIN // 2, _HEIGHT - _MARGIN // 2
    low = np.array([0, points[:, 1].min()])
    span = np.maximum(points.max(0) - low, 1e-9)
    draw.text((left, top - 6), title, "black", anchor="ls")
    for fraction in np.linspace(0, 1, 5):
        step, value = low + fraction * span
        x, y = left + fraction * (right - left), bottom + fraction * (top - bottom)
        draw.line([(left, y), (right, y)], "lightgrey")
        draw.text((left - 6, y), f"{value:.4g}", "black", anchor="rm")
        draw.text((x, bottom + 6), f"{step:.0f}", "black", anchor="mt")
    positions = (left, bottom) + (points - low) / span * (right - left, top - bottom)
    draw.line(positions.flatten().tolist(), "steelblue", 2)
    for position in positions.tolist():
        draw.circle(position, 3, "steelblue")
    return panel


def plot_curves(path: Path, curves: Mapping[str, Sequence[tuple[int, float]]]) -> None:
    """Write a PNG with one panel per non-empty curve."""
    panels = [np.asarray(_draw_panel(title, np.array(points))) for title, points in curves.items() if points]
    with replace_atomically(path) as partial_path:
        Image.fromarray(np.concatenate(panels)).save(partial_path, "PNG")
