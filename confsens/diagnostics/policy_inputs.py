"""A test for a function or an array that reads what the outcome formula lacks."""

from collections.abc import Hashable, Iterator

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.data.step_policy import EvaluatedPolicy, StepPolicy
from confsens.diagnostics.findings import Finding, build_finding
from confsens.nuisance.folds import FoldContext
from confsens.spec.policies import Function, Policy, list_nested_policies
from confsens.spec.policy_sources import FromArray

_MAX_Z = 5
# As a correlation with the next action. A tree leaves some of any function unexplained.
_MAX_COVARIANCE_SHARE = 0.05
_MIN_LEAF_ROWS = 5
_MAX_ROWS = 5_000


def check_policy_inputs(
    name: Hashable, policy: Policy, evaluated: EvaluatedPolicy, fold: FoldContext
) -> Iterator[Finding]:
    """Test whether an opaque policy's action predicts its next, given the terms."""
    if not any(
        isinstance(each, Function | FromArray) for each in list_nested_policies(policy)
    ):
        return
    fits = fold.fits
    episodes = np.arange(fits.n_episodes)
    for t in range(len(evaluated) - 1):
        _, rows, next_rows = np.intersect1d(
            *(episodes[step.rows] for step in fits.steps[t : t + 2]),
            assume_unique=True,
            return_indices=True,
        )
        sample = slice(None, None, 1 + len(rows) // _MAX_ROWS)
        rows, next_rows = rows[sample], next_rows[sample]
        current, following = (
            _encode_probabilities(evaluated[s], len(fits.steps[s].actions))
            for s in (t, t + 1)
        )
        following = following[next_rows]
        if len(rows) < _MAX_Z**2 or not (np.ptp(current) and np.ptp(following)):
            continue
        leaves = _group_similar_rows(fold, t, current, rows)
        products = _center_groups(current[rows], leaves)
        products *= _center_groups(following, leaves)
        if abs(products.mean()) <= _MAX_COVARIANCE_SHARE * (
            current.std() * following.std()
        ):
            continue
        if (z := abs(products.sum()) / np.linalg.norm(products)) > _MAX_Z:
            yield build_finding("unmodelled_inputs", name=name, step=t + 1, z=z)
            return


def _encode_probabilities(policy: StepPolicy, row_count: int) -> FloatArray:
    """Return one number for each decision, which varies with its probabilities."""
    codes = (np.cos(a) * p for a, p in policy.action_probabilities.items())
    return np.round(sum(codes, np.zeros(row_count)), 12)


def _group_similar_rows(
    fold: FoldContext, step: int, target: FloatArray, rows: IntArray
) -> IntArray:
    """Return the leaf of each of `rows`, in a tree for `target` on the step's terms."""
    from sklearn.tree import DecisionTreeRegressor

    design = fold.fits.steps[step].regressors.design
    basis = fold.get_basis(step, design, None)
    # The linear fit gives the tree the groups' intercepts, and oblique boundaries.
    index = basis.compute_fitted(basis.fit_least_squares(target[None]))
    features = np.vstack([index[:, rows], design.take_rows(rows).dense]).T
    tree = DecisionTreeRegressor(min_samples_leaf=_MIN_LEAF_ROWS, random_state=0)
    return tree.fit(features, target[rows]).apply(features)


def _center_groups(values: FloatArray, groups: IntArray) -> FloatArray:
    return values - np.bincount(groups, values)[groups] / np.bincount(groups)[groups]
