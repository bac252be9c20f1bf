"""Stage 2: estimate the haze field from the statistics."""
