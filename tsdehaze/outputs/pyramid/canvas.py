"""The image that the renderer assembles from tiles."""

from collections.abc import Callable

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.outputs import images
from tsdehaze.outputs.images import Image, composite_over, is_opaque


class Canvas:
    """Assembles a tile from parts, and loads the background only if some of it is visible."""

    def __init__(self, rect: Rect, load_background: Callable[[], Image | None]) -> None:
        self._rect, self._load_background = rect, load_background
        self._background: list[Image | None] = []
        self._pixels: Image | None = None
        self._gaps: list[Rect] = []

    def composite_part(self, rect: Rect, part: Image | None) -> None:
        self.put(
            rect,
            part if part is None or is_opaque(part) else composite_over(part, self._get_background(rect)),
        )

    def put(self, rect: Rect, part: Image | None) -> None:
        if part is None:
            self._gaps.append(rect)
        elif rect == self._rect:
            self._pixels = part
        else:
            if self._pixels is None:
                self._pixels = np.empty((*self._rect.shape, part.shape[2]), np.uint8)
            elif self._pixels.shape[2] != part.shape[2]:
                self._pixels, part = images.add_alpha(self._pixels), images.add_alpha(part)
            self._pixels[rect.to_slices(self._rect)] = part

    def build_image(self) -> Image | None:
        for rect in self._gaps:
            part = self._get_background(rect)
            self.put(rect, np.zeros((*rect.shape, 4), np.uint8) if part is None else part)
        return None if self._pixels is None else images.drop_opaque_alpha(self._pixels)

    def _get_background(self, rect: Rect) -> Image | None:
        self._background = self._background or [self._load_background()]
        return None if self._background[0] is None else self._background[0][rect.to_slices(self._rect)]
