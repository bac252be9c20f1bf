"""Stage 1: reduce pixels to cell statistics."""
