"""Reading files through GDAL."""
