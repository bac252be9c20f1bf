"""Coordinates, footprints and warping."""
