"""Frames and formulas to arrays."""
