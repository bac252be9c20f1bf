"""The `--match` reference: a base layer to which acquisitions are tied as they are to one another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from affine import Affine

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.statistics.collar import CollarDetector
from tsdehaze.mosaic.ties import REFERENCE, Sample, Ties
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.bands import BandOrderError
from tsdehaze.raster.geo.global_grid import compute_ground_resolution, get_global_extent
from tsdehaze.raster.geo.warp import WarpedRaster
from tsdehaze.raster.imagery import open_imagery
from tsdehaze.raster.io.source import FileSource, open_source
from tsdehaze.raster.pixel_ops import select_bands
from tsdehaze.raster.profile import Block, Raster, RasterProfile
from tsdehaze.raster.rgb8 import Rgb8Raster
from tsdehaze.raster.sampling import estimate_value_range
from tsdehaze.raster.value_range import ValueRange

_MIN_SCALE, _MAX_SCALE = 2, 32  # cells on a side of one tie, which is at least one pixel of the reference
_TIE_WEIGHT = 0.02  # of a tie of 4 cells; low, because a base layer differs in season and sensor
_MAX_GAIN = 2.5
_RATIO_EPSILON = 0.01  # added to numerator and denominator, so that shadows do not dominate a ratio
_NEUTRAL_SATURATION = 0.06
_MAX_COLOUR_DEVIATION = 0.02  # of a log ratio, from that of the neutral surfaces


@dataclass(frozen=True)
class _CollarMaskedRaster:
    """A view of `source` in which collar pixels are invalid."""

    profile: RasterProfile
    source: Raster

    def read(self, rect: Rect) -> Block:
        pixels, valid = self.source.read(rect)
        collar = CollarDetector.from_profile(self.profile).compute_pixel_mask(
            select_bands(pixels, self.profile.colour_bands)
        )
        return Block(pixels, valid if collar is None else ~collar & (True if valid is None else valid))


def open_reference(path: Path | str, image: RasterProfile) -> FileSource:
    try:
        source = open_imagery(path, reference_resolution=compute_ground_resolution(image))
    except BandOrderError as error:
        source = open_source(path, is_imagery=False)
        if (source.profile.dtype, len(source.profile.bands)) != (image.dtype, len(image.bands)):
            raise InputError(
                f"The red, green and blue bands of the --match reference {path} cannot be identified; "
                "name them with rio edit-info --bidx N --description red."
            ) from error
        source = open_source(path, bands=[index + 1 for index in image.colour_bands])
    if source.profile.candidate_ranges and not (
        image.candidate_ranges or _has_same_offset(source.profile, image)
    ):
        label, value_range = source.profile.candidate_ranges[0]
        raise InputError(
            f"The values of the --match reference {path} suggest an offset that no metadata declares; give it "
            f"its product name, or declare the offset (gdal_edit -offset {-value_range.black:.0f} for {label})."
        )
    if not (compute_ground_resolution(image) and compute_ground_resolution(source.profile)):
        raise InputError(
            f"{path} cannot be aligned with the image, because one of them has no CRS; assign one, or drop --match."
        )
    return source


def mask_reference(source: FileSource, image: RasterProfile) -> Raster:
    """Return the reference without its collar, and with the value range that corresponds to the image's."""
    value_range = _choose_reference_range(source, image)
    return _CollarMaskedRaster(replace(source.profile, value_range=value_range, has_mask_band=True), source)


def _get_black_level(profile: RasterProfile) -> float:
    scale, offset = profile.units[profile.colour_bands[0]]
    return -offset / scale if scale else 0


def _has_same_offset(reference: RasterProfile, image: RasterProfile) -> bool:
    """Whether the offset that `image` declares is one that the values of `reference` suggest."""
    black_level = round(_get_black_level(image))
    return black_level > 0 and any(
        value_range.black == black_level for _, value_range in reference.candidate_ranges
    )


def _choose_reference_range(reference: FileSource, image: RasterProfile) -> ValueRange:
    """Return the reference's value range: its display range, or the image's range in the reference's units."""
    estimated_range = estimate_value_range(reference)
    if estimated_range.saturates or image.dtype == "uint8":
        return estimated_range
    (scale, offset), (reference_scale, reference_offset) = (
        profile.units[profile.colour_bands[0]] for profile in (image, reference.profile)
    )
    if scale != 1 and reference_scale != 1:
        black, white = (
            (value * scale + offset - reference_offset) / reference_scale
            for value in (image.value_range.black, image.value_range.white)
        )
        return ValueRange(black, white, saturates=False)
    if (np.dtype(image.dtype).kind == "f") != (np.dtype(reference.profile.dtype).kind == "f"):
        return estimated_range
    black = image.value_range.black  # if both have a suspected offset, --range applies to both
    if not reference.profile.candidate_ranges:
        image_level = black if image.candidate_ranges else _get_black_level(image)
        black += _get_black_level(reference.profile) - image_level
    if (
        not estimated_range.black - estimated_range.width <= black <= estimated_range.white
    ):  # declared units whose zero is far from the data
        black = image.value_range.black
    return ValueRange(black, black + image.value_range.width, saturates=False)


