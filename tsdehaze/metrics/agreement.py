"""Agreement between two dehazed dates of the same ground. It needs no haze-free reference."""

import numpy as np

from tsdehaze.metrics.psnr import compute_psnr


def compute_agreement(first: np.ndarray, second: np.ndarray, valid: np.ndarray) -> dict[str, float]:
    """Score two (3, H, W) uint8 images, in dB.

    `agreement` is their PSNR. `agreement_snr` relates the same error to the spatial variance of `second`, so
    that darkening or flattening both images gains nothing.
    """
    psnr = compute_psnr(first, second, valid)
    variance = float(second[:, valid].var(axis=1).mean()) + 1 / 12  # with that of 8-bit quantisation
    return {"agreement": psnr, "agreement_snr": psnr + 10 * float(np.log10(variance / 255**2))}
