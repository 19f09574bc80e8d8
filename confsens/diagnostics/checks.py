"""Findings, and the checks on the data, the policies' inputs and the estimates."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, groupby, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray, sum_by_group
from confsens.data.context import FormulaContext
from confsens.data.episodes import EvaluatedPolicy
from confsens.estimators.horizons import measure_unobservable
from confsens.estimators.scores import BoundGrid, ResidualTrace
from confsens.estimators.weights import MIN_ESS, compute_effective_size
from confsens.formula.design import Design, compute_whitener
from confsens.inference.estimand import Estimand, ScoreRequest
from confsens.inference.estimation import Estimation
from confsens.inference.limits import compute_t_quantile
from confsens.inference.sampling_error import count_following_clusters
from confsens.models.entry import EntryWeights, get_entry
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext
from confsens.policies.declarations import FromArray
from confsens.policies.evaluation import Policy, list_nested_policies
from confsens.policies.external import Function
from confsens.sensitivity.model import Sensitivity
from confsens.solvers.basis import build_basis

# Below these effective counts, cluster-robust limits are unreliable.
_MIN_CLUSTERS = 15
_MIN_FOLLOWING_CLUSTERS = 10
# A warning is issued beyond each of these.
_MAX_DROPPED_FRACTION = 0.05
MAX_VARIANCE_SHARE = 0.4  # of a single episode
_MIN_ROWS_PER_COEFFICIENT = 10  # for an outcome model that is not cross-fitted
_MAX_MARGIN_RATIO = 2  # to Student's margin

# The test of an opaque policy's inputs can refuse it, so a false alarm must be rare.
_MAX_Z = 5
# Of a variance or a covariance. A tree leaves some of any function unexplained.
_MAX_UNEXPLAINED_SHARE = 0.05
_MIN_LEAF_ROWS = 5
_MAX_ROWS = 5_000  # limits the time of that test's trees

# A misfit is reported if it is this significant, and explains this much variance.
BASIS_P_VALUE = 0.001
_MIN_EXPLAINED = 0.01
# With fewer effective episodes in the tail, a worst-case fit is mostly noise.
MIN_SHORTFALL_ESS = 10
# These limit the time of the test, and keep its chi-squared approximation accurate.
_MAX_TESTED_ROWS = 10_000
_MAX_TEST_REGRESSORS = 20
_ROWS_PER_TEST_REGRESSOR = 20


@dataclass(frozen=True)
class Finding:
    """A condition that a check detected: its `code`, and the `values` that describe it.

    The reporting layer has a message for each code.
    """

    code: str
    values: Mapping[str, Any] = field(default_factory=dict)


def build_finding(code: str, **values: Any) -> Finding:
    return Finding(code, values)


def check_clusters(fits: NuisanceFits) -> Iterator[Finding]:
    if fits.data.clusters is not None:
        sizes = np.bincount(fits.data.clusters, fits.weights).astype(float)
        effective_count = round(compute_effective_size(sizes))
        if effective_count < _MIN_CLUSTERS:
            yield build_finding(
                "few_clusters", count=len(sizes), effective_count=effective_count
            )


def check_data(
    context: FormulaContext, fits: NuisanceFits, sensitivity: Sensitivity
) -> Iterator[Finding]:
    yield from check_clusters(fits)
    fraction = context.n_incomplete / (context.n_incomplete + fits.n_episodes)
    if fraction > _MAX_DROPPED_FRACTION:
        yield build_finding("dropped_episodes", fraction=fraction)
    if any(step.by_action is None for step in fits.propensities.values()):
        yield build_finding("positivity_unchecked")
    if fits.data.is_point_treatment:
        yield build_finding("point_treatment")
    if context.has_uneven_gaps:
        code = "uneven_event_steps" if fits.data.follow_up else "uneven_time_gaps"
        yield build_finding(code, column=context.settings.time)
    follow_up = fits.data.follow_up
    if fits.entry is not None:
        yield build_finding("delayed_entry")
        yield from _check_entry_weights(fits.entry)
    elif sensitivity.covers_drop_out:
        if not any(spec.administrative for spec in context.specs):
            yield build_finding("censoring_is_drop_out")
    elif fits.censoring_weights or (follow_up and follow_up.censoring_designs):
        yield build_finding("censoring_assumed_ignorable")


def _check_entry_weights(entry: EntryWeights) -> Iterator[Finding]:
    """Warn if omitting the last entrants would at least double the effective size."""
    times = get_entry(entry.data).times
    order = np.argsort(times)
    weights = (entry.values * entry.data.weights)[order]
    sizes = weights.cumsum() ** 2 / (weights**2).cumsum()
    is_last = np.diff(times[order], append=np.inf) > 0  # a cut-off keeps whole ties
    best = np.argmax(sizes * is_last)
    if sizes[best] > 2 * sizes[-1]:
        yield build_finding(
            "uneven_entry_weights",
            largest=entry.values.max(),
            ess=sizes[-1],
            time=times[order][best],
            kept_ess=sizes[best],
        )


def check_estimates(names: Sequence[Hashable], result: Estimation) -> Iterator[Finding]:
    """Check one method's result. `names` has an entry for each cell."""
    estimand = result.estimand
    for name, count in zip(names, count_following_clusters(estimand), strict=True):
        if count < _MIN_FOLLOWING_CLUSTERS:
            yield build_finding("few_following_clusters", name=name, count=round(count))
    for name, (pair, _) in zip(names, estimand.cells, strict=True):
        if any(policy[0].has_absent_weight for policy in pair):
            yield build_finding("bounded_absent_weight", name=name)
    fits, outcome = estimand.fits, estimand.outcome
    if fraction := max(
        measure_unobservable(fits, policy, outcome, group.population_weights)
        for policy in estimand.policies
        for group in estimand.target.groups
    ):
        yield build_finding("short_follow_up", fraction=min(fraction, 1))
    if estimand.estimator.is_cross_fitted and not estimand.folds.splits:
        row_count = _count_rows_per_coefficient(estimand)
        if row_count < _MIN_ROWS_PER_COEFFICIENT:
            yield build_finding("in_sample_overfit", row_count=row_count)
    if not estimand.target.has_design:  # coefficients are on another scale
        yield from _check_values(names, result)
        if wide := list(compress(names, find_wide_margins(result, 0))):
            yield build_finding("wide_interval", names=wide)
    if result.curves.was_nested:
        yield build_finding("bounds_nested")
    if result.curves.was_clipped:
        yield build_finding("clipped_to_range")


