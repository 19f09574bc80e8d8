"""Policies: their declarations, and their evaluation on the data."""
