"""The public entry points: run, array, inspect, validate, demo and batch."""
