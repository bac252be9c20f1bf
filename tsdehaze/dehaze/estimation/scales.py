"""Selection and weighting of the scales at which the network runs.

At scale s a cell is 8s pixels wide, and a window covers s times the distance.
"""

import math

# Metres per pixel. At finer resolutions, a window at scale 2 has too little context to distinguish haze from a
# meadow. At coarser or unknown resolutions, scale 2 is needed to resolve the shape of the haze.
_FINE_RESOLUTION = 3.5
_MIN_IMAGE_SIZE = 124  # pixels at scale 1; an image a quarter of the window's side still improves the mean
_MIN_SCALE_COUNT = 3
_MIN_WEIGHT = 0.06  # a scale with less weight is skipped


def choose_scales(height: int, width: int, resolution: float | None, max_scale: int) -> dict[int, float]:
    """Return the weight of each scale.

    Weights depend on the size only if the raster does not fill the coarsest windows. They are continuous in the
    size, so cropping never changes the result abruptly.
    """
    coarsest = max(min(math.log2(max(height, width) / _MIN_IMAGE_SIZE), math.log2(max_scale)), 0)
    finest = min(2 if resolution and resolution < _FINE_RESOLUTION else 1, coarsest + 1 - _MIN_SCALE_COUNT)
    weights = {
        2**level: min(coarsest + 1 - level, level + 1 - finest, 1) for level in range(max_scale.bit_length())
    }
    return {scale: weight for scale, weight in weights.items() if weight > _MIN_WEIGHT}
