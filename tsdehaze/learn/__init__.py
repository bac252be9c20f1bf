"""Haze synthesis and training."""
