"""Data sets, haze models and augmentation."""
