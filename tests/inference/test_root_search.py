import numpy as np
import pytest

from confsens.inference.critical import find_first_roots


def find_roots(evaluate, points=(0.0,), roughness=0.0):
    points = np.array(points)
    values = evaluate(points)

    def evaluate_pending(new_points, is_pending):
        return np.where(is_pending[:, None], evaluate(new_points), np.nan)

    return find_first_roots(
        evaluate_pending, points, values, 7, 1e-3, np.full(len(values), roughness)
    )


@pytest.mark.parametrize("root", [0.01, 0.875, 1.3, 6.9])
@pytest.mark.parametrize(
    "shape",
    [np.negative, lambda d: -np.expm1(2 * d), lambda d: -np.sign(d), lambda d: -(d**3)],
)
def test_root_is_found_for_smooth_flat_and_discontinuous_curves(shape, root):
    (actual,) = find_roots(lambda x: shape(np.array([x]) - root))
    assert actual == pytest.approx(root, abs=1e-3)


def test_each_curve_gets_its_first_root_or_an_endpoint():
    def evaluate_curves(x):
        x = np.array(x)
        return np.array([np.cos(2 * x), -np.ones_like(x), 1 + x, 3 - x])

    assert find_roots(evaluate_curves) == pytest.approx([np.pi / 4, 0, 7, 3], abs=1e-3)


def test_a_smooth_curve_needs_no_point_beyond_the_table():
    calls = []

    def evaluate_curve(x):
        calls.append(x)
        return 0.1 - np.tanh(np.array([x]) / 9)

    (actual,) = find_roots(evaluate_curve, np.log([1, 1.5, 2, 3, 4]))
    assert (actual, len(calls)) == (pytest.approx(9 * np.arctanh(0.1), abs=1e-3), 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_kink_between_the_known_points_is_resolved(seed):
    kink, slope, level = np.random.default_rng(seed).uniform([0.1, 0.2, 0.2], [1, 3, 1])
    expected = min(level, kink) + max(level - kink, 0) / slope
    (actual,) = find_roots(
        lambda x: (
            level
            - np.array([np.interp(x, [0, kink, kink + 9], [0, kink, kink + 9 * slope])])
        ),
        np.log([1, 1.5, 2, 3]),
    )
    assert actual == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("seed", range(20))
def test_a_root_before_an_upward_jump_is_found(seed):
    root, width = np.random.default_rng(seed).uniform([0.5, 0.03], [3, 0.1])

    def evaluate_curve(x):
        x = np.array([x])
        return root - x + 0.2 * (x > root + width)

    (actual,) = find_roots(evaluate_curve, np.log([1, 2, 5]), roughness=0.25)
    assert actual == pytest.approx(root, abs=1e-3)


def test_a_curve_is_evaluated_only_near_its_own_root():
    expected, needed_counts = np.linspace(0.2, 5, 60), []

    def evaluate_curves(x, is_needed):
        needed_counts.append(is_needed.sum())
        values = np.sinh(expected[:, None] - np.array(x))
        return np.where(is_needed[:, None], values, np.nan)

    points, roughness = np.array([0.0, 6.0]), np.full(60, 0.1)
    values = evaluate_curves(points, roughness > 0)
    actual = find_first_roots(evaluate_curves, points, values, 7, 1e-3, roughness)
    assert actual == pytest.approx(expected, abs=1e-3)
    assert np.median(needed_counts) < 20


def test_a_smooth_root_far_beyond_the_table_takes_one_evaluation():
    calls = []

    def evaluate_curve(x):
        calls.append(x)
        return 0.27 - np.tanh(np.array([x]) / 9)

    (actual,) = find_roots(evaluate_curve, np.log([1, 1.5, 2, 3]))
    assert (actual, len(calls)) == (pytest.approx(9 * np.arctanh(0.27), abs=1e-3), 2)
