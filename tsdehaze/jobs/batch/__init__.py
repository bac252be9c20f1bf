"""Batches: many input files, written to a mirrored directory tree or to one tile store."""
