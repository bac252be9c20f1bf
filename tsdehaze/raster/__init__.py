"""Rasters: profiles, bands, value ranges and validity."""
