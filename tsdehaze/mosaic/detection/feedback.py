"""Correcting the network's probabilities with the evidence from the pixels, before regions are closed again."""

import cv2
import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.mosaic.detection.candidates import (
    FEATHER_WIDTH,
    IS_VALID,
    LABEL,
    PROBABILITY,
    PROBABILITY_SCALE,
    Candidates,
    Prediction,
)
from tsdehaze.mosaic.detection.graph import LENGTH
from tsdehaze.mosaic.detection.snapping import CENTRE, PIXEL_LOGIT, get_keys

_EVIDENCE_WEIGHT = 1.5
_MIN_LINE_LENGTH, _EXTENSION_LENGTH = 48, 56  # cells
_EXTENSION_PROBABILITY = 0.25


def update_prediction(candidates: Candidates, array_store: ArrayStore, rect: Rect) -> Prediction:
    """Add the log-odds from the pixels along each traced boundary, and extend the straight confirmed ones."""
    window, index = rect.pad(_MIN_LINE_LENGTH + _EXTENSION_LENGTH // 2), candidates.chunks.index
    planes = candidates.read(window)
    table = np.vstack(
        [array_store.get(get_keys(index.rects[i])[-1]) for i in index.find_intersecting(window)]
    )
    table = table[window.contains_points(table[:, CENTRE])]
    sums, weights = np.zeros((*window.shape, 2), np.float32), table[:, LENGTH]
    centres = table[:, CENTRE].astype(int) - window[:2]
    np.add.at(sums, tuple(centres.T), np.column_stack([weights * table[:, PIXEL_LOGIT], weights]))
    blurred = cv2.GaussianBlur(sums, (0, 0), 3)
    kernel = np.ones((5, 5), np.uint8)
    is_near = cv2.morphologyEx(planes[LABEL].astype(np.float32), cv2.MORPH_GRADIENT, kernel) > 0
    # A sharp limit would leave the flanks of a rejected ridge standing, as two ridges.
    reach = np.minimum(2 * cv2.GaussianBlur(is_near.astype(np.float32), (0, 0), 1), 1)
    logits = reach * blurred[..., 0] / (blurred[..., 1] + 0.002)
    probability = planes[PROBABILITY].astype(np.float32) / PROBABILITY_SCALE
    odds_ratio = np.exp(_EVIDENCE_WEIGHT * logits)
    probability *= odds_ratio / (1 - probability + probability * odds_ratio)
    np.maximum(
        probability,
        _extend_lines((probability > 0.6) & is_near & (logits > -0.1)) * planes[IS_VALID],
        out=probability,
    )
    slices = rect.to_slices(window)
    return Prediction(probability[slices], planes[FEATHER_WIDTH, *slices], planes[IS_VALID, *slices] > 0)


def _extend_lines(is_confirmed: np.ndarray) -> np.ndarray:
    """Return probabilities that bridge the gaps in straight seamlines, which is where their two dates look alike."""
    extensions, positions = np.zeros(is_confirmed.shape, np.float32), np.argwhere(is_confirmed)[:, ::-1]
    lines = cv2.HoughLinesP(
        is_confirmed.view(np.uint8), 1, np.pi / 360, _MIN_LINE_LENGTH // 2, None, _MIN_LINE_LENGTH, 3
    )
    for ends in () if lines is None else lines.reshape(-1, 2, 2).astype(np.int64):
        # Hough's line may run obliquely through a ridge several cells wide, so it is fitted to the cells around it.
        band = cv2.line(np.zeros(is_confirmed.shape, np.uint8), ends[0].tolist(), ends[1].tolist(), 1, 7)
        line = cv2.fitLine(cv2.findNonZero(band & is_confirmed), cv2.DIST_L2, 0, 0.01, 0.01).ravel()
        centre, direction = line[2:], line[:2]
        offsets = positions - centre
        along, across = offsets @ direction, np.abs(offsets @ (direction[1], -direction[0]))
        for end in (ends - centre) @ direction:
            # A seamline that turns a corner or meets another has no gap there.
            if not ((np.abs(along - end) < 8) & (across > 5) & (across < 12)).any():
                points = np.rint([centre, centre + direction * (end + np.sign(end) * _EXTENSION_LENGTH)])
                start, stop = points.astype(int).tolist()
                cv2.line(extensions, start, stop, _EXTENSION_PROBABILITY, 2)
    return extensions
