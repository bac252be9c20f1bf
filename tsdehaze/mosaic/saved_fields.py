"""Saved fields of version 2, which hold one field for each acquisition of a mosaic.

The GeoTIFF has several groups of seven bands. Acquisitions whose rectangles are disjoint share a group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.dehaze.estimation.saved_field import SavedField, create_field_profile, get_field_rect
from tsdehaze.dehaze.field import PLANE_COUNT, Field, create_identity_field
from tsdehaze.mosaic.acquisitions import Acquisition
from tsdehaze.mosaic.regions import Region
from tsdehaze.raster.io.header import MAX_BANDS
from tsdehaze.raster.profile import Block, RasterProfile

_MARGIN = 2  # cells around an acquisition that interpolation reads


@dataclass(frozen=True)
class AcquisitionFieldRaster:
    profile: RasterProfile
    fields: Sequence[Field]
    index: RectIndex  # of the fields' rectangles, in global cells
    band_groups: Sequence[int]
    cells: Rect

    @classmethod
    def from_acquisitions(
        cls, acquisitions: Sequence[Acquisition], image: RasterProfile, haze: float | None
    ) -> "AcquisitionFieldRaster":
        index = RectIndex([acquisition.cell_rect.pad(_MARGIN) for acquisition in acquisitions])
        band_groups: list[int] = []
        for position, rect in enumerate(index.rects):
            taken = {band_groups[other] for other in index.find_intersecting(rect) if other < position}
            band_groups.append(next(group for group in count() if group not in taken))
        if (max(band_groups) + 1) * PLANE_COUNT > MAX_BANDS:
            raise OutputError(f"Over {MAX_BANDS // PLANE_COUNT} acquisitions overlap; omit --save-field.")
        entries = [
            {
                "band_group": group,
                "regions": [(region.layer_index, region.label) for region in acquisition.regions],
            }
            for group, acquisition in zip(band_groups, acquisitions, strict=True)
        ]
        fields = [acquisition.field for acquisition in acquisitions]
        return cls(
            create_field_profile(image, haze, entries), fields, index, band_groups, get_field_rect(image)
        )

    def read(self, rect: Rect) -> Block:
        rect = rect.translate(self.cells.top, self.cells.left)
        planes = np.stack([create_identity_field(rect.shape)] * (max(self.band_groups) + 1))
        for index in self.index.find_intersecting(rect):
            common = self.index.rects[index].intersect(rect)
            planes[self.band_groups[index], :, *common.to_slices(rect)] = self.fields[index].read(common)
        return Block(planes.reshape(-1, *rect.shape).transpose(1, 2, 0).copy())


def assign_saved_fields(
    saved: SavedField, regions: Sequence[Region]
) -> tuple[list[list[Region]], list[Field]]:
    """Return the regions and the field of each saved acquisition. A field of version 1 covers all regions."""
    if not saved.acquisitions:
        return [list(regions)], [saved]
    by_key = {(region.layer_index, region.label): region for region in regions}
    if by_key.keys() != {tuple(key) for entry in saved.acquisitions for key in entry["regions"]}:
        raise InputError(
            f"{saved.name} was saved for other acquisitions; give the same inputs, in the same order, and the same "
            "--seamlines and --cloud-mask, or omit --field."
        )
    groups = [
        [by_key[layer_index, label] for layer_index, label in entry["regions"]]
        for entry in saved.acquisitions
    ]
    return groups, [replace(saved, band_group=entry["band_group"]) for entry in saved.acquisitions]
