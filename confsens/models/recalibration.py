"""Recalibration of the nuisance models within the levels of `subgroups=`.

A model that is right on average can be wrong within every level. So each design gains
interactions with the level indicators, and is fitted and differentiated as any other.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.cache import compute_digest
from confsens.data.episodes import (
    EpisodeData,
    Outcome,
    Propensities,
    PropensityDesign,
    build_transitions,
)
from confsens.data.follow_up import FollowUp
from confsens.data.regressors import Regressors, slice_regressors
from confsens.formula.design import Design, fit_whitening
from confsens.formula.matrices import CounterfactualDesign
from confsens.models.fits import NuisanceFits, ProbabilityModels, read_responses
from confsens.solvers.basis import build_basis

# A level needs this many rows of each response class for each coefficient that it adds.
_ROWS_PER_COEFFICIENT = 10
# The most interaction columns beyond those of two levels, which limits the run time.
_MAX_EXTRA_COLUMNS = 50


def recalibrate_models(
    fits: NuisanceFits, outcome: Outcome, members: BoolArray, actions: Sequence[int]
) -> tuple[NuisanceFits, Outcome]:
    """Refit with interactions for the (levels, episodes) `members`.

    `actions` are the codes that the compared policies can take.
    """
    inputs = (fits.data, fits.weights, fits.splits, fits.seed, fits.propensities)
    key = compute_digest("recalibration", inputs, outcome, members, actions)
    data, models = fits.store.get_or_compute(
        key, partial(_fit_extended_models, fits, outcome, members, actions)
    )
    return replace(fits, data=data).replace_models(models), replace(outcome, data=data)


def _fit_extended_models(
    fits: NuisanceFits, outcome: Outcome, members: BoolArray, actions: Sequence[int]
) -> tuple[EpisodeData, ProbabilityModels]:
    data = replace(
        _extend_outcome_models(fits, outcome, members, actions),
        propensity_designs=tuple(
            _extend_propensity_model(fits, model, members, actions)
            for model in fits.data.propensity_designs
        ),
        censoring_designs=tuple(
            _extend_propensity_model(fits, model, members, [1])
            for model in fits.data.censoring_designs
        ),
    )
    if data.has_durations:
        data = replace(data, follow_up=_extend_cox_models(fits, members, actions))
    return data, replace(fits, data=data).fit_models(previous=fits)


def _build_level_terms(
    design: Design,
    members: BoolArray,
    classes: Sequence[BoolArray],
    log_odds: FloatArray,
    indicators: BoolArray,
    max_columns: int = _MAX_EXTRA_COLUMNS,
) -> FloatArray:
    """Return the (terms, rows) interactions that every one of `classes` identifies.

    As far as its smallest class allows, a level gets its own intercept, then its own
    slope on the projection of `log_odds` on `design`, then one on every column.
    `log_odds` are the shared model's, for the responses that `indicators` mark.
    """
    counts = [members[:, rows].sum(axis=1) for rows in classes if rows.any()]
    capacities = np.min(counts or [np.zeros(len(members))], 0) / _ROWS_PER_COEFFICIENT
    index = _project_targets(design, log_odds, np.isfinite(log_odds).all(axis=0))
    parts, coefficient_count = [np.zeros((0, design.n_rows))], 0
    for block in (np.ones((1, design.n_rows)), index, design.dense):
        coefficient_count += len(block)
        levels = members[capacities >= coefficient_count]
        if block is design.dense and (len(levels) - 2) * len(block) > max_columns:
            # One slope, on the level's own discriminant, removes the linear imbalance.
            parts += [
                _project_targets(Design(block), indicators, x) * x for x in levels
            ]
        else:
            # On this scale, a sum of squares is a number of rows per coefficient.
            scaled = block / np.sqrt(coefficient_count)
            parts += [scaled * is_member for is_member in levels]
    terms = np.vstack(parts)
    for is_in_class in filter(np.any, classes):
        terms = _drop_weak_directions(design, terms, is_in_class)
    return (terms - terms.mean(axis=1, keepdims=True)) / terms.std(axis=1)[:, None]


def _drop_weak_directions(
    design: Design, terms: FloatArray, is_used: BoolArray
) -> FloatArray:
    """Keep the combinations of `terms` that enough rows distinguish from `design`.

    Otherwise, terms for all large levels would leave the shared coefficients to be
    fitted on the small ones alone.
    """
    if not len(terms):
        return terms
    basis = build_basis(design, np.flatnonzero(is_used), np.ones(design.n_rows))
    values = terms.take(basis.rows, axis=1)
    explained = basis.fit_least_squares(values)
    gram = values @ values.T - len(basis.rows) * (explained @ explained.T)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return eigenvectors.T[eigenvalues > _ROWS_PER_COEFFICIENT / 2] @ terms


def _project_targets(
    design: Design, targets: FloatArray | BoolArray, is_used: BoolArray
) -> FloatArray:
    """Return the least-squares fits of `targets`, whitened on the `is_used` rows."""
    rows = np.flatnonzero(is_used)
    if not len(rows):
        return np.zeros((0, design.n_rows))
    basis = build_basis(design, rows, np.ones(design.n_rows))
    fit = basis.build_fit(basis.fit_least_squares(1.0 * targets[:, basis.rows]))
    fitted = fit.predict(design)
    # Unlike `fit_whitening`, this drops a fit that is only rounding error around 0.
    index = build_basis(Design(fitted), rows, np.ones(design.n_rows))
    return index.whitener @ (fitted - index.group_means)


def _stack_log_odds(fitted: Sequence[Propensities], codes: Sequence[int]) -> FloatArray:
    """Return (codes, rows) log odds, which are not finite where they are unknown."""
    by_step = [
        [(p.by_action or {}).get(code, np.zeros(len(p.taken))) for code in codes]
        for p in fitted
    ]
    return scipy.special.logit(np.hstack(by_step))


def _append_columns(design: Design, columns: FloatArray) -> Design:
    return Design(
        np.vstack([design.dense, columns]), design.group_codes, design.n_groups
    )


def _extend_propensity_model(
    fits: NuisanceFits,
    model: PropensityDesign,
    members: BoolArray,
    codes: Sequence[int],
) -> PropensityDesign:
    episodes, responses = read_responses(fits.data, model.steps, model.stage)
    observed = np.concatenate(responses)
    fitted = [fits.get_probabilities(model.stage)[t] for t in model.steps]
    codes = [code for code in codes if code in observed]
    if not codes:
        return model
    log_odds = _stack_log_odds(fitted, codes)
    is_uncertain = np.isfinite(log_odds).any(axis=0)
    classes = [(observed == code) & is_uncertain for code in codes]
    if len(codes) == 1:
        classes.append((observed != codes[0]) & is_uncertain)
    design = model.design
    if model.estimator is not None:
        limit = np.log(len(observed))
        columns = np.vstack([log_odds.clip(-limit, limit), np.nan_to_num(design.dense)])
        whitening = fit_whitening(columns, np.ones(len(observed)))
        design = whitening.transform_design(Design(columns))
    members = np.hstack([members[:, rows] for rows in episodes])
    indicators = np.equal.outer(codes, observed)
    terms = _build_level_terms(design, members, classes, log_odds, indicators)
    if not len(terms):
        return model
    if model.estimator is not None:
        return replace(model, level_terms=terms)
    assert model.unwhitener is not None
    return replace(
        model,
        design=_append_columns(design, terms),
        unwhitener=np.pad(model.unwhitener, ((0, 0), (0, len(terms)))),
    )


def _extend_outcome_models(
    fits: NuisanceFits, outcome: Outcome, members: BoolArray, actions: Sequence[int]
) -> EpisodeData:
    data, transitions = fits.data, fits.data.transitions

    def extend_steps(regressors: Regressors, indices: Sequence[int]) -> Regressors:
        steps = [data.steps[t] for t in indices]
        is_complete = np.concatenate([data.is_complete[step.rows] for step in steps])
        strata = [is_complete]
        if outcome.is_binary and outcome.is_binomial and not data.has_durations:
            returns = map(outcome.get_return_to_go, indices)
            is_high = np.hstack([r.values > r.minimum for r in returns])[0]
            strata = [is_complete & is_high, is_complete & ~is_high]
        return _extend_regressors(
            regressors,
            np.hstack([members[:, step.rows] for step in steps]),
            np.concatenate([step.actions for step in steps]),
            actions,
            strata,
            _stack_log_odds([fits.propensities[t] for t in indices], actions),
        )

    if transitions is None:
        by_step = [extend_steps(s.regressors, [t]) for t, s in enumerate(data.steps)]
    else:
        pooled = extend_steps(transitions.regressors, range(len(data.steps)))
        transitions = build_transitions(data, pooled, transitions.discount)
        bounds = pairwise(transitions.starts.tolist())
        by_step = [slice_regressors(pooled, slice(*pair)) for pair in bounds]
    steps = [replace(s, regressors=r) for s, r in zip(data.steps, by_step, strict=True)]
    return replace(data, steps=tuple(steps), transitions=transitions)


def _extend_cox_models(
    fits: NuisanceFits, members: BoolArray, actions: Sequence[int]
) -> FollowUp:
    follow_up, observed = fits.data.follow_up, fits.steps[0].actions
    assert follow_up is not None and follow_up.regressors is not None
    log_odds = _stack_log_odds([fits.propensities[0]], actions)
    regressors = _extend_regressors(
        follow_up.regressors, members, observed, actions, [follow_up.is_event], log_odds
    )
    designs = {}
    for ending, model in follow_up.censoring_designs.items():
        is_censored, design = follow_up.endings == ending, model.design
        classes = [is_censored]
        if model.is_by_action:
            classes = [is_censored & (observed == action) for action in actions]
        # The linear fit of the indicator approximates the direction of the log hazard.
        indicators = is_censored[None]
        terms = _build_level_terms(
            design, members, classes, 1.0 * indicators, indicators
        )
        designs[ending] = replace(model, design=_append_columns(design, terms))
    return replace(follow_up, regressors=regressors, censoring_designs=designs)


def _extend_regressors[R: Regressors](
    regressors: R,
    members: BoolArray,
    observed: IntArray,
    actions: Sequence[int],
    strata: Sequence[BoolArray],
    log_odds: FloatArray,
) -> R:
    """Add interactions for each of `actions`. `observed` has each row's action."""
    actions = [action for action in actions if action in observed]
    if not actions:
        return regressors
    copy_count = len(actions) if regressors.counterfactual_designs else 1
    reference = regressors.get_design(actions[0])
    terms = _build_level_terms(
        Design(reference.dense, reference.group_codes, reference.n_groups),
        members,
        [(observed == action) & stratum for action in actions for stratum in strata],
        log_odds,
        np.equal.outer(actions, observed),
        _MAX_EXTRA_COLUMNS // copy_count,
    )
    if not len(terms):
        return regressors
    if regressors.estimator is not None:
        regressors = replace(regressors, level_terms=terms)
    if not regressors.counterfactual_designs:
        return replace(regressors, design=_append_columns(regressors.design, terms))
    # One fit serves all actions, so each action needs its own copy of the terms.
    columns = np.vstack([terms * (observed == action) for action in actions])
    assert isinstance(reference, CounterfactualDesign)
    assert reference.loadings is not None
    base = _append_columns(reference.base, np.zeros_like(columns))
    loadings = scipy.linalg.block_diag(reference.loadings, np.eye(len(columns)))
    positions = reference.loadings.shape[1] + np.arange(len(columns))
    by_action = dict(zip(actions, np.split(positions, copy_count), strict=True))
    designs: dict[int, Design] = {}
    for action, design in regressors.counterfactual_designs.items():
        assert isinstance(design, CounterfactualDesign)
        changed = design.columns
        if action in by_action:
            changed = replace(
                changed,
                varying_index=np.append(changed.varying_index, by_action[action]),
                varying=np.vstack([changed.varying, terms]),
            )
        designs[action] = CounterfactualDesign(base, changed, loadings)
    return replace(
        regressors,
        design=_append_columns(regressors.design, columns),
        counterfactual_designs=designs,
    )
