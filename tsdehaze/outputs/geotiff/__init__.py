"""The GeoTIFF and COG writer."""
