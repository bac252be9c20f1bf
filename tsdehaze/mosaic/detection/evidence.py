"""Whether a traced path is a seamline or an edge in the scene, such as a runway, a coast or a field boundary."""

import numpy as np

from tsdehaze.mosaic.detection.candidates import compute_sigmoid
from tsdehaze.mosaic.detection.tracing import (
    DEGREES_OF_FREEDOM,
    PROFILE_RADIUS,
    Profiles,
    Trace,
    predict_jumps,
)

# A logistic regression on patches of generated mosaics. The intercept is for a network probability of 0.5.
_COEFFICIENTS, _INTERCEPT, _NETWORK_COEFFICIENT = np.array([-2.9, 1.75, 0.55, -0.6]), 1.65, 8.45
_MAX_NETWORK_LOGIT = 2.5  # the network cannot outvote the pixels
# A feathered join has no step to test. The network's verdict stands as far as it is certain and the pixels show a ramp.
_FEATHER_PROBABILITIES, _FEATHER_WIDTHS = (0.35, 0.75), (5, 12)
_MAX_UNSNAPPED_SCORE = 0.5  # terrain has soft edges too, so a seamline without a sharp step must be longer
_RAMP_SHARPNESS, _TRACED_RAMP_SHARPNESS, _RAMP_LOGITS = (0.55, 0.7), (0.55, 0.8), (0, 1)
_HARMFUL_STEPS, _EDGE_PENALTY = (5 / 255, 30 / 255), 1.5
# Haze and exposure change the contrast by a limited factor. Beyond it, the surface itself changes at the path.
_CONTRAST_RATIOS, _CONTRAST_PENALTY = (3, 8), 8
_MIN_STEP_SCORE, _MAX_RAMP_WEIGHT = 0.35, 0.6
_MIN_SNAPPING_LOGIT = -0.5  # below it, the network locates the seamline better than the path does


def measure_evidence(
    trace: Trace, probabilities: np.ndarray, feather_widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a row for each patch: the usable fraction of its path, its score, and the log-odds from its pixels alone.
    Also return whether the boundary should move to the path.

    The score is the probability of a seamline. Without a sharp step the boundary stays where it is, which is harmless
    unless it lies on an edge in the scene. There the score is negative.
    """
    *measures, steps, contrast_ratios = _compute_measures(trace)
    pixel_logits = np.column_stack([*measures, np.log(255 * steps + 2)]) @ _COEFFICIENTS + _INTERCEPT
    pixel_logits -= np.interp(contrast_ratios, _CONTRAST_RATIOS, (0, _CONTRAST_PENALTY))
    network_logits = (_NETWORK_COEFFICIENT * (probabilities - 0.5)).clip(
        -_MAX_NETWORK_LOGIT, _MAX_NETWORK_LOGIT
    )
    scores = compute_sigmoid(pixel_logits + network_logits)
    values, is_usable = trace.unsnapped_profiles
    jumps = (values[:, :, PROFILE_RADIUS + 1] - values[:, :, PROFILE_RADIUS - 2]) * is_usable[..., None]
    harm = np.interp(np.sqrt(np.square(jumps.mean(1)).mean(1)), _HARMFUL_STEPS, (0, _EDGE_PENALTY))
    pooled_logits = trace.pooling_weights @ pixel_logits / trace.pooling_weights.sum(1)
    ramp_weights = (
        np.interp(probabilities, _FEATHER_PROBABILITIES, (0, 1))
        * np.interp(_measure_sharpness(trace, trace.unsnapped_profiles), _RAMP_SHARPNESS, (1, 0))
        * np.interp(pooled_logits, _RAMP_LOGITS, (1, 0))
    )
    # The boundary may merely miss an edge in the scene, which the path then finds.
    feathered = ramp_weights * np.maximum(
        np.interp(_measure_sharpness(trace, trace.profiles), _TRACED_RAMP_SHARPNESS, (1, 0)),
        np.interp(feather_widths, _FEATHER_WIDTHS, (0, 1)),
    )
    is_step = scores >= _MIN_STEP_SCORE
    is_snapped = is_step & (pixel_logits > _MIN_SNAPPING_LOGIT) & (ramp_weights < _MAX_RAMP_WEIGHT)
    scores = np.select([is_snapped, is_step], [scores, np.minimum(scores, _MAX_UNSNAPPED_SCORE)], -harm)
    scores += feathered * np.maximum(_MAX_UNSNAPPED_SCORE - scores, 0)
    pixel_logits = np.maximum(pixel_logits, pixel_logits * (1 - feathered))
    return np.column_stack([trace.profiles.is_usable.mean(1), scores, pixel_logits]), is_snapped


def _measure_sharpness(trace: Trace, profiles: Profiles) -> np.ndarray:
    """Return the fraction of the step between the two sides that lies within the middle 5 px of `profiles`."""
    jumps = profiles.values[:, :, PROFILE_RADIUS + 2] - profiles.values[:, :, PROFILE_RADIUS - 3]
    sums = trace.pooling_weights @ np.einsum("nr,nrb->nb", profiles.is_usable.astype(np.float32), jumps)
    means = sums / (trace.pooling_weights @ profiles.is_usable.sum(1, keepdims=True) + 1e-6)
    return ((means * trace.far_steps).sum(1) + 1e-4) / (np.square(trace.far_steps).sum(1) + 1e-4)


def _compute_measures(trace: Trace) -> tuple[np.ndarray, ...]:
    """Return five measures of each patch:

    - spread: how much the jump changes from the adjacent pixels to those 2 px further out, since optics blur an edge
      in the scene but not a seamline;
    - fit: the log-likelihood ratio with which the model's gain and offset explain the jump, 1 px from the pixels that
      the path was chosen for;
    - the correlation of the two sides along the path, since objects continue across a seamline;
    - the size of the jump;
    - the ratio of the two sides' standard deviations along the path, larger over smaller.
    """
    values, is_usable = trace.profiles
    weights = is_usable / np.maximum(is_usable.sum(1, keepdims=True), 1)

    def average_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("nr,nrb,nrb->n", weights, first, second)

    def average_log_kernel(jumps: np.ndarray) -> np.ndarray:
        return (weights * np.log(DEGREES_OF_FREEDOM + np.square(jumps).sum(2))).sum(1)

    # The first axis is the distance from the path.
    left, right = (
        np.moveaxis(values, 2, 0)[PROFILE_RADIUS - 1 :: -1],
        np.moveaxis(values, 2, 0)[PROFILE_RADIUS:],
    )
    jumps = (right[:3] - left[:3]) @ trace.whitening.mT
    expected = predict_jumps(trace.model, (left[0] + right[0]) / 2) @ trace.whitening.mT
    near, far = (np.maximum(average_product(jumps[distance], expected), 1e-3) for distance in (0, 2))
    spread = np.minimum(np.abs(np.log(far / near)), 1)
    fit = (average_log_kernel(jumps[1]) - average_log_kernel(jumps[1] - expected)).clip(-1, 2)
    means = [np.einsum("nr,nrb->nb", weights, side[1])[:, None] for side in (left, right)]
    first, second = left[1] - means[0], right[1] - means[1]
    variances = [average_product(side, side) + 3e-5 for side in (first, second)]
    correlation = average_product(first, second) / np.sqrt(variances[0] * variances[1])
    steps = np.sqrt(np.square(means[1] - means[0]).mean((1, 2)))
    return spread, fit, correlation, steps, np.sqrt(np.maximum(*variances) / np.minimum(*variances))
