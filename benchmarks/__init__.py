"""Measurements of coverage, learning and speed. Run each with `python -m`."""
