"""Altering the solutions that cvxpy returns."""

import cvxpy as cp


def transform_solutions(monkeypatch, transform):
    """Apply `transform` to each variable's value, and leave the status optimal."""
    solve = cp.Problem.solve

    def solve_and_transform(self, **options):
        solve(self, **options)
        for variable in self.variables():
            variable.value = transform(variable.value)

    monkeypatch.setattr(cp.Problem, "solve", solve_and_transform)