def measure_variance_shares(result: Estimation) -> list[float]:
    """Return each policy's largest share of the variance from a single episode."""
    fits, grid = result.estimand.fits, result.grid
    if not result.estimand.estimator.uses_propensities:
        return [0.0] * len(result.scores)
    rows = {int(grid.lower_rows[-1]), int(grid.upper_rows[-1])}
    return [
        max(_measure_variance_share(fits, scores.values[row]) for row in rows)
        for scores in result.scores
    ]


def _measure_variance_share(fits: NuisanceFits, values: FloatArray) -> float:
    minimum, maximum = values.min(), values.max()
    if maximum - minimum <= 1e-12 * max(-minimum, maximum):
        return 0.0
    squares = (fits.weights * (values - fits.compute_mean(values))) ** 2
    return float(squares.max() / (squares.sum() or 1))


def check_variance_shares(
    names: Sequence[Hashable], shares: FloatArray, n_episodes: int
) -> Iterator[Finding]:
    for name, share in zip(names, shares, strict=True):
        if share > MAX_VARIANCE_SHARE and n_episodes >= MIN_ESS:
            yield build_finding("heavy_tail", name=name, fraction=share)


def measure_clipping(estimand: Estimand) -> tuple[FloatArray, FloatArray]:
    """Return each policy's estimate without and with clipping and truncation."""
    means = estimand.target.replace_groups(design=None, to_terms=None)
    clipped = replace(estimand, target=means)
    unclipped = clipped.replace_fits(
        replace(estimand.fits, min_propensity=0.0, max_weight=np.inf)
    )
    request = ScoreRequest(BoundGrid.build_two_sided())
    before, after = (
        each.compute_values(request)[:, 0] for each in (unclipped, clipped)
    )
    return before, after


def _count_rows_per_coefficient(estimand: Estimand) -> float:
    minimum = np.inf
    for t, step in enumerate(estimand.outcome.data.steps):
        design = step.regressors.design
        is_shared = bool(step.regressors.counterfactual_designs)
        actions = {a for p in estimand.policies for a in p[t].action_probabilities}
        for action in actions:
            row_count = int(np.count_nonzero(is_shared | (step.actions == action)))
            minimum = min(minimum, row_count / (design.n_groups + len(design.dense)))
    return minimum


