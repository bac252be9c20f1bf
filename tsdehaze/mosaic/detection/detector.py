"""From a joined mosaic and its cell statistics to the labels of its acquisitions."""

from functools import partial

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.statistics.collection import CellStatistics
from tsdehaze.mosaic.detection.candidates import (
    MIN_REGION_AREA,
    Candidates,
    find_candidates,
    segment_chunks,
)
from tsdehaze.mosaic.detection.feedback import update_prediction
from tsdehaze.mosaic.detection.graph import LENGTH, merge_regions, relabel_boundaries, sum_boundaries
from tsdehaze.mosaic.detection.labels import DetectedLabels
from tsdehaze.mosaic.detection.snapping import Snapper
from tsdehaze.nets.registry import load_seamline_model
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.profile import Raster

# Mean probabilities of the network along a boundary. No pixel is read unless one boundary reaches the first.
_TRIGGER_PROBABILITY, _CANDIDATE_PROBABILITY = 0.4, 0.15
_MIN_FIRST_EVIDENCE, _MIN_EVIDENCE = 0.2, 0.25  # mean scores along a boundary
_PRIOR_LENGTH = 11  # patches without evidence added to each boundary, so that a short one needs more


def detect_acquisitions(raster: Raster, statistics: CellStatistics, runner: Runner) -> DetectedLabels | None:
    """Return the acquisitions of `raster`, or None if no seamline is confirmed."""
    if sum(rect.area for rect in statistics.chunks.index.rects) < 2 * MIN_REGION_AREA:
        return None
    array_store = statistics.array_store.create_substore("seamlines")
    predictions = find_candidates(statistics, load_seamline_model(), array_store, runner)
    if not predictions or not len(predictions.merge_below(_TRIGGER_PROBABILITY).boundaries):
        return None

    def trace_boundaries(segments: Candidates, store: ArrayStore) -> tuple[Candidates, list[np.ndarray]]:
        candidates = segments.merge_below(_CANDIDATE_PROBABILITY)
        snapper = Snapper(
            raster, statistics.profile.value_range, candidates, predictions, store, segments is predictions
        )
        return candidates, runner.map("trace seamlines", snapper.snap_chunk, rects)

    rects = predictions.chunks.index.rects
    candidates, tables = trace_boundaries(predictions, array_store)
    if not _confirm_regions(candidates, tables, _MIN_FIRST_EVIDENCE).any():
        return None
    # Where a seamline is faint, the first regions may have closed along an edge in the scene.
    update, array_store = (
        partial(update_prediction, candidates, array_store),
        array_store.create_substore("second"),
    )
    candidates, tables = trace_boundaries(segment_chunks(update, rects, array_store, runner), array_store)
    acquisitions = _confirm_regions(candidates, tables, _MIN_EVIDENCE)
    if not acquisitions.any():
        return None
    return DetectedLabels(candidates, acquisitions, array_store, get_global_extent(raster.profile))


def _confirm_regions(
    candidates: Candidates, evidence_tables: list[np.ndarray], min_evidence: float
) -> np.ndarray:
    """Return the acquisition of each candidate region, then that of the pixels outside every chunk."""
    untraced = candidates.boundaries * (
        1,
        1,
        1e-6,
        0,
    )  # so that a boundary without usable pixels is dissolved
    table = sum_boundaries(np.vstack([untraced, *evidence_tables]))
    labels = merge_regions(table, candidates.areas, min_evidence, _PRIOR_LENGTH)
    # Islands that no seamline touches share one acquisition.
    has_seamline = np.isin(labels, relabel_boundaries(table, labels)[:, :LENGTH])
    labels = np.where(has_seamline | (candidates.areas == 0), labels * has_seamline, labels.max() + 1)
    if not has_seamline.any():
        return np.zeros(1, np.int32)
    return np.append(np.unique(labels, return_inverse=True)[1], 0).astype(np.int32)
