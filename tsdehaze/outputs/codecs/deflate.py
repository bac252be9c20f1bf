"""DEFLATE that runs the LZ77 match search only where a sample of the tile benefits from it.

Dehazing amplifies noise, which leaves few matches, and the search takes half of the compression time.
"""

import math

import numpy as np
from isal import igzip_lib

_SAMPLE_FRACTION = 3 / 64  # of the rows, in one strip: thinner strips miss matches between rows
_MIN_LZ77_GAIN = 0.02
_MARGIN_BYTES = 48  # a constant sample, as in a collar, shows no gain but is not representative


def compress_rows(rows: np.ndarray) -> bytes:
    """Compress a contiguous (row, byte) array to a zlib stream."""
    sample = rows[len(rows) // 2 :][: math.ceil(len(rows) * _SAMPLE_FRACTION)]
    if len(_compress_huffman_only(sample)) + _MARGIN_BYTES < len(compress_lz77(sample, 2)) * (
        1 + _MIN_LZ77_GAIN
    ):
        return _compress_huffman_only(rows)
    return compress_lz77(rows, 3)


def compress_lz77(rows: np.ndarray, level: int) -> bytes:
    return igzip_lib.compress(rows.data, level, igzip_lib.COMP_ZLIB)


def _compress_huffman_only(rows: np.ndarray) -> bytes:
    """With its smallest window, ISA-L uses only Huffman codes and single-byte runs."""
    return igzip_lib.compress(rows.data, 1, igzip_lib.COMP_ZLIB, hist_bits=1)
