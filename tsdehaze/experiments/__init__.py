"""Synthetic data sets, evaluation and K(x) maps."""
