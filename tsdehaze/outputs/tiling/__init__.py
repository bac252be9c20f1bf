"""Tile grids and file naming."""
