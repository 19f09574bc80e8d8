"""The public model, analyses and results."""
