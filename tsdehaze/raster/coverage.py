"""Which parts of a sparse raster can hold valid pixels, so that writers skip the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.raster.profile import RasterProfile

_MAX_SPARSE_FRACTION = 0.75


@dataclass(frozen=True)
class Coverage:
    """Every pixel outside `index` is invalid, and at most `fraction` of all pixels are valid.

    An `index` of None covers the whole raster.
    """

    index: RectIndex | None = None
    fraction: float = 1.0

    @classmethod
    def from_rects(cls, profile: RasterProfile, rects: Sequence[Rect]) -> "Coverage":
        """`rects` cover every valid pixel once."""
        fraction = sum(rect.area for rect in rects) / profile.bounds.area
        is_sparse = profile.supports_nodata and 0 < fraction <= _MAX_SPARSE_FRACTION
        return cls(RectIndex(rects), fraction) if is_sparse else cls()

    def intersects(self, rect: Rect) -> bool:
        return self.index is None or bool(self.index.find_intersecting(rect))


FULL_COVERAGE = Coverage()
