"""Monte Carlo study of the coverage of confidence intervals."""
