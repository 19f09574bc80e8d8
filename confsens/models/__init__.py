"""Nuisance models: propensities, outcome regressions and cross-fitting folds."""
