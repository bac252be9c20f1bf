"""Selection of the colour bands."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.raster.profile import Band

RGB = ("red", "green", "blue")
# Words of descriptions, and names of colour interpretations, that rule out red, green and blue.
_OTHER_BAND_PATTERN = re.compile(
    r"edge|near|infra(red)?|coastal|deep|ultra(violet)?|rededge|re|nir|ir|uv|[slm]wir|tirs?|otherir|thermal|cirrus"
    r"|aerosol|pan(chromatic)?|yellow|cyan|magenta|black|hue|saturation|lightness|cb|cr|ndvi"
)
_SENSOR_BAND_PATTERN = r"(?:\w+_)?B0?(\d+)(?:A|_\d+m)?\b.*"
_RGB_WAVELENGTHS = (650, 550, 475)  # nm
_MAX_WAVELENGTH_ERROR = 45
# Stacks of this many bands start at blue (Sentinel-2 without its 60 m bands) as often as at coastal blue.
_AMBIGUOUS_BAND_COUNTS = (9, 10)


class BandOrderError(InputError):
    """The colour bands cannot be identified without --bands."""


class BandSelection(NamedTuple):
    """Indices of red, green and blue (or of grey). `assumed_convention` is set if metadata did not decide them."""

    bands: tuple[int, ...]
    assumed_convention: str | None = None
    is_unverified: bool = False  # from colour tags or a product name, which the pixel values may contradict


def select_colour_bands(
    name: str,
    bands: Sequence[Band],
    dtype: str,
    band_numbers: Sequence[int] | None,
    product_indices: tuple[int, ...] | None = None,
) -> BandSelection:
    """`band_numbers` (1-based) override the file. Descriptions precede colour tags, which writers often default."""
    if band_numbers:
        if max(band_numbers) > len(bands):
            raise InputError(
                f"{name} has no band {max(band_numbers)}; give --bands numbers from 1 to {len(bands)}."
            )
        return BandSelection(tuple(number - 1 for number in band_numbers))
    data_indices = [index for index, band in enumerate(bands) if band.color_interpretation != "alpha"] or [0]
    labels = [_parse_colour_label(band.description) for band in bands]
    if indices := _find_rgb_indices(labels):
        return BandSelection(indices)
    if len(data_indices) == 1:
        return BandSelection((data_indices[0],))
    colour = _select_by_metadata(bands, product_indices)
    if colour is None:
        if len(data_indices) in _AMBIGUOUS_BAND_COUNTS:
            raise BandOrderError(
                f"{name} does not say which of its {len(bands)} bands are red, green and blue; give --bands 3,2,1 "
                "if it starts at blue (B2 of Sentinel-2), or --bands 4,3,2 if it starts at coastal blue (B1)."
            )
        order, convention = _get_conventional_order(len(data_indices), dtype)
        colour = BandSelection(tuple(data_indices[number - 1] for number in order), convention)
        labels = [
            label or _parse_colour_label(band.color_interpretation)
            for label, band in zip(labels, bands, strict=True)
        ]
    if colour.assumed_convention or colour.is_unverified:
        _check_labels(name, bands, labels, colour)
    return colour


def _select_by_metadata(
    bands: Sequence[Band], product_indices: tuple[int, ...] | None
) -> BandSelection | None:
    numbered = _select_by_sensor_numbers(bands)
    if numbered and not numbered.assumed_convention:
        return numbered
    if indices := _select_by_wavelength(bands):
        return BandSelection(indices)
    tagged = _find_rgb_indices([band.color_interpretation for band in bands])
    if product_indices and tagged in (None, (0, 1, 2)):
        return BandSelection(product_indices, is_unverified=True)
    if numbered and (not tagged or (tagged == (0, 1, 2) != numbered.bands and not _has_ordinal_names(bands))):
        return numbered
    return BandSelection(tagged, is_unverified=True) if tagged else None


def _check_labels(
    name: str, bands: Sequence[Band], labels: Sequence[str | None], colour: BandSelection
) -> None:
    """Reject a selection that uses a labelled band as another colour."""
    if len(colour.bands) == 1:
        return
    has_sensor_numbers = not _has_ordinal_names(bands) and not _select_by_sensor_numbers(bands)
    for index, expected in zip(colour.bands, RGB, strict=True):
        is_other_sensor_band = has_sensor_numbers and re.fullmatch(
            _SENSOR_BAND_PATTERN, bands[index].description or ""
        )
        if labels[index] != expected and (labels[index] or expected in labels or is_other_sensor_band):
            listing = ", ".join(band.description or band.color_interpretation for band in bands[:16])
            raise BandOrderError(
                f"{name} does not have one band each of red, green and blue (its bands are {listing}); give "
                "--bands with the three to treat as red, green and blue, or with one to treat as grey."
            )


def _has_ordinal_names(bands: Sequence[Band]) -> bool:
    """Whether descriptions such as B1, B2, B3 only count the bands of an RGB or RGB+NIR image."""
    return len(bands) <= 4 and all(
        band.description in (None, f"B{number}") for number, band in enumerate(bands, 1)
    )


def _find_rgb_indices(labels: Sequence[str | None]) -> tuple[int, ...] | None:
    return tuple(map(labels.index, RGB)) if all(labels.count(colour) == 1 for colour in RGB) else None


def _parse_colour_label(description: str | None) -> str | None:
    """One of `RGB`, "other", or None if `description` does not identify the band."""
    text = (description or "").strip().lower()
    words = re.findall("[a-z]+", text)
    if text == "n" or any(map(_OTHER_BAND_PATTERN.fullmatch, words)):
        return "other"
    return next((colour for colour in RGB if colour in words or text == colour[0]), None)


def _select_by_wavelength(bands: Sequence[Band]) -> tuple[int, ...] | None:
    """From `wavelength` tags in nanometres or micrometres, or descriptions such as "665 nm"."""
    wavelengths = np.full(len(bands), np.inf)
    for index, band in enumerate(bands):
        tags = {key.lower(): value for key, value in band.tags.items()}
        if match := re.match(r"(\d+\.?\d*)", tags.get("wavelength", "")) or re.search(
            r"(\d+\.?\d*) ?(?:nm|nanomet)", (band.description or "").lower()
        ):
            wavelengths[index] = float(match[1]) * (1000 if float(match[1]) < 20 else 1)
    errors = np.abs(wavelengths - np.array(_RGB_WAVELENGTHS)[:, None])
    indices = tuple(errors.argmin(axis=1).tolist())
    return indices if len(set(indices)) == 3 and errors.min(axis=1).max() <= _MAX_WAVELENGTH_ERROR else None


def _select_by_sensor_numbers(bands: Sequence[Band]) -> BandSelection | None:
    """Select bands by descriptions such as B04 or SR_B4."""
    matches = [re.fullmatch(_SENSOR_BAND_PATTERN, band.description or "") for band in bands]
    numbers = [int(match[1]) if match else 0 for match in matches]
    if {1, 2, 3} <= set(numbers) and (4 not in numbers or set(numbers) - {0} == {1, 2, 3, 4, 5, 7}):
        return BandSelection(tuple(numbers.index(number) for number in (3, 2, 1)), "Landsat 4 to 7")
    if {2, 3, 4} <= set(numbers):
        is_certain = 1 not in numbers or max(numbers) > 8
        return BandSelection(
            tuple(numbers.index(number) for number in (4, 3, 2)),
            None if is_certain else "Sentinel-2 and Landsat 8",
        )
    return None


def _get_conventional_order(band_count: int, dtype: str) -> tuple[tuple[int, ...], str]:
    if band_count == 2:
        return (1,), "grey first"
    if band_count == 3 or (band_count == 4 and dtype == "uint8"):
        return (1, 2, 3), "red first"
    if band_count <= 6 or (band_count == 7 and dtype == "uint8"):
        return (3, 2, 1), "blue first, as in most satellite products"
    if band_count == 8:
        return (5, 3, 2), "WorldView"
    return (4, 3, 2), "Sentinel-2 and Landsat 8"


def is_data_band(patches: Sequence[np.ndarray]) -> bool:
    """Return whether `patches` of a band tagged as alpha resemble imagery, as mis-tagged near infrared does.

    True alpha is mostly at its maximum, or varies smoothly. Imagery does neither.
    """
    visible = np.concatenate([patch[patch > 0] for patch in patches])
    if visible.size and visible.dtype.kind != "f" and 1 < visible.max() < 64:  # open water, in infrared
        return True
    if not visible.size or np.mean(visible >= 0.97 * visible.max()) > 0.5:
        return False
    if visible.max() not in (1, 255, 65535):
        return True
    if np.mean(visible[visible > 0.2 * visible.max()] == visible.max()) > 0.25:  # lossily compressed alpha
        return False
    curvatures = np.concatenate(
        [np.abs(np.diff(patch.astype(np.float64), 2))[patch[:, 1:-1] > 0] for patch in patches]
    )
    return bool(curvatures.size and np.mean(curvatures > visible.max() / 255) > 0.3)
