"""No-reference image quality metrics."""

import numpy as np

from tsdehaze.metrics.masks import find_valid_windows

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def compute_no_reference_metrics(image: np.ndarray, valid: np.ndarray | None = None) -> dict[str, float]:
    """Compute the UAV paper's four metrics on the 8-bit luma of `valid` pixels. Noise also raises them."""
    luma = np.tensordot(np.array(_LUMA_WEIGHTS, np.float32), image, 1)
    down, right = np.diff(luma, axis=0)[:, :-1], np.diff(luma, axis=1)[:-1]
    gradient_mask = True if valid is None else valid[:-1, :-1] & valid[1:, :-1] & valid[:-1, 1:]
    rows, cols = luma[2:] - luma[:-2], luma[:, 2:] - luma[:, :-2]
    sobel = np.hypot(rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:], cols[:-2] + 2 * cols[1:-1] + cols[2:])
    values = luma if valid is None else luma[valid]
    probabilities = np.unique(values.round(), return_counts=True)[1] / values.size
    return {
        "mean_gradient": float(np.sqrt((down**2 + right**2) / 2).mean(where=gradient_mask)),
        "edge_strength": float(sobel.mean(where=find_valid_windows(valid, 1))),
        "entropy": float((probabilities * np.log2(1 / probabilities)).sum()),
        "variance": float(values.var()),
    }
