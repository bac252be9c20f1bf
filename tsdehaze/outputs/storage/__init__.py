"""Tile directories and databases, and their manifests."""
