"""Directories of tiles that are placed by their names: XYZ, TMS, Ortho4XP and CDB."""
