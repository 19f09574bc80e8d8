"""The base of the estimators that fit outcome models."""

from collections.abc import Iterator, Sequence
from functools import partial

from confsens.arrays import FloatArray
from confsens.data.step_policy import EvaluatedPolicy
from confsens.estimators.backward_pass import DEFAULT_OPTIONS, PassOptions, PassState
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.cross_fitting import PassRequest, cross_fit
from confsens.estimators.horizons import get_horizon_time
from confsens.estimators.risk_scores import Risks, compute_risk_scores, iterate_risks
from confsens.estimators.scores import Scores


class OutcomeBasedEstimator(Estimator):
    """Scores from the backward pass or, with `Surv`, from a sweep through time."""

    supports_durations = True
    pass_options = DEFAULT_OPTIONS

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return self.run_passes(self.choose_folds(task), self.pass_options)

    def iterate_scores(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        if not task.fits.data.has_durations:
            return super().iterate_scores(task, horizons)
        task = self.choose_folds(task)
        risks = iterate_risks(task, horizons, self.pass_options.use_fitted_values)
        return map(partial(self._score_risks, task), risks)

    def choose_folds(self, task: ScoringTask) -> ScoringTask:
        """Return `task` with the folds on which to fit the outcome models."""
        return task

    def run_passes(self, task: ScoringTask, options: PassOptions) -> list[Scores]:
        if not task.fits.data.has_durations:
            return cross_fit(task, self.run_pass, options)
        time, is_fitted = get_horizon_time(task.outcome), options.use_fitted_values
        # An outcome serves one population, whose multipliers differ only in number.
        term_count = None if task.multipliers is None else len(task.multipliers)
        (fold,) = task.folds.in_sample.folds
        risks = fold.get_outcome_cache(task.outcome).get_or_compute(
            ("risks", tuple(task.policies), is_fitted, term_count),
            partial(next, iterate_risks(task, [time], is_fitted)),
        )
        return self._score_risks(task, risks)

    def run_pass(self, request: PassRequest) -> list[PassState]:
        return request.run_pass()

    def add_worst_cases(
        self,
        task: ScoringTask,
        policy: EvaluatedPolicy,
        risks: Risks,
        values: FloatArray,
    ) -> None:
        """Turn the rows of `values` into bounds in place, if this estimator has any."""

    def _score_risks(self, task: ScoringTask, risks: Risks) -> list[Scores]:
        results, signs = [], task.grid.row_signs
        for policy, correction in zip(task.policies, risks.corrections, strict=True):
            values = compute_risk_scores(task.fits, policy, risks, signs)
            self.add_worst_cases(task, policy, risks, values)
            results.append(Scores(values, nuisance_correction=correction))
        return results
