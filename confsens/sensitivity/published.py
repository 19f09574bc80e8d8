"""The bounds of Namkoong et al. (2020): Theorem 2, and Lemma 2 in both models."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray, take_rows
from confsens.data.episodes import EpisodeData, EvaluatedPolicy, Probability
from confsens.errors import ConfsensError
from confsens.estimators import weights
from confsens.estimators.base import ScoringTask
from confsens.estimators.importance_sampling import build_weighted_scores
from confsens.estimators.scores import FitLog, Scores
from confsens.estimators.step_weights import (
    add_weight_gradient,
    compute_total_weights,
    finish_step,
    has_formula_propensities,
    weight_censoring,
    weight_returns,
)
from confsens.estimators.support import get_propensity_ceiling
from confsens.formula.design import Design
from confsens.models.fits import NuisanceFits
from confsens.models.propensity_influence import PropensityGradient
from confsens.sensitivity.base import Confounding, SensitivityModel
from confsens.sensitivity.marginal import MarginalModel
from confsens.sensitivity.rosenbaum import RosenbaumModel
from confsens.solvers.basis import ArrowheadMatrix, OrthonormalBasis, build_basis
from confsens.solvers.expectile import (
    ExpectileProblem,
    SolverReport,
    solve_expectile_problems,
)


@dataclass(frozen=True, eq=False)
class _Term:
    """`probability` × (1 − propensity) × `kappa`, for those who did not take `action`.

    `loss_weights` is Γ for a training row in the tail and 1 otherwise, by score row.
    """

    action: int
    probability: Probability
    propensity: FloatArray
    basis: OrthonormalBasis
    design: Design
    kappa: FloatArray
    loss_weights: FloatArray


@dataclass(frozen=True, eq=False)
class _StepFit:
    """The score of the confounded step is `factual` × `response` plus the `terms`."""

    response: FloatArray
    factual: FloatArray
    terms: list[_Term]
    report: SolverReport


class NamkoongBound(RosenbaumModel):
    """The ℓ_Γ program on the importance-weighted return, at one confounded step."""

    name = "namkoong"
    supports_normalize = True

    def __init__(self, confounding: Confounding, normalize: bool = False) -> None:
        if len(confounding.steps) != 1:
            raise ConfsensError(
                "bound='namkoong' is for exactly one confounded step. Give confounded= "
                "one step, or use bound='tight' (or 'naive'), which allow several."
            )
        super().__init__(confounding, normalize)
        (self._step,) = confounding.steps
        self._regressors = confounding.bases[self._step]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_formula_propensities(data)

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        fits, t = task.fits, self._step
        if fits.propensities[t].by_action is None and len(fits.observed_actions[t]) > 2:
            raise ConfsensError(
                "bound='namkoong' needs every action's probability, but only that of"
                " the action taken is logged. Give logged() a dict of action to column,"
                " or use bound='tight'."
            )
        (fold,) = task.folds.in_sample.folds
        row_weights = fits.weights[fits.steps[t].rows] * fits.inverse_propensities[t]
        bases = {
            action: build_basis(
                self._regressors.get_design(action),
                fold.get_training_rows(t, action),
                row_weights,
                self.confounding.penalty,
            )
            for action in {a for p in task.policies for a in p[t].action_probabilities}
        }
        return [self._score_policy(task, policy, bases) for policy in task.policies]

    def _score_policy(
        self,
        task: ScoringTask,
        policy: EvaluatedPolicy,
        bases: Mapping[int, OrthonormalBasis],
    ) -> Scores:
        fits, t = task.fits, self._step
        weights.require_followers(weights.compute_weights(fits, policy))
        later = weight_returns(
            task, policy, task.outcome.returns[None], range(t + 1, len(policy))
        )
        fit = self._fit_step(
            task, policy, weight_censoring(task, policy, t, later), bases
        )
        values = fit.factual * fit.response + np.zeros((task.grid.n_rows, 1))
        for term in fit.terms:
            values += term.probability * (1 - term.propensity) * term.kappa
        values = finish_step(task, policy, t, later, values)
        values = weight_returns(task, policy, values, range(t))
        normalizer = compute_total_weights(fits, policy, t) if self.normalize else None
        if normalizer is not None:
            values /= fits.compute_mean(normalizer)
        correction = None
        if task.multipliers is not None:
            correction = np.array(
                [
                    self._compute_correction(
                        task, policy, fit, later, values, normalizer, m
                    )
                    for m in task.multipliers
                ]
            )
        return Scores(values, FitLog(fit.report), correction)

    def _fit_step(
        self,
        task: ScoringTask,
        policy: EvaluatedPolicy,
        response: FloatArray,
        bases: Mapping[int, OrthonormalBasis],
    ) -> _StepFit:
        fits, grid, t = task.fits, task.grid, self._step
        center, scale = response[0].mean(), response[0].std() or 1.0
        standardized = (response - center) / scale
        step = policy[t]
        confounded = step.confounded_probabilities if grid.is_confounded else {}
        means = {
            a: bases[a].fit_least_squares(standardized[:, bases[a].rows])
            for a in step.action_probabilities
        }
        strength = self.confounding.compute_strength(grid.row_gammas[:, None], t)
        problems = [
            ExpectileProblem(
                bases[action],
                grid.sign * means[action][-len(grid) :],
                standardized[-len(grid) :, bases[action].rows],
                grid.sign,
                strength[1:] - 1,
                bases[action].weights,
            )
            for action in confounded
        ]
        solutions, report = solve_expectile_problems(problems, task.solver)

        def build_term(
            action: int,
            probability: Probability,
            coefficients: FloatArray,
            strength: FloatArray | float,
        ) -> _Term:
            basis, design = bases[action], self._regressors.get_design(action)
            kappa = center + basis.build_fit(scale * coefficients).predict(design)
            is_tail = (
                grid.row_signs[:, None] * take_rows(response - kappa, basis.rows) < 0
            )
            propensity = get_propensity_ceiling(fits, t, action)
            return _Term(
                action,
                probability,
                propensity,
                basis,
                design,
                kappa,
                np.where(is_tail, strength, 1.0),
            )

        terms = [
            build_term(
                a,
                confounded[a],
                np.vstack([means[a][:1], grid.sign * solution.coefficients]),
                strength,
            )
            for a, solution in zip(confounded, solutions, strict=True)
        ]
        for action, probability in step.action_probabilities.items():
            if np.any(unconfounded := probability - confounded.get(action, 0.0)):
                terms.append(build_term(action, unconfounded, means[action], 1.0))
        factual = fits.propensities[t].taken * weights.compute_action_ratio(
            fits, policy, t
        )
        return _StepFit(response, factual + step.observed_probability, terms, report)

    def _compute_correction(
        self,
        task: ScoringTask,
        policy: EvaluatedPolicy,
        fit: _StepFit,
        later: FloatArray,
        scores: FloatArray,
        normalizer: FloatArray | None,
        multiplier: FloatArray,
    ) -> FloatArray:
        """Return the influence through κ, the normaliser and the propensities."""
        fits, t = task.fits, self._step
        rows, n_rows = fits.steps[t].rows, len(scores)
        earlier_terms, correction = multiplier * scores, np.zeros(scores.shape)
        adjoint = multiplier * weights.compute_weights(fits, policy, range(t))
        if normalizer is not None:
            mean_weight = fits.compute_mean(normalizer)
            total = (scores @ multiplier)[:, None] * fits.weights / fits.weights.sum()
            adjoint /= mean_weight
            earlier_terms -= total * normalizer / mean_weight
            correction -= total * (normalizer / mean_weight - 1)

        gradient, step_influence = (
            PropensityGradient(),
            np.zeros((n_rows, len(fit.factual))),
        )
        response_adjoint = np.tile(adjoint[rows] * fit.factual, (n_rows, 1))
        for term in fit.terms:
            basis, weighted = term.basis, adjoint[rows] * term.probability
            moments = basis.compute_design_moments(
                term.design, None, (weighted * (1 - term.propensity))[None]
            )
            hessian = ArrowheadMatrix.build_identity(
                n_rows, basis.n_groups, basis.n_dense
            )
            hessian += basis.compute_gram((term.loss_weights - 1) * basis.weights)
            row_adjoint = (
                basis.compute_fitted(hessian.solve_system(moments))
                * basis.weights
                * term.loss_weights
            )
            response_adjoint[:, basis.rows] += row_adjoint
            step_influence[:, basis.rows] += row_adjoint * take_rows(
                fit.response - term.kappa, basis.rows
            )
            previous = gradient.by_action.get((t, term.action), np.zeros((n_rows, 1)))
            gradient.by_action[t, term.action] = (
                previous - weighted * term.propensity * term.kappa
            )
        correction[:, rows] += step_influence

        later_terms = adjoint * later + np.zeros((n_rows, 1))
        later_terms[:, rows] = response_adjoint * fit.response
        add_weight_gradient(gradient, fits, policy, earlier_terms, range(t))
        add_weight_gradient(gradient, fits, policy, later_terms, range(t, len(policy)))
        # At the confounded step, the propensity enters only the program's weights.
        gradient.taken[t] = -step_influence
        return correction + task.folds.propensity_influence.compute_influence(
            gradient, n_rows
        )


class NaiveBound(SensitivityModel):
    """Each confounded ρ is at whichever end of its range is worse."""

    name = "naive"
    uses_outcome_model = False

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return [self._score_policy(task, policy) for policy in task.policies]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_formula_propensities(data)

    @abstractmethod
    def compute_scaled_ratio(
        self, fits: NuisanceFits, policy: EvaluatedPolicy, step: int
    ) -> FloatArray:
        """Return the part of ρ that confounding can scale by its strength."""

    def _score_policy(self, task: ScoringTask, policy: EvaluatedPolicy) -> Scores:
        fits, grid, values = task.fits, task.grid, task.outcome.returns[None]
        weights.require_followers(weights.compute_weights(fits, policy))
        elasticities = {}
        for t in reversed(range(len(policy))):
            later = weight_censoring(task, policy, t, values)
            ratio = weights.compute_importance_ratio(fits, policy, t)
            if t in self.confounding.powers:
                strength = self.confounding.compute_strength(
                    grid.row_gammas[:, None], t
                )
                is_gain = grid.row_signs[:, None] * later > 0
                change = np.where(is_gain, 1 / strength, strength) - 1
                scaled = self.compute_scaled_ratio(fits, policy, t)
                whole = _compute_confounded_ratio(fits, policy, t)
                # Of the changed ratio, this much is proportional to 1 / propensity.
                proportional, ratio = ratio + whole * change, ratio + scaled * change
                elasticities[t] = proportional / np.where(ratio > 0, ratio, 1)
            values = finish_step(task, policy, t, values, ratio * later)
        return build_weighted_scores(task, policy, values, elasticities)


class RosenbaumNaiveBound(RosenbaumModel, NaiveBound):
    def compute_scaled_ratio(
        self, fits: NuisanceFits, policy: EvaluatedPolicy, step: int
    ) -> FloatArray:
        return _compute_confounded_ratio(fits, policy, step)


class MarginalNaiveBound(MarginalModel, NaiveBound):
    def compute_scaled_ratio(
        self, fits: NuisanceFits, policy: EvaluatedPolicy, step: int
    ) -> FloatArray:
        return weights.compute_tilted_ratio(fits, policy, step)


def _compute_confounded_ratio(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray:
    probability = weights.select_taken(
        fits, step, policy[step].confounded_probabilities
    )
    probability *= fits.has_alternative[step]
    return probability * weights.get_inverse_propensities(fits, policy, step)
