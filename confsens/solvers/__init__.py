"""Least squares, logistic regression and the ℓ_Γ program, on plain arrays."""
