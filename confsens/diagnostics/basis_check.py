"""Checks on a confounded step's worst-case fit, from its residual traces."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np
import scipy

from confsens.arrays import FloatArray, IntArray, sum_by_group
from confsens.diagnostics.checks import Finding, build_finding
from confsens.estimators.scores import ResidualTrace
from confsens.formula.design import Design, compute_whitener
from confsens.models.fits import NuisanceFits
from confsens.sensitivity.model import Sensitivity
from confsens.solvers.basis import build_basis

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
    ordered = sorted(traces, key=attrgetter("step", "is_baseline", "action"))
    for step, group in groupby(ordered, key=attrgetter("step")):
        step_traces = list(group)
        regressors, tests = sensitivity.get_basis(fits, step), []
        for (_, action), same in groupby(
            step_traces, attrgetter("is_baseline", "action")
        ):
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
            offset = sum(len(fits.steps[t].actions) for t in earlier_steps)
            return model.design.dense.take(rows + offset, axis=1)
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
