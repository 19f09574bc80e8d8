"""The bounds of Namkoong et al. (2020): Theorem 2, and Lemma 2 in both models.

Both weight whole returns. With `Surv`, a return includes its censoring weight, whose
noise the worst case can exploit, so the bounds stay valid but widen with censoring.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray, take_rows
from confsens.data.episodes import EpisodeData, EvaluatedPolicy, Probability
from confsens.errors import ConfsensError
from confsens.estimators.base import ScoringTask
from confsens.estimators.importance_sampling import (
    WeightingEstimator,
    compute_last_step,
    compute_returns,
    has_known_weight_influence,
    replace_step_values,
    sum_terms,
    weight_censoring,
    weight_returns,
)
from confsens.estimators.scores import FitLog, Scores
from confsens.estimators.weights import (
    Weights,
    compute_action_ratio,
    compute_tilted_ratio,
    get_inverse_propensities,
    get_propensity_ceiling,
    require_followers,
    select_taken,
)
from confsens.formula.design import Design
from confsens.models.fits import NuisanceFits
from confsens.models.propensity_influence import PropensityGradient
from confsens.sensitivity.model import Bound
from confsens.solvers.basis import ArrowheadMatrix, OrthonormalBasis, build_basis
from confsens.solvers.expectile import ExpectileProblem, solve_expectile_problems
from confsens.solvers.optimizers import SolverReport
from confsens.validation import MARGINAL, ROSENBAUM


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
    """The score of the confounded step is `factual` × `response` plus the `terms`.

    `later` is each episode's return times the weights of the later steps. `response`
    is its part on the step's rows, times the step's censoring weights.
    """

    later: FloatArray
    response: FloatArray
    factual: FloatArray
    terms: list[_Term]
    report: SolverReport


@dataclass(frozen=True, eq=False)
class NamkoongBound(Bound):
    """The ℓ_Γ program on the importance-weighted return, at one confounded step."""

    name: str = "namkoong"
    model_names = (ROSENBAUM.name,)
    supports_normalize = True
    supports_durations = True

    def __post_init__(self) -> None:
        if len(self.sensitivity.steps) != 1:
            raise ConfsensError(
                "bound='namkoong' is for exactly one confounded step. Give confounded= "
                "one step, or use bound='tight' (or 'naive'), which allow several."
            )

    @property
    def _step(self) -> int:
        return self.sensitivity.steps[0]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_known_weight_influence(data)

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        fits, t = task.fits, self._step
        if fits.propensities[t].by_action is None and len(fits.observed_actions[t]) > 2:
            raise ConfsensError(
                "bound='namkoong' needs every action's probability, but only that of"
                " the action taken is logged. Give logged() a dict of action to column,"
                " or use bound='tight'."
            )
        follow_up = fits.data.follow_up
        if follow_up and follow_up.entry and len(follow_up.causes) > 1:
            raise ConfsensError(
                "bound='namkoong' cannot combine delayed entry with a competing event: "
                "its weighted returns can vary less than the event does, which would "
                "make the bound too narrow. Use bound='tight'."
            )
        (fold,) = task.folds.in_sample.folds
        row_weights = fits.weights[fits.steps[t].rows] * fits.inverse_propensities[t]
        regressors = self.sensitivity.get_basis(fits, t)
        bases = {
            action: build_basis(
                regressors.get_design(action),
                fold.get_training_rows(t, action),
                row_weights,
                self.sensitivity.penalty,
            )
            for action in {a for p in task.policies for a in p[t].action_probabilities}
        }
        return [
            self._score_policy(task, Weights(fits, policy, task.outcome), bases)
            for policy in task.policies
        ]

    def _score_policy(
        self, task: ScoringTask, weights: Weights, bases: Mapping[int, OrthonormalBasis]
    ) -> Scores:
        fits, t = task.fits, self._step
        require_followers(weights.final)
        fit = self._fit_step(task, weights, bases)
        values = fit.factual * fit.response + np.zeros((task.grid.n_rows, 1))
        for term in fit.terms:
            values += term.probability * (1 - term.propensity) * term.kappa
        values = replace_step_values(task, weights, t, fit.later, values)
        values = weight_returns(task, weights, values, range(t))
        earlier = Weights(fits, weights.policy[:t], task.outcome)
        # Without a normaliser, dividing by a constant 1 has no influence.
        normalizer = np.ones(fits.n_episodes)
        if self.normalize and t:
            normalizer = compute_last_step(earlier).total
        mean_weight = fits.compute_mean(normalizer)
        values /= mean_weight
        if task.multipliers is None:
            return Scores(values, FitLog(fit.report))
        corrections = []
        for multiplier in task.multipliers:
            slopes = (values @ multiplier)[:, None] * fits.weights / fits.weights.sum()
            slopes *= self.normalize
            correction = self._compute_correction(
                task,
                weights,
                fit,
                multiplier * earlier.final / mean_weight,
                multiplier * values - slopes * normalizer / mean_weight,
            )
            corrections.append(correction - slopes * (normalizer / mean_weight - 1))
        return Scores(values, FitLog(fit.report), np.array(corrections))

    def _fit_step(
        self, task: ScoringTask, weights: Weights, bases: Mapping[int, OrthonormalBasis]
    ) -> _StepFit:
        fits, grid, t, policy = task.fits, task.grid, self._step, weights.policy
        returns = compute_returns(task)
        later = weight_returns(task, weights, returns, weights.steps[t + 1 :])
        response = weight_censoring(task, weights, t, later)
        center, scale = response[0].mean(), response[0].std() or 1.0
        standardized = (response - center) / scale
        step = policy[t]
        confounded = step.confounded_probabilities if grid.is_confounded else {}
        means = {
            a: bases[a].fit_least_squares(standardized[:, bases[a].rows])
            for a in step.action_probabilities
        }
        strength = self.sensitivity.compute_strength(grid.row_gammas[:, None], t)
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
        # Each part of an action's probability, with its κ and the strength behind it.
        parts: list[tuple[int, Probability, FloatArray, FloatArray | float]] = [
            (a, p, np.vstack([means[a][:1], grid.sign * s.coefficients]), strength)
            for (a, p), s in zip(confounded.items(), solutions, strict=True)
        ]
        for action, probability in step.action_probabilities.items():
            if np.any(unconfounded := probability - confounded.get(action, 0.0)):
                parts.append((action, unconfounded, means[action], 1.0))
        terms, regressors = [], self.sensitivity.get_basis(fits, t)
        for action, probability, coefficients, tail_weight in parts:
            basis, design = bases[action], regressors.get_design(action)
            kappa = center + basis.build_fit(scale * coefficients).predict(design)
            residuals = take_rows(response - kappa, basis.rows)
            losses = np.where(grid.row_signs[:, None] * residuals < 0, tail_weight, 1.0)
            propensity = get_propensity_ceiling(fits, t, action)
            terms.append(
                _Term(action, probability, propensity, basis, design, kappa, losses)
            )
        factual = fits.propensities[t].taken * compute_action_ratio(fits, policy, t)
        factual += step.observed_probability
        return _StepFit(later, response, factual, terms, report)

    def _compute_correction(
        self,
        task: ScoringTask,
        weights: Weights,
        fit: _StepFit,
        adjoint: FloatArray,
        earlier_terms: FloatArray,
    ) -> FloatArray:
        """Return the (rows, episodes) influence through κ and the propensities.

        `adjoint` is the estimate's derivative in the confounded step's score, and
        `earlier_terms` are its derivatives in the log weights of the earlier steps.
        """
        fits, t, row_count = task.fits, self._step, task.grid.n_rows
        rows, gradient = fits.steps[t].rows, PropensityGradient()
        step_influence = np.zeros((row_count, len(fit.factual)))
        response_adjoint = np.tile(adjoint[rows] * fit.factual, (row_count, 1))
        for term in fit.terms:
            weighted, training = adjoint[rows] * term.probability, term.basis.rows
            row_adjoint = _pull_back_kappa(term, weighted * (1 - term.propensity))
            residuals = take_rows(fit.response - term.kappa, training)
            response_adjoint[:, training] += row_adjoint
            step_influence[:, training] += row_adjoint * residuals
            previous = gradient.by_action.get(
                (t, term.action), np.zeros((row_count, 1))
            )
            gradient.by_action[t, term.action] = (
                previous - weighted * term.propensity * term.kappa
            )
        later_terms = adjoint * fit.later + np.zeros((row_count, 1))
        later_terms[:, rows] = response_adjoint * fit.response
        for s in weights.steps:
            terms = earlier_terms if s < t else later_terms
            weights.add_gradient(gradient, s, take_rows(terms, fits.steps[s].rows))
        # At the confounded step, the propensity enters only the program's weights.
        gradient.taken[t] = -step_influence
        influence = task.folds.propensity_influence
        correction = influence.compute_influence(gradient, row_count)
        correction[:, rows] += step_influence
        return correction


def _pull_back_kappa(term: _Term, adjoint: FloatArray) -> FloatArray:
    """Return the derivative of `adjoint @ term.kappa` in the training responses."""
    basis, row_count = term.basis, len(term.loss_weights)
    moments = basis.compute_design_moments(term.design, None, adjoint[None])
    hessian = ArrowheadMatrix.build_identity(row_count, basis.n_groups, basis.n_dense)
    hessian += basis.compute_gram((term.loss_weights - 1) * basis.weights)
    fitted = basis.compute_fitted(hessian.solve_system(moments))
    return fitted * basis.weights * term.loss_weights


@dataclass(frozen=True, eq=False)
class NaiveBound(WeightingEstimator, Bound):
    """Each confounded ρ is at whichever end of its range is worse."""

    name: str = "naive"
    model_names = (ROSENBAUM.name, MARGINAL.name)

    def score_policy(self, task: ScoringTask, weights: Weights) -> Scores:
        fits, policy, values = task.fits, weights.policy, compute_returns(task)
        gammas, signs = task.grid.row_gammas[:, None], task.grid.row_signs[:, None]
        require_followers(weights.final)
        elasticities = {}
        for t in reversed(weights.steps):
            later, ratio = weight_censoring(task, weights, t, values), weights.ratios[t]
            if t in self.sensitivity.powers:
                strength = self.sensitivity.compute_strength(gammas, t)
                change = np.where(signs * later > 0, 1 / strength, strength) - 1
                confounded = scaled = _compute_confounded_ratio(fits, policy, t)
                if self.scale == MARGINAL:  # it scales the inverse odds, not all of ρ
                    scaled = compute_tilted_ratio(fits, policy, t)
                # Of the changed ratio, this much is proportional to 1 / propensity.
                proportional = ratio + confounded * change
                ratio = ratio + scaled * change
                elasticities[t] = proportional / np.where(ratio > 0, ratio, 1)
            values = replace_step_values(task, weights, t, values, ratio * later)
        terms = [(compute_last_step(weights), values)]
        return sum_terms(task, weights, terms, elasticities)


def _compute_confounded_ratio(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray:
    probability = select_taken(fits, step, policy[step].confounded_probabilities)
    probability *= fits.has_alternative[step]
    return probability * get_inverse_propensities(fits, policy, step)
