"""The haze field as a GeoTIFF with one pixel per cell (--save-field and --field)."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.dehaze.field import GAIN, LOG_SIGMA, PLANE_COUNT, Field
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.bands import RGB
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.io.source import open_source
from tsdehaze.raster.profile import Band, Block, Georeference, Raster, RasterProfile
from tsdehaze.raster.value_range import ValueRange

FORMAT_VERSION = 2  # adds `acquisitions`; a single field is still written as version 1
_TAG = "TSDEHAZE_FIELD"
_BAND_NAMES = (*(f"{part} {colour}" for part in ("offset", "gain") for colour in RGB), "doubt")


@dataclass(frozen=True)
class FieldRaster:
    """Adapts a field to the `Raster` protocol for writing."""

    profile: RasterProfile
    field: Field
    cells: Rect

    @classmethod
    def from_field(cls, field: Field, image: RasterProfile, haze: float | None) -> "FieldRaster":
        return cls(create_field_profile(image, haze), field, get_field_rect(image))

    def read(self, rect: Rect) -> Block:
        return Block(
            self.field.read(rect.translate(self.cells.top, self.cells.left)).transpose(1, 2, 0).copy()
        )


@dataclass(frozen=True)
class SavedField:
    """Adapts a saved GeoTIFF to the `Field` protocol. `value_range` is None if it was saved for another dtype."""

    raster: Raster
    cells: Rect
    value_range: ValueRange | None
    haze: float | None
    name: str
    acquisitions: Sequence[Mapping[str, Any]] = ()
    band_group: int = 0  # selects one of several groups of PLANE_COUNT bands

    def read(self, rect: Rect) -> np.ndarray:
        pixels = self.raster.read(rect.translate(-self.cells.top, -self.cells.left)).pixels
        field = pixels.transpose(2, 0, 1)[self.band_group * PLANE_COUNT :][:PLANE_COUNT]
        if not (np.isfinite(field[:LOG_SIGMA]).all() and (field[GAIN] > 0).all()):
            raise InputError(
                f"{self.name} has invalid cells or gains that are not positive; save the field again."
            )
        return field


def create_field_profile(
    image: RasterProfile, haze: float | None = None, acquisitions: Sequence[Mapping[str, Any]] = ()
) -> RasterProfile:
    cells = get_field_rect(image)
    top, left = _get_field_origin(image)
    transform = (
        (image.georeference.transform or Affine.identity())
        @ Affine.translation(left, top)
        @ Affine.scale(CELL_SIZE)
    )
    metadata = {
        "image": {"height": image.height, "width": image.width, "dtype": image.dtype},
        "corner": [top, left],
        "tone": asdict(image.value_range),
        "haze": haze,
        **({"acquisitions": acquisitions} if acquisitions else {}),
    }
    group_count = 1 + max((entry["band_group"] for entry in acquisitions), default=0)
    tags = {key: value for key, value in image.tags.get("", {}).items() if key.startswith("TSDEHAZE_")}
    return RasterProfile(
        *cells.shape,
        "float32",
        tuple(Band(description=name) for name in _BAND_NAMES * group_count),
        colour_bands=(0,),
        georeference=Georeference(image.georeference.crs, transform),
        tags={"": tags | {_TAG: dump_versioned_json(metadata, FORMAT_VERSION if acquisitions else 1)}},
    )


def open_field(path: Path | str, image: RasterProfile) -> SavedField:
    source = open_source(path, bands=(1,), is_imagery=False)
    text = source.profile.tags.get("", {}).get(_TAG)
    if text is None or len(source.profile.bands) % PLANE_COUNT:
        raise InputError(f"{path} is not a haze field; give --field a file that --save-field wrote.")
    height, width, dtype, value_range, haze, acquisitions = parse_versioned_json(
        text,
        _parse_metadata,
        name=path,
        max_version=FORMAT_VERSION,
        error_type=InputError,
        remedy="save the field again",
    )
    expected = create_field_profile(image)
    saved_transform, expected_transform = (
        source.profile.georeference.transform,
        expected.georeference.transform,
    )
    if (
        (height, width) != image.bounds.shape
        or source.profile.bounds != expected.bounds
        or source.profile.georeference.crs != image.georeference.crs
        or not (
            saved_transform
            and expected_transform
            and (~saved_transform @ expected_transform).almost_equals(Affine.identity(), 1e-3)
        )
    ):
        raise InputError(
            f"{path} was made for a raster of another size or position ({width} x {height} px); "
            "drop --field to re-estimate the haze."
        )
    return SavedField(
        source,
        get_field_rect(image),
        value_range if dtype == image.dtype else None,
        haze,
        str(path),
        acquisitions,
    )


def _parse_metadata(
    metadata: dict[str, Any], version: int
) -> tuple[int, int, str, ValueRange, float | None, list[Any]]:
    image = metadata["image"]
    return (
        image["height"],
        image["width"],
        image["dtype"],
        ValueRange(**metadata["tone"]),
        metadata["haze"],
        metadata.get("acquisitions", []),
    )


def get_field_rect(image: RasterProfile) -> Rect:
    """Return the image's cells, with a one-cell margin for interpolation."""
    return get_global_extent(image).scale_down(CELL_SIZE).pad(1)


def _get_field_origin(image: RasterProfile) -> tuple[int, int]:
    """Return the image row and column of the field's top left corner."""
    extent, covered = get_global_extent(image), get_field_rect(image).scale_up(CELL_SIZE)
    return covered.top - extent.top, covered.left - extent.left
