"""The influence of each episode on an estimate, through a fitted propensity model.

If the estimate has gradient D in the coefficients, an episode with likelihood score s
adds D' H⁻¹ s to its influence value, where H is the Hessian of the likelihood.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    FloatArray,
    IntArray,
    make_chunks,
    sum_by_group,
    take_rows,
)
from confsens.data.episodes import PropensityDesign, Stage
from confsens.models.fits import (
    NuisanceFits,
    encode_classes,
    read_responses,
    stack_probabilities,
)
from confsens.models.propensities import build_propensity_basis
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.logistic import HessianSolver, sample_preconditioner_rows

_SOLVER_TOLERANCE = 1e-6
_CHUNK_ENTRIES, _MIN_CHUNK_ROWS = 2**19, 512


@dataclass(eq=False)
class PropensityGradient:
    """Derivatives of a batch of estimates in log probabilities, as (batch, rows).

    `taken` is keyed by step and `censoring` by (step, stage). Both refer to what was
    observed. `by_action` is keyed by (step, action), and refers to every row.
    """

    taken: dict[int, FloatArray] = field(default_factory=dict)
    censoring: dict[tuple[int, Stage | None], FloatArray] = field(default_factory=dict)
    by_action: dict[tuple[int, int], FloatArray] = field(default_factory=dict)


class PropensityInfluence:
    """Maps gradients to influence values, for every formula model of `fits`."""

    def __init__(self, fits: NuisanceFits) -> None:
        self._fits = fits
        self._models = [
            _ModelInfluence(fits, model)
            for model in (*fits.data.propensity_designs, *fits.data.censoring_designs)
            if model.estimator is None
        ]

    def compute_influence(
        self, gradient: PropensityGradient, batch: int, split: IntArray | None = None
    ) -> FloatArray:
        """Return the (batch, episodes) term to add to the influence values.

        With a `split`, each fold's episodes get the gradient of the other folds. In
        sample, the projection would absorb each episode's own residual, and so shrink
        the standard error of a model with many coefficients.
        """
        fits, by_action = self._fits, dict(gradient.by_action)
        if fits.action_pair is not None and 0 in gradient.taken:
            # A conditional propensity is divided by the sum of the pair's.
            total = gradient.taken[0] + sum(
                by_action.get((0, a), 0.0) for a in fits.action_pair
            )
            for action, conditional in (fits.propensities[0].by_action or {}).items():
                by_action[0, action] = (
                    by_action.get((0, action), 0.0) - total * conditional
                )
        influence = np.zeros((batch, fits.n_episodes))
        for model in self._models:
            if model.stage is None:
                model.add_influence(influence, gradient.taken, by_action, split)
            else:
                reached = {
                    t: take_rows(values, fits.steps[t].get_response(stage)[0])
                    for (t, stage), values in gradient.censoring.items()
                    if stage == model.stage
                }
                model.add_influence(influence, reached, {}, split)
        return influence


class _ModelInfluence:
    def __init__(self, fits: NuisanceFits, model: PropensityDesign) -> None:
        self.stage, self._model = model.stage, model
        fitted = (fits.unconditional or fits).get_probabilities(model.stage)
        self._episodes, codes = read_responses(fits.data, model.steps, model.stage)
        self._classes, self._codes = encode_classes(codes)
        self._sizes = list(map(len, codes))
        self._weights = np.concatenate([fits.weights[r] for r in self._episodes])
        taken = np.concatenate([fitted[t].taken for t in model.steps])
        self._is_unclipped = taken >= fits.min_propensity
        if len(model.design.dense) and len(self._classes) > 1:
            self._basis = basis = build_propensity_basis(model.design, self._weights)
            self._order = ALL_ROWS if model.design.group_codes is None else basis.rows
            probabilities = take_rows(
                stack_probabilities(fitted, model.steps), self._order
            )
            logit_codes = np.arange(1, len(self._classes))[:, None]
            self._probabilities = probabilities[1:]
            self._residuals = (self._codes[self._order] == logit_codes) - probabilities[
                1:
            ]
            sample = sample_preconditioner_rows(basis, len(probabilities))
            self._solver = HessianSolver(basis, probabilities, sample)

    def add_influence(
        self,
        influence: FloatArray,
        taken: Mapping[int, FloatArray],
        by_action: Mapping[tuple[int, int], FloatArray],
        split: IntArray | None,
    ) -> None:
        steps = self._model.steps
        if len(self._classes) == 1 or not any(t in taken for t in steps):
            return

        def stack_steps(parts: list[FloatArray | None]) -> FloatArray:
            if len(parts) == 1 and parts[0] is not None:
                return parts[0]
            return np.hstack(
                [
                    np.zeros((len(influence), size)) if part is None else part
                    for part, size in zip(parts, self._sizes, strict=True)
                ]
            )

        own = stack_steps([taken.get(t) for t in steps]) * self._is_unclipped
        others = {
            code: stack_steps([by_action.get((t, action)) for t in steps])
            for code, action in enumerate(self._classes.tolist())
            if any((t, action) in by_action for t in steps)
        }
        folds = np.zeros(own.shape[1], dtype=np.uint8)
        shares = np.ones((1, 1))  # of each fold's gradient, in that applied to a fold
        if split is not None:
            folds = np.concatenate([split[episodes] for episodes in self._episodes])
            count = int(split.max()) + 1
            shares = (1 - np.eye(count)) * count / (count - 1)
        if len(self._model.design.dense):
            values = self._project_logistic(own, others, folds, shares)
        else:
            values = np.zeros(own.shape)
            for fold, weights in enumerate(shares[:, folds]):
                weighted = {code: x * weights for code, x in others.items()}
                values += self._project_groups(own * weights, weighted) * (
                    folds == fold
                )
        parts = np.split(values, np.cumsum(self._sizes)[:-1], axis=1)
        for episodes, part in zip(self._episodes, parts, strict=True):
            influence[:, episodes] += part

    def _project_logistic(
        self,
        own: FloatArray,
        others: dict[int, FloatArray],
        folds: IntArray,
        shares: FloatArray,
    ) -> FloatArray:
        shape = (len(own), len(self._residuals), self._basis.size)
        moments, values = np.zeros((len(shares), *shape)), np.empty_like(own)
        for fold, index, basis in self._iterate_blocks(folds, len(own)):
            residuals = take_rows(self._residuals, index)
            gradient = take_rows(own, basis.rows)[:, None] * residuals
            parts = {code: take_rows(x, basis.rows) for code, x in others.items()}
            if parts:
                probabilities = take_rows(self._probabilities, index)
                gradient -= reduce(add, parts.values())[:, None] * probabilities
            for code in parts.keys() - {0}:
                gradient[:, code - 1] += parts[code]
            flat = gradient.reshape(-1, len(basis.rows))
            moments[fold] += basis.compute_moments(flat).reshape(shape)
        applied = np.tensordot(shares, moments, axes=1).reshape(-1, *shape[1:])
        directions = self._solver.solve_system(applied, _SOLVER_TOLERANCE)
        directions = directions.reshape(len(shares), -1, shape[2])
        for fold, index, basis in self._iterate_blocks(folds, len(own)):
            fitted = basis.compute_fitted(directions[fold]).reshape(*shape[:2], -1)
            weighted = take_rows(self._residuals, index) * basis.weights
            values[:, basis.rows] = np.einsum("bji,ji->bi", fitted, weighted)
        return values

    def _iterate_blocks(
        self, folds: IntArray, batch: int
    ) -> Iterator[tuple[int, IntArray, OrthonormalBasis]]:
        """Yield a fold, some of its indices in the basis, and the basis on those."""
        width = batch * len(self._residuals) + self._basis.n_dense
        size, folds = max(_CHUNK_ENTRIES // width, _MIN_CHUNK_ROWS), folds[self._order]
        for chunk in make_chunks(len(folds), size):
            for fold in np.flatnonzero(np.bincount(folds[chunk])).tolist():
                index = chunk.start + np.flatnonzero(folds[chunk] == fold)
                yield fold, index, self._basis.take_rows(index)

    def _project_groups(
        self, own: FloatArray, others: dict[int, FloatArray]
    ) -> FloatArray:
        """The closed form for proportions. A cell is one class within one group."""
        groups: IntArray | None = self._model.design.group_codes
        groups = np.zeros(len(self._codes), dtype=np.intp) if groups is None else groups
        n_classes, weights = len(self._classes), self._weights
        cells = groups.astype(np.intp) * n_classes + self._codes
        totals = np.zeros((len(own), int(groups.max()) + 1, n_classes))
        own_totals = sum_by_group(own, cells)
        totals.reshape(len(own), -1)[:, : own_totals.shape[1]] = own_totals
        for code, gradient in others.items():
            totals[:, :, code] += sum_by_group(gradient, groups)
        cell_shares = weights / np.bincount(cells, weights)[cells]
        values = totals.reshape(len(own), -1)[:, cells] * cell_shares
        values -= (
            totals.sum(axis=2)[:, groups]
            * weights
            / np.bincount(groups, weights)[groups]
        )
        # Deviations from a small cell's mean understate the noise (as in HC2). A cell
        # of one row has no deviation, and keeps its whole term.
        is_single = cell_shares > 1 - 1e-9
        deviations = own - own_totals[:, cells] * cell_shares
        inflation = 1 / np.sqrt(np.where(is_single, 1.0, 1 - cell_shares)) - 1
        return values - np.where(is_single, own, deviations * inflation)
