"""Peak signal-to-noise ratio."""

import numpy as np

MAX_PSNR = 50.0


def convert_mse_to_psnr(mse: np.ndarray) -> np.ndarray:
    """`mse` is for values in [0, 1]. The cap at `MAX_PSNR` keeps an exact result from dominating a mean."""
    return -10 * np.log10(np.maximum(mse, 10 ** (-MAX_PSNR / 10), dtype=float))


def compute_psnr(result: np.ndarray, reference: np.ndarray, valid: np.ndarray | None = None) -> float:
    """Compare (3, H, W) uint8 images where the (H, W) mask `valid` is true."""
    squares = np.subtract(result, reference, dtype=np.float32) ** 2
    mse = squares.mean(dtype=float, where=True if valid is None else valid)
    return float(convert_mse_to_psnr(mse / 255**2))