def _check_values(names: Sequence[Hashable], result: Estimation) -> Iterator[Finding]:
    """Check the estimates and bounds before they are nested or clipped."""
    outcome, method, grid = result.estimand.outcome, result.method, result.grid
    returns = outcome.uncensored_returns
    minimum, maximum = float(returns.min()), float(returns.max())
    tolerance = 1e-7 * (maximum - minimum) + 1e-12 * max(abs(minimum), abs(maximum))
    minimum, maximum = result.estimand.convert_range(minimum, maximum)
    for name, row in zip(names, result.estimate.value, strict=True):
        if (
            not (outcome.is_binary and result.estimand.estimator.is_range_preserving)
            and not minimum - tolerance <= row[0] <= maximum + tolerance
        ):
            yield build_finding(
                "estimate_out_of_range",
                name=name,
                method=method,
                minimum=minimum,
                maximum=maximum,
            )
        excess = {
            "lower": row[grid.lower_rows] - row[grid.lower_rows[0]],
            "upper": row[grid.upper_rows[0]] - row[grid.upper_rows],
        }
        for side in excess:
            if (excess[side] > tolerance).any():
                yield build_finding(
                    "bound_crosses_estimate", name=name, method=method, side=side
                )


def find_wide_margins(result: Estimation, index: int) -> BoolArray:
    """Mark the terms whose limits at the Γ with `index` are far beyond Student's."""
    curves, estimate = result.curves, result.estimate
    quantiles = compute_t_quantile(result.options.level, estimate.degrees_of_freedom)
    margins = np.array([curves.lower - curves.ci_lower, curves.ci_upper - curves.upper])
    std_errors = np.array([curves.std_error_lower, curves.std_error_upper])
    rounding = 1e-12 * np.abs(curves.estimate)
    limits = _MAX_MARGIN_RATIO * quantiles * std_errors[..., index] + rounding
    return (margins[..., index] > limits).any(axis=0)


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
        values: FloatArray = np.zeros(len(step.actions)) + sum(codes)
        if np.ptp(values := values.round(12)):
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


@dataclass(frozen=True)
class BasisCheck:
    """One confounded step at the largest Γ: the worst over actions and sides.

    `p_value` tests whether the residual depends on κ and the covariates, and
    `explained` is the fraction of its variance that they explain. `shortfall_ess` is
    the effective number of episodes below κ.
    """

    step: int
    p_value: float
    explained: float
    shortfall_ess: float
    is_full_rank: bool
    misfits: bool


def run_basis_checks(
    fits: NuisanceFits, sensitivity: Sensitivity, traces: Sequence[ResidualTrace]
) -> list[BasisCheck]:
    """Summarise one policy's `traces` for each confounded step."""
    checks = []
    # A policy and its baseline can share rows, which must not be counted twice.
    fit_key = attrgetter("is_baseline", "is_drop_out", "action")
    ordered = sorted(traces, key=lambda trace: (trace.step, *fit_key(trace)))
    for step, group in groupby(ordered, key=attrgetter("step")):
        step_traces = list(group)
        regressors, tests = sensitivity.get_basis(fits, step), []
        for (*_, action), same in groupby(step_traces, fit_key):
            tests += _test_residuals(fits, regressors.get_design(action), list(same))
        p_value, explained = min(tests, default=(1.0, 0.0))
        p_value = min(1.0, p_value * max(len(tests), 1))
        totals, squares = np.hstack(
            [
                np.sum([trace.shortfall_sums for trace in side], axis=0)
                for _, side in groupby(step_traces, key=attrgetter("is_baseline"))
            ]
        )
        checks.append(
            BasisCheck(
                step + 1,
                p_value,
                explained,
                float(np.min(totals**2 / np.where(squares > 0, squares, 1))),
                all(trace.is_full_rank for trace in step_traces),
                misfits=p_value < BASIS_P_VALUE and explained > _MIN_EXPLAINED,
            )
        )
    return checks


