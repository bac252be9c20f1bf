"""8-bit images as (row, column, band) arrays: RGB if opaque, else RGBA with straight alpha."""

import cv2
import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.raster.profile import Block
from tsdehaze.raster.resample import average_2x2, find_nearest_valid

type Image = np.ndarray
DILATION_RADIUS = 16  # minimum distance in pixels over which `dilate_colour` extends an edge's colour
_STRIP_HEIGHT = 256  # rows converted to float32 at a time


def block_to_image(block: Block) -> Image | None:
    """Convert a block of an `Rgb8Raster`. Return None if it has no visible pixel."""
    if block.is_empty:
        return None
    if block.valid is None or not is_opaque(block.pixels):
        return drop_opaque_alpha(block.pixels)
    image = add_alpha(block.pixels)
    image[..., 3] *= block.valid
    return image


def is_opaque(image: Image) -> bool:
    return image.shape[2] == 3


def add_alpha(image: Image) -> Image:
    return cv2.cvtColor(image, cv2.COLOR_RGB2RGBA) if is_opaque(image) else image


def drop_opaque_alpha(image: Image) -> Image | None:
    """Drop an alpha band that is 255 everywhere. Return None if it is 0 everywhere."""
    if is_opaque(image):
        return image
    min_alpha, max_alpha, _, _ = cv2.minMaxLoc(cv2.extractChannel(image, 3))
    return cv2.cvtColor(image, cv2.COLOR_RGBA2RGB) if min_alpha == 255 else image if max_alpha else None


def compute_coverage(image: Image | None) -> float:
    """Return the visible area in pixels, weighted by alpha."""
    if image is None:
        return 0
    return image.shape[0] * image.shape[1] if is_opaque(image) else cv2.sumElems(image)[3] / 255


def create_solid_image(colour: tuple[int, ...], shape: tuple[int, int]) -> Image:
    """Return a read-only broadcast view of `colour`, which allocates only one row."""
    return np.broadcast_to(np.tile(np.array(colour, np.uint8), (shape[1], 1)), (*shape, 3))


def composite_over(top: Image | None, bottom: Image | None) -> Image | None:
    if top is None or bottom is None or is_opaque(top):
        return bottom if top is None else top
    result = bottom.copy()
    for top_row in range(0, len(top), _STRIP_HEIGHT):
        upper, lower = top[top_row : top_row + _STRIP_HEIGHT], result[top_row : top_row + _STRIP_HEIGHT]
        alpha = cv2.extractChannel(upper, 3)
        is_translucent = (alpha > 0) & (alpha < 255)
        if is_translucent.any():
            above, below = (
                _premultiply_alpha(upper[is_translucent][None]),
                _premultiply_alpha(add_alpha(lower[is_translucent][None])),
            )
            lower[is_translucent] = _unpremultiply_alpha(above + below * (1 - above[..., 3:] / 255))[
                0, :, : lower.shape[2]
            ]
        upper = cv2.cvtColor(upper, cv2.COLOR_RGBA2RGB) if is_opaque(lower) else upper
        cv2.copyTo(upper, (alpha == 255).view(np.uint8), lower)
    return drop_opaque_alpha(result)


def downsample_image(image: Image) -> Image:
    """Return the alpha-weighted mean of each 2x2 square. Non-zero alpha never rounds to 0."""
    return (
        average_2x2(image)
        if is_opaque(image)
        else _unpremultiply_alpha(average_2x2(_premultiply_alpha(image)))
    )


def upsample_image(image: Image) -> Image:
    """Upsample 2x such that `downsample_image` inverts it: filling a tile from its parent must not blur the parent."""
    values = image.astype(np.float32) if is_opaque(image) else _premultiply_alpha(image)
    upsampled: np.ndarray = cv2.resize(values, None, fx=2, fy=2, interpolation=cv2.INTER_LINEAR)
    for interpolation in (cv2.INTER_LINEAR, cv2.INTER_NEAREST):
        residual = values - cv2.resize(upsampled, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        upsampled += cv2.resize(residual, None, fx=2, fy=2, interpolation=interpolation)
    if is_opaque(image):
        return cv2.convertScaleAbs(np.maximum(upsampled, 0, out=upsampled))
    upsampled[..., 3] = cv2.resize(values[..., 3], None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    return _unpremultiply_alpha(np.maximum(upsampled, 0, out=upsampled))


def dilate_colour(image: Image) -> Image:
    """Fill transparent pixels with the nearest visible colour, since codecs and texture filters blend it in."""
    if is_opaque(image):
        return image
    bounds, result = Rect.from_size(*image.shape[:2]), image.copy()
    pixels, alpha = result.view(np.uint32)[..., 0], cv2.extractChannel(image, 3)
    visible = alpha > 0
    mean = np.array(cv2.mean(image, visible.view(np.uint8)), np.uint8).view(np.uint32)
    for chunk in bounds.split_on_grid(64):
        index, padded = chunk.to_slices(bounds), chunk.pad(DILATION_RADIUS).intersect(bounds)
        padded_visible = visible[padded.to_slices(bounds)]
        if not padded_visible.any():
            pixels[index] = mean
        elif not visible[index].all():
            rows, columns = (v[chunk.to_slices(padded)] for v in find_nearest_valid(padded_visible))
            pixels[index] = pixels[padded.to_slices(bounds)][rows, columns]
    result[..., 3] = alpha
    return result


def _premultiply_alpha(image: Image) -> np.ndarray:
    alpha = cv2.extractChannel(image, 3)
    weights = cv2.merge([alpha, alpha, alpha, np.full_like(alpha, 255)])
    return cv2.multiply(image, weights, scale=1 / 255, dtype=cv2.CV_32F)


def _unpremultiply_alpha(values: np.ndarray) -> Image:
    alpha = cv2.extractChannel(values, 3)
    weight = 255 / np.maximum(alpha, 1e-6)
    image = cv2.convertScaleAbs(values * cv2.merge([weight, weight, weight, np.ones_like(weight)]))
    image[..., 3] |= (alpha > 0) & (alpha < 1)
    return image
