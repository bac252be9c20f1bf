"""Stage 3: correct blocks of pixels."""
