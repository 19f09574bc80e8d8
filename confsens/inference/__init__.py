"""Estimates, confidence limits and the critical Γ, computed from scores."""
