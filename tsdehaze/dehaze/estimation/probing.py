"""Skipping most windows over clear ground, which is most of an archive.

Windows overlap by more than half, so every second one along both axes, a probe, still covers every cell. Where the four
probes of a block of 4 x 4 windows all return the identity, the other twelve are taken to return it too.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.field import GAIN, LOG_SIGMA, OFFSET, create_identity_field
from tsdehaze.dehaze.windows import WindowGrid

BLOCK_SIZE = 4  # windows


def list_probes(grid: WindowGrid, window: Rect) -> tuple[Rect, ...]:
    """Return the probes of the block of `window`. Some may lie outside the grid."""
    first = window.translate(*(-(start // grid.stride % BLOCK_SIZE) * grid.stride for start in window[:2]))
    offsets = range(0, BLOCK_SIZE * grid.stride, 2 * grid.stride)
    return tuple(first.translate(down, right) for down in offsets for right in offsets)


def infer_clear_field(probes: Iterable[Rect], fields: Mapping[Rect, np.ndarray]) -> np.ndarray | None:
    """Return the field of the other windows of a block, or None unless all its `probes` found no haze."""
    log_sigmas = []
    for probe in probes:
        if (field := fields.get(probe)) is None or field[OFFSET].any() or (field[GAIN] != 1).any():
            return None
        log_sigmas.append(field[LOG_SIGMA])
    identity = create_identity_field(log_sigmas[0].shape)
    identity[LOG_SIGMA] = np.mean(log_sigmas)
    return identity