def list_basis_findings(
    name: Hashable, checks: Sequence[BasisCheck], gamma: float, has_wide_margin: bool
) -> Iterator[Finding]:
    """`has_wide_margin` is whether the tail allowance dominates at `gamma`."""
    sparse = [check for check in checks if check.shortfall_ess < MIN_SHORTFALL_ESS]
    if sparse and has_wide_margin:
        yield build_finding(
            "few_tail_episodes",
            name=name,
            steps=[check.step - 1 for check in sparse],
            gamma=gamma,
            count=round(min(check.shortfall_ess for check in sparse)),
        )
    if misfits := [check for check in checks if check.misfits]:
        worst = max(misfits, key=attrgetter("explained"))
        yield build_finding(
            "basis_misfit",
            name=name,
            steps=[check.step - 1 for check in misfits],
            gamma=gamma,
            explained=worst.explained,
            p_value=worst.p_value,
        )


def _test_residuals(
    fits: NuisanceFits, design: Design, traces: list[ResidualTrace]
) -> list[tuple[float, float]]:
    """Test each side's residual for structure outside the span of `design`."""
    step = traces[0].step
    rows = np.concatenate([trace.rows for trace in traces])
    subsample = slice(None, None, len(rows) // _MAX_TESTED_ROWS + 1)
    kappas = np.hstack([trace.kappa for trace in traces])[:, subsample]
    residuals = np.hstack([trace.residuals for trace in traces])[:, subsample]
    rows = rows[subsample]
    n_regressors = min(_MAX_TEST_REGRESSORS, len(rows) // _ROWS_PER_TEST_REGRESSOR)
    if not n_regressors:
        return []
    subset = design.take_rows(rows)
    basis = build_basis(subset, np.arange(len(rows)), np.ones(len(rows)))
    covariates = _get_propensity_columns(fits, step, rows, design)[:n_regressors]
    squares = subset.dense[: n_regressors - len(covariates)] ** 2
    # Without dense columns, κ varies within a group only by fold.
    centered = (kappas - kappas.mean(axis=1, keepdims=True)) * bool(subset.n_columns)
    block = np.vstack([residuals, centered**2, covariates, squares])
    if subset.group_codes is not None:
        block = block.take(basis.rows, axis=1)
    if not np.isfinite(covariates).all():  # an estimator's features may be NaN
        np.nan_to_num(block, copy=False)
    block -= basis.compute_fitted(basis.fit_least_squares(block))
    clusters = fits.data.clusters
    if clusters is not None:
        clusters = clusters[fits.steps[step].rows][rows[basis.rows]]
    gram, count = block @ block.T / len(rows), len(kappas)
    tests = []
    for side in range(count):
        tested = np.r_[count + side, 2 * count : len(block)]
        products = block[tested]
        products *= block[side] / len(rows)
        if clusters is not None:
            products = sum_by_group(products, clusters)
        moments = gram[np.ix_(tested, tested)], gram[side, tested], gram[side, side]
        tests.append(_run_score_test(*moments, products))
    return tests


def _get_propensity_columns(
    fits: NuisanceFits, step: int, rows: IntArray, excluded: Design
) -> FloatArray:
    for model in fits.data.propensity_designs:
        if step in model.steps and model.design is not excluded:
            earlier_steps = model.steps[: model.steps.index(step)]
            start = sum(fits.steps[t].decision_count for t in earlier_steps)
            data = fits.steps[step]
            columns = model.design.dense[:, start : start + data.decision_count]
            return data.expand_decisions(columns, 0).take(rows, axis=1)
    return np.zeros((0, len(rows)))


def _run_score_test(
    gram: FloatArray, covariances: FloatArray, variance: float, products: FloatArray
) -> tuple[float, float]:
    """Return the robust p-value for no correlation with a residual, and the R².

    `gram` is the regressors' covariance matrix, and `variance` is the residual's.
    `products` has each independent unit's term of their `covariances`.
    """
    whitener, is_spanned = compute_whitener(gram, absolute=1e-8)
    if not is_spanned.any() or variance < 1e-16:
        return 1.0, 0.0
    whitener = whitener[is_spanned]
    total = whitener @ covariances
    noise = whitener @ (products @ products.T) @ whitener.T
    statistic = total @ np.linalg.pinv(noise, 1e-10, hermitian=True) @ total
    p_value = scipy.special.chdtrc(len(whitener), statistic)
    return float(p_value), float(total @ total / variance)
