"""Estimators of a policy value, as per-episode scores."""
