"""Finding the acquisitions of a mosaic that is already joined."""
