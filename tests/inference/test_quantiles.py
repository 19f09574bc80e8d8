"""The inversion of a curve, on curves whose values and errors are given."""

import numpy as np
import pytest

from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.estimate import DIFFERENCE, Estimate
from confsens.inference.quantiles import (
    bound_quantile,
    contrast_quantiles,
    invert_curves,
)

STD_ERROR, DEVIATE = 0.02, 1.959964


def invert_values(values, angle=0.0, is_paired=True):
    """Return the curve over 0, 1, ..., whose errors have the direction `angle`."""
    directions = np.array([[1, -1, 0, 0], [0, 0, 1, -1]])
    influence, sizes = np.array([np.cos(angle), np.sin(angle)]) @ directions, []

    def evaluate_points(points):
        sizes.append(count := len(points))
        return Estimate(
            values[points.astype(int), None],
            np.full((count, 1), STD_ERROR),
            np.tile(influence, (count, 1, 1)),
            np.zeros((count, 1, 0)),
            np.zeros((count, 1, 2)),
            np.ones(count),
            *np.tile([0.0, 1.0], (2, count, 1)),
        )

    points, grid = np.arange(len(values), dtype=float), BoundGrid.build_two_sided()
    options = BootstrapOptions(is_wald=True)
    (curve,) = invert_curves(evaluate_points, points, 0.5, grid, options, 32, is_paired)
    assert sum(sizes) < 200
    return curve


def test_few_evaluations_find_the_exact_crossings():
    values = np.sort(np.random.default_rng(0).beta(2, 5, 200_000))
    actual = bound_quantile(invert_values(values, is_paired=False))
    expected = np.searchsorted(values, 0.5 + DEVIATE * STD_ERROR * np.array([-1, 0, 1]))
    assert [*actual.ci_lower, actual.estimate, *actual.ci_upper] == expected.tolist()


@pytest.mark.parametrize("correlation", [-0.5, 0, 0.9])
def test_contrast_of_linear_curves_has_the_delta_method_limits(correlation):
    points = np.arange(100_000)
    first = invert_values(points / 100_000)
    second = invert_values(points / 60_000, np.arccos(correlation))
    actual = contrast_quantiles(first, second, DIFFERENCE)
    variance = 100_000**2 + 60_000**2 - 2 * correlation * 100_000 * 60_000
    margin = DEVIATE * STD_ERROR * np.sqrt(variance)
    np.testing.assert_allclose(
        [*actual.ci_lower, actual.estimate, *actual.ci_upper],
        [20_000 - margin, 20_000, 20_000 + margin],
        atol=2,  # two points
    )


@pytest.mark.slow
@pytest.mark.parametrize("step", [0.02, 0.05, 0.2])
def test_contrast_holds_its_one_sided_rate_where_both_curves_touch_the_level(step):
    """The true difference is 0, and an error in either curve can raise it."""
    rng, offsets, count = np.random.default_rng(0), np.arange(-10, 11), 4_000
    misses = 0
    for errors in rng.normal(0, STD_ERROR, (count, 2)):
        first = invert_values(0.5 + step * offsets + errors[0])
        second = invert_values(0.5 + step * (offsets + 1) + errors[1], np.pi / 2)
        misses += contrast_quantiles(first, second, DIFFERENCE).ci_lower.item() > 0
    assert misses / count < 0.025 + 3 * np.sqrt(0.025 / count)