@dataclass(frozen=True)
class Reference:
    """`raster` has one RGB pixel for each square of `scale` cells in `rect`, which is in global squares."""

    name: str
    raster: Raster
    rect: Rect
    scale: int
    is_grey: bool  # if either raster is greyscale, only brightness is matched
    strength: float

    @classmethod
    def open(cls, path: Path | str, profile: RasterProfile, extent: Rect, strength: float) -> "Reference":
        source = open_reference(path, profile)
        resolution, reference_resolution = map(compute_ground_resolution, (profile, source.profile))
        assert resolution and reference_resolution and profile.georeference.transform  # noqa: PT018
        scale = _MIN_SCALE
        while scale < _MAX_SCALE and CELL_SIZE * scale * resolution < reference_resolution:
            scale *= 2
        size, origin = CELL_SIZE * scale, get_global_extent(profile)
        rect = extent.scale_down(size)
        corner = Affine.translation(rect.left * size - origin.left, rect.top * size - origin.top)
        raster = WarpedRaster(
            Rgb8Raster(mask_reference(source, profile)),
            profile.georeference.crs,
            profile.georeference.transform @ corner @ Affine.scale(size),
            *rect.shape,
        )
        is_grey = 1 in (len(source.profile.colour_bands), len(profile.colour_bands))
        return cls(str(path), raster, rect, scale, is_grey, strength)

    def collect_ties(self, samples: Sequence[Sample], cell_rect: Rect) -> Ties:
        """`cell_rect` is a whole number of squares."""
        squares = cell_rect.scale_down(self.scale)
        if not (rect := squares.intersect(self.rect)).area:
            return Ties.concatenate([])
        pixels, valid = self.raster.read(rect.translate(-self.rect.top, -self.rect.left))
        parts = []
        for sample in samples:
            coverage = np.minimum(sample.counts / CELL_SIZE**2, 1)
            planes = np.dstack(
                [
                    cv2.resize(plane * coverage, squares.shape[::-1], interpolation=cv2.INTER_AREA)
                    for plane in (*sample.means, sample.opacity, np.float32(1))
                ]
            )[rect.to_slices(squares)]
            index = np.nonzero((planes[..., 4] > 0) & (True if valid is None else valid))
            means, colours = planes[index][:, :4] / planes[index][:, 4:], pixels[index][:, :3] / 255
            own = means[:, :3].clip(0)
            if self.is_grey:
                colours = own * ((colours.mean(axis=1) + 1e-3) / (own.mean(axis=1) + 1e-3))[:, None]
            is_cloud = (colours.min(axis=1) > 0.7) & (colours.mean(axis=1) > 1.35 * own.mean(axis=1))
            ties = Ties(
                (np.column_stack(index) + rect[:2] + 0.5) * self.scale,
                np.tile((sample.acquisition, REFERENCE), (len(means), 1)),
                planes[index][:, 4] ** 4 * _TIE_WEIGHT * (self.scale / 4) ** 2,
                np.stack([means[:, :3], colours], axis=1),
                np.repeat(means[:, 3:], 2, axis=1),
                np.zeros(len(means), bool),
            )
            parts.append(ties.select_rows(~is_cloud))
        return Ties.concatenate(parts)


def compute_match_targets(
    colours: np.ndarray, reference: np.ndarray, weights: np.ndarray, strength: float
) -> np.ndarray:
    """Return what each of `colours` should become: the reference's brightness, under one colour balance.

    The balance is measured on surfaces that are neutral in `colours`. Vegetation changes colour with the season, and
    would otherwise tint runways and roads.
    """
    colours = colours.clip(0) + _RATIO_EPSILON
    log_ratios = np.log((reference + _RATIO_EPSILON) / colours)
    brightness = np.log((reference + _RATIO_EPSILON).sum(axis=1) / colours.sum(axis=1))[:, None]
    saturation = 1 - colours.min(axis=1) / colours.max(axis=1)
    neutral_weights = weights * colours.mean(axis=1) / (1 + (saturation / _NEUTRAL_SATURATION) ** 6)
    tints = log_ratios - brightness
    balance = np.quantile(tints, 0.5, axis=0, weights=neutral_weights + 1e-30, method="inverted_cdf")
    log_gains = brightness + balance + (tints - balance).clip(-_MAX_COLOUR_DEVIATION, _MAX_COLOUR_DEVIATION)
    return colours * np.exp(strength * log_gains.clip(-np.log(_MAX_GAIN), np.log(_MAX_GAIN))) - _RATIO_EPSILON
