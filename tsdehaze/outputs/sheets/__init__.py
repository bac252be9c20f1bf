"""Directories of GeoTIFF sheets."""
