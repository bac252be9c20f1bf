"""Writers for GeoTIFFs and tile pyramids."""
