"""A propensity model on the formula's own columns, with its sampling error.

Coefficients have shape (logits, groups + columns): an intercept for each group, then
a slope for each column, which is 0 if the column is aliased.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import scipy

from confsens.arrays import FloatArray, IntArray, RowIndex, make_chunks
from confsens.data.context import FormulaContext, resolve_propensity_formula
from confsens.data.episodes import Stage, stack_stage_rows
from confsens.data.preprocessing import find_propensity_group
from confsens.errors import ConfsensError, SolverError
from confsens.formula.design import Design, Whitening, fit_whitening
from confsens.formula.history import HistoryView
from confsens.formula.matrices import DesignEncoding, build_design
from confsens.formula.parsing import Formula
from confsens.models.fits import NuisanceFits, encode_classes, read_responses
from confsens.solvers.basis import OrthonormalBasis, build_basis
from confsens.solvers.logistic import LogitFit, LogitHessian, fit_logit

# The variance of a diverging coefficient, per row and over its column's range, exceeds
# this. That of a finite coefficient is at most about 4n.
DIVERGENT_VARIANCE = 1e9
_PERIOD_COUNT = 20  # of drop-out with `Surv`


@dataclass(frozen=True, eq=False)
class PropensityData:
    """Some `rows` of the decisions in `view`. `class_codes` indexes `classes`."""

    view: HistoryView
    design: Design
    encoding: DesignEncoding
    classes: IntArray
    class_codes: IntArray
    episodes: IntArray
    weights: FloatArray
    units: IntArray  # each row's episode or cluster, zero-based
    rows: RowIndex


def build_propensity_data(
    context: FormulaContext,
    fits: NuisanceFits,
    formula: Formula,
    steps: Sequence[int],
    stage: Stage | None = None,
    use_groups: bool = True,
) -> PropensityData:
    """Evaluate `formula` at `steps`, with the action or the censoring as response."""
    by_step, codes = read_responses(fits.data, steps, stage)
    episodes = np.concatenate([np.arange(fits.n_episodes)[each] for each in by_step])
    rows = stack_stage_rows([fits.steps[t] for t in steps], stage)
    view = context.history.build_view(steps)
    return _assemble_data(fits, formula, view, rows, episodes, codes, use_groups)


def build_drop_out_data(
    context: FormulaContext, fits: NuisanceFits, formula: Formula, steps: Sequence[int]
) -> PropensityData:
    """Return the periods at risk of drop-out, with an intercept for each period.

    With `Surv` they are short, so that an odds ratio is nearly a hazard ratio.
    """
    if (follow_up := fits.data.follow_up) is None or not fits.data.has_durations:
        # Censoring before and after the outcome has the same terms: use the larger.
        stage = max(
            (s for s in fits.steps[steps[0]].censoring if s.is_drop_out),
            key=lambda s: sum(
                fits.steps[t].find_censored(s).sum()
                for t in steps
                if s in fits.steps[t].censoring
            ),
        )
        steps = [t for t in steps if stage in fits.steps[t].censoring]
        data = build_propensity_data(context, fits, formula, steps, stage, False)
        sizes = [fits.steps[t].find_reached(stage).sum() for t in steps]
    else:
        is_lost, ranks = follow_up.is_lost, follow_up.ranks
        levels = np.arange(1, _PERIOD_COUNT + 1) / _PERIOD_COUNT
        ends = np.unique(np.quantile(ranks[is_lost], levels, method="inverted_cdf"))
        # Any other ending is at risk in the periods whose middle drop-out it outlasts.
        periods = np.searchsorted(ends, ranks)
        middles = [np.median(ranks[is_lost & (periods == k)]) for k in range(len(ends))]
        entries = 0 if follow_up.entry is None else follow_up.entry.ranks
        by_period = [
            np.flatnonzero(
                np.where(is_lost, periods >= k, ranks > middle)
                & ((entries <= middle) | (is_lost & (periods == k)))
            )
            for k, middle in enumerate(middles)
        ]
        codes = [1 * (is_lost & (periods == k))[r] for k, r in enumerate(by_period)]
        rows, view = np.concatenate(by_period), context.history.build_view(steps)
        data = _assemble_data(fits, formula, view, rows, rows, codes, False)
        data = replace(data, weights=fits.sampling_weights[rows])
        sizes = list(map(len, by_period))
    periods = np.repeat(np.arange(len(sizes)), sizes)
    design = replace(data.design, group_codes=periods, n_groups=len(sizes))
    return replace(data, design=design)


def _assemble_data(
    fits: NuisanceFits,
    formula: Formula,
    view: HistoryView,
    rows: RowIndex,
    episodes: IntArray,
    codes: Sequence[IntArray],
    use_groups: bool,
) -> PropensityData:
    classes, class_codes = encode_classes(list(codes))
    clusters = fits.data.clusters
    _, units = np.unique(
        episodes if clusters is None else clusters[episodes], return_inverse=True
    )
    design, encoding = build_design(formula, view, use_groups)
    design, weights = design.select_rows(rows), fits.weights[episodes]
    return PropensityData(
        view, design, encoding, classes, class_codes, episodes, weights, units, rows
    )


@dataclass(frozen=True, eq=False)
class LogisticModel:
    """A fitted model. `class_codes` is zero-based, and aligned with `basis.rows`."""

    design: Design
    whitening: Whitening
    basis: OrthonormalBasis
    class_codes: IntArray
    fit: LogitFit

    @cached_property
    def coefficients(self) -> FloatArray:
        return self._unwhiten_coefficients(self.fit.coefficients)

    @property
    def n_separated(self) -> int:
        """The number of rows in which some class has a fitted probability of 0."""
        mask = self.fit.separation_mask
        return 0 if mask is None else int(mask.any(axis=0).sum())

    @property
    def competing_pairs(self) -> list[tuple[int, int]]:
        """The pairs of classes that both have a positive probability in some row."""
        pairs = combinations(range(self._n_logits + 1), 2)
        mask = self.fit.separation_mask
        return [
            (a, b) for a, b in pairs if mask is None or not (mask[a] | mask[b]).all()
        ]

    def compute_std_errors(self, units: IntArray | None) -> FloatArray:
        """Return the slopes' errors, after the intercept's if there are no groups.

        With `units`, each row's cluster, they are sandwich errors. They are infinite
        for a separated term, and 0 for an aliased one.
        """
        size, n_logits = self.basis.size, self._n_logits
        first = self.basis.n_groups * (self.design.group_codes is not None)
        jacobian = self._unwhiten_coefficients(np.eye(size - first, size, first))
        jacobian = np.pad(jacobian[:, first:], ((first, 0), (0, 0)))
        contrasts = np.kron(np.eye(n_logits), jacobian.T)
        solved = self._hessian.solve_system(contrasts.reshape(-1, n_logits, size))
        solved = solved.reshape(contrasts.shape)
        row_variances = np.vecdot(contrasts, solved)
        variances = row_variances / len(self.class_codes)
        if units is not None:
            scores = self.compute_unit_scores(units)
            parts = (scores @ solved[chunk].T for chunk in make_chunks(len(solved), 8))
            variances = np.concatenate([(part**2).sum(axis=0) for part in parts])
        if self.fit.separation_mask is not None:
            ranges = np.r_[np.ones(int(not first)), np.ptp(self.design.dense, axis=1)]
            scaled = row_variances * np.tile(ranges, n_logits) ** 2
            variances[scaled > DIVERGENT_VARIANCE] = np.inf
        return np.sqrt(variances.clip(0)).reshape(n_logits, -1)

    def compute_unit_scores(
        self, units: IntArray
    ) -> FloatArray | scipy.sparse.csr_array:
        """Return the (units, parameters) scores in the basis: sparse if most are 0."""
        sparse, basis, n_units = scipy.sparse, self.basis, int(units.max()) + 1
        rows = np.arange(len(self.class_codes))
        indicators = (1 / basis.group_norms[basis.row_groups], (rows, basis.row_groups))
        matrix = sparse.hstack(
            [sparse.csr_array(indicators), sparse.csr_array(basis.columns.T)]
        )
        targets = self.class_codes == np.arange(1, self._n_logits + 1)[:, None]
        residuals = targets - self.fit.probabilities[1:]
        residuals *= basis.weights * np.sqrt(n_units / max(n_units - 1, 1))
        indices = (units[basis.rows], rows)
        scores = sparse.hstack(
            [sparse.csr_array((row, indices)) @ matrix for row in residuals], "csr"
        )
        return scores.toarray() if 2 * scores.nnz > np.prod(scores.shape) else scores

    def compute_coefficient_shifts(self, scores: FloatArray) -> FloatArray:
        """Return one Newton step for each row of summed unit `scores`."""
        shape = (len(scores), self._n_logits, -1)
        solved = self._hessian.solve_system(scores.reshape(shape))
        flat = solved.reshape(-1, self.basis.size)
        return self._unwhiten_coefficients(flat).reshape(shape)

    @property
    def _n_logits(self) -> int:
        return len(self.fit.coefficients)

    @cached_property
    def _hessian(self) -> LogitHessian:
        return LogitHessian(self.basis, self.fit.probabilities)

    def _unwhiten_coefficients(self, coefficients: FloatArray) -> FloatArray:
        fit = self.basis.build_fit(coefficients)
        slopes = fit.slopes @ self.whitening.matrix
        offsets = slopes @ self.whitening.center
        return np.hstack([fit.intercepts - offsets[:, None], slopes])


def fit_logistic(
    design: Design,
    class_codes: IntArray,
    weights: FloatArray,
    probabilities: FloatArray | None = None,
) -> LogisticModel:
    """Fit an unwhitened `design`. Every class must occur in `class_codes`.

    `probabilities` are those of an earlier fit of the same model, to start from.
    """
    whitening = fit_within_group_whitening(design, weights)
    rows = np.arange(len(class_codes))
    basis = build_basis(whitening.transform_design(design), rows, weights)
    class_codes = class_codes[basis.rows]
    targets = class_codes == np.arange(1, class_codes.max() + 1)[:, None]
    fit = fit_logit(basis, targets, probabilities)
    return LogisticModel(design, whitening, basis, class_codes, fit)


def fit_intercepts(
    class_codes: IntArray, weights: FloatArray, units: IntArray | None
) -> tuple[FloatArray, FloatArray]:
    """Return the (logits, 1) coefficients and errors of a model without covariates.

    This closed form is linear in the classes. `units` is as in `compute_std_errors`.
    """
    totals = np.bincount(class_codes, weights)
    variances = (1 / totals[1:] + 1 / totals[0]) * weights.mean()
    if units is not None:
        # A unit's influence on a log odds is its share of one class minus the other's.
        shares = scipy.sparse.csr_array(
            (weights / totals[class_codes], (class_codes, units))
        )
        squares, n_units = shares.power(2).sum(axis=1), shares.shape[1]
        variances = (squares - 2 * (shares @ shares[[0]].toarray()[0]) + squares[0])[1:]
        variances *= n_units / max(n_units - 1, 1)
    return np.log(totals[1:, None] / totals[0]), np.sqrt(variances.clip(0))[:, None]


def fit_within_group_whitening(design: Design, weights: FloatArray) -> Whitening:
    """Whiten within groups, so that a column which the groups span is aliased too."""
    groups = design.group_codes
    if groups is None or not len(design.dense):
        return fit_whitening(design.dense, weights)
    center = design.dense @ weights / weights.sum()
    group_weights = np.bincount(groups, weights)[groups]
    residuals = design.dense - center[:, None]
    for column in residuals:
        original_range = np.ptp(column)
        column -= np.bincount(groups, column * weights)[groups] / group_weights
        column *= np.ptp(column) > 1e-9 * original_range  # any less is rounding error
    return replace(fit_whitening(residuals, weights), center=center)


def fit_with_statsmodels(context: FormulaContext, fits: NuisanceFits, step: int) -> Any:
    """Fit the propensity model of the zero-based `step`, in the data's row order."""
    from statsmodels.discrete.discrete_model import Logit, MNLogit
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    spec, steps = find_propensity_group(context, fits.data, step)
    if spec.formula is None:
        raise _build_error(step, "its propensities are logged", "Use a formula")
    if getattr(spec.model, "estimator", None) is not None:
        raise _build_error(step, "it is a scikit-learn model", "Use a formula")
    formula = resolve_propensity_formula(context, spec, steps)
    data = build_propensity_data(context, fits, formula, steps, use_groups=False)
    is_binary, is_weighted = len(data.classes) == 2, bool(np.ptp(data.weights) > 0)
    exog = _build_exog(data, step, is_weighted)

    rows = data.view.rows[data.rows]
    order = np.argsort(rows, kind="stable")
    exog = exog.take(order).set_axis(context.history.frame.index[rows[order]])
    endog = pd.Series(data.class_codes[order], exog.index, name=str(spec.column))
    options: dict[str, Any] = {"cov_type": "HC0"} if is_weighted else {}
    if fits.data.clusters is not None:
        options = {"cov_type": "cluster", "cov_kwds": {"groups": data.units[order]}}
    if is_weighted:
        model = GLM(endog, exog, Binomial(), var_weights=data.weights[order])
        result = model.fit(tol=1e-12, **options)
        has_converged = result.converged
    else:
        if not is_binary:
            labels = [str(context.action_labels[code]) for code in data.classes]
            dummies = np.eye(len(labels))[endog.to_numpy()]
            endog = pd.DataFrame(dummies, exog.index, labels)
        model = (Logit if is_binary else MNLogit)(endog, exog, check_rank=False)
        result = model.fit(disp=0, maxiter=100, **options)
        has_converged = result.mle_retvals["converged"]
    if not has_converged or not np.isfinite(result.params).all(axis=None):
        raise SolverError(
            f"statsmodels did not converge on the propensity model of step {step + 1}. "
            "Center and rescale its covariates; model.summary() shows the coefficients."
        )
    return result


def _build_exog(data: PropensityData, step: int, is_weighted: bool) -> pd.DataFrame:
    """Return the design with an intercept and without its aliased columns."""
    if len(data.classes) == 1:
        raise _build_error(step, "only one action occurs", "Choose another step")
    if is_weighted and len(data.classes) > 2:
        reason = "its multinomial model ignores weights"
        raise _build_error(step, reason, "model.summary() shows the weighted fit")
    model = fit_logistic(data.design, data.class_codes, data.weights)
    if model.n_separated:
        reason = f"{model.n_separated:,} rows are perfectly separated"
        raise _build_error(
            step, reason, "model.summary() names the terms to merge or drop"
        )
    exog = pd.DataFrame(data.design.dense.T, columns=list(data.encoding.names))
    exog = exog.loc[:, model.whitening.is_kept]
    exog.insert(0, "Intercept", 1.0, allow_duplicates=True)
    return exog


def _build_error(step: int, reason: str, remedy: str) -> ConfsensError:
    return ConfsensError(
        f"statsmodels cannot fit the propensity model of step {step + 1}: {reason}. "
        f"{remedy}."
    )
