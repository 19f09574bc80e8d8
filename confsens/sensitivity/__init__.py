"""Sensitivity models: estimators of bounds under hidden confounding."""
