"""Results side by side: a row for each image and a column for each method."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tsdehaze.core.files import replace_atomically

MAX_ROWS = 24
_PANEL_SIZE, _CAPTION_HEIGHT, _GAP = 256, 16, 4


class ContactSheet:
    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []

    def add_row(self, panels: list[tuple[str, np.ndarray]]) -> None:
        """Each panel is a caption and a (3, H, W) uint8 image."""
        self._rows.append(np.concatenate([_draw_panel(*panel) for panel in panels], 1))

    def save(self, path: Path) -> None:
        with replace_atomically(path) as partial_path:
            Image.fromarray(np.concatenate(self._rows)).save(partial_path, "PNG")


def _draw_panel(caption: str, image: np.ndarray) -> np.ndarray:
    panel = Image.new("RGB", (_PANEL_SIZE + _GAP, _PANEL_SIZE + _CAPTION_HEIGHT + _GAP), "white")
    panel.paste(
        ImageOps.contain(Image.fromarray(image.transpose(1, 2, 0)), (_PANEL_SIZE, _PANEL_SIZE)),
        (0, _CAPTION_HEIGHT),
    )
    ImageDraw.Draw(panel).text((0, 2), caption, "black")
    return np.asarray(panel)
