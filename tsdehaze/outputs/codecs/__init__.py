"""Encoders for tiles and metadata."""
