"""Whether a function or an array reads something that the outcome formula lacks."""

from collections.abc import Collection, Hashable, Iterator
from itertools import pairwise

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.data.step_policy import EvaluatedPolicy
from confsens.diagnostics.findings import Finding, build_finding
from confsens.nuisance.folds import FoldContext
from confsens.spec.policies import Function, Policy, list_nested_policies
from confsens.spec.policy_sources import FromArray

_MAX_Z = 5
# Of a variance or a covariance. A tree leaves some of any function unexplained.
_MAX_UNEXPLAINED_SHARE = 0.05
_MIN_LEAF_ROWS = 5
_MAX_ROWS = 5_000


def find_unexplained_actions(
    policy: Policy, evaluated: EvaluatedPolicy, fold: FoldContext
) -> dict[int, FloatArray]:
    """Return an opaque policy's encoded actions where the terms do not explain them."""
    if not any(
        isinstance(each, Function | FromArray) for each in list_nested_policies(policy)
    ):
        return {}
    unexplained = {}
    for t, actions in _encode_varying_actions(evaluated, fold).items():
        rows = np.arange(len(actions))[_sample_rows(len(actions))]
        residuals = _center_groups(actions[rows], _group_rows(fold, t, actions, rows))
        if residuals.var() > _MAX_UNEXPLAINED_SHARE * actions.var():
            unexplained[t] = actions
    return unexplained


def check_action_memory(
    name: Hashable,
    evaluated: EvaluatedPolicy,
    fold: FoldContext,
    steps: Collection[int],
) -> Iterator[Finding]:
    """Test whether the action at one of `steps` predicts the next, given the terms."""
    fits, varying = fold.fits, _encode_varying_actions(evaluated, fold) if steps else {}
    episodes = np.arange(fits.n_episodes)
    for (t, current), (later, following) in pairwise(varying.items()):
        _, rows, later_rows = np.intersect1d(
            *(episodes[fits.steps[s].rows] for s in (t, later)),
            assume_unique=True,
            return_indices=True,
        )
        if t not in steps or len(rows) < _MAX_Z**2:
            continue
        sample = _sample_rows(len(rows))
        rows, following = rows[sample], following[later_rows[sample]]
        leaves = _group_rows(fold, t, current, rows)
        products = _center_groups(current[rows], leaves)
        products *= _center_groups(following, leaves)
        limit = _MAX_UNEXPLAINED_SHARE * current.std() * following.std() + 1e-12
        if abs(products.mean()) > limit and (
            (z := abs(products.sum()) / np.linalg.norm(products)) > _MAX_Z
        ):
            yield build_finding("unmodelled_inputs", name=name, step=t + 1, z=z)
            return


def _sample_rows(row_count: int) -> slice:
    return slice(None, None, 1 + row_count // _MAX_ROWS)


def _encode_varying_actions(
    evaluated: EvaluatedPolicy, fold: FoldContext
) -> dict[int, FloatArray]:
    """Return by step one number for each decision, unless all are the same."""
    encoded = {}
    for t, (policy, step) in enumerate(zip(evaluated, fold.fits.steps, strict=True)):
        codes = (np.cos(a) * p for a, p in policy.action_probabilities.items())
        if np.ptp(values := np.round(sum(codes, np.zeros(len(step.actions))), 12)):
            encoded[t] = values
    return encoded


def _group_rows(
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
