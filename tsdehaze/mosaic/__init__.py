"""Mosaics of several acquisitions: grouping, ties, block adjustment and compositing."""
