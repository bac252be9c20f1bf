"""Errors, rectangles, atomic files, the task runner and resumable state. Imports nothing else of tsdehaze."""
