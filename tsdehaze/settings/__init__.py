"""The public option dataclasses."""
