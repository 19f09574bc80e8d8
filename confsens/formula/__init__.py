"""Formula parsing, history terms and design matrices."""
