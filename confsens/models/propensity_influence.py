"""The influence of each episode on an estimate, through a fitted propensity model.

If the estimate has gradient D in the coefficients, an episode with likelihood score s
adds D' H⁻¹ s to its influence value, where H is the Hessian of the likelihood.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    make_chunks,
    sum_by_group,
    take_rows,
)
from confsens.data.episodes import PropensityDesign, Stage
from confsens.formula.design import Design
from confsens.models.fits import (
    NuisanceFits,
    build_propensity_basis,
    encode_classes,
    read_responses,
    stack_probabilities,
)
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.logistic import HessianSolver, sample_preconditioner_rows

_SOLVER_TOLERANCE = 1e-6  # relative, and far below a standard error's own noise
# In full, the projection absorbs an episode's own residual, and without it the noise of
# the gradient inflates the variance. With a right outcome model, where the term should
# change nothing, the two balanced at this share for one step and for three.
_OWN_FOLD_SHARE = 0.75
_CHUNK_ENTRIES, _MIN_CHUNK_ROWS = 2**19, 512


@dataclass(eq=False)
class PropensityGradient:
    """Derivatives of a batch of estimates in log probabilities, as (batch, rows).

    `taken` is keyed by step and `censoring` by (step, stage). Both refer to what was
    observed. `by_action` is keyed by (step, action), and refers to every row. A step's
    batch may stop early, where the remaining estimates do not depend on that step.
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

        With a `split`, the gradient of an episode's own fold counts less than in full.
        """
        fits, by_action = self._fits, dict(gradient.by_action)
        if fits.unconditional is not None and 0 in gradient.taken:
            # A conditional propensity is divided by its sum with those of the target.
            original, actions = (
                fits.unconditional.propensities[0],
                fits.steps[0].actions,
            )
            scaled = gradient.taken[0] * (fits.propensities[0].taken / original.taken)
            assert fits.target_masks is not None and original.by_action is not None
            for action, propensity in original.by_action.items():
                term = propensity * (fits.target_masks[action] | (actions == action))
                by_action[0, action] = by_action.get((0, action), 0.0) - scaled * term
        influence = np.zeros((batch, fits.n_episodes))
        taken = {
            t: take_rows(values, fits.steps[t].decision_rows)
            for t, values in gradient.taken.items()
        }
        for model in self._models:
            if model.stage is None:
                model.add_influence(influence, taken, by_action, split)
            else:
                reached = {
                    t: take_rows(values, fits.steps[t].get_response(stage)[0])
                    for (t, stage), values in gradient.censoring.items()
                    if stage == model.stage
                }
                model.add_influence(influence, reached, {}, split)
        return influence


class _ModelInfluence:
    """One model, on the stacked decisions of its steps."""

    def __init__(self, fits: NuisanceFits, model: PropensityDesign) -> None:
        self.stage, self._steps = model.stage, model.steps
        fitted = (fits.unconditional or fits).get_probabilities(model.stage)
        self._episodes, responses = read_responses(fits.data, model.steps, model.stage)
        self._sizes = list(map(len, responses))
        self._classes, codes = encode_classes(responses)
        taken = np.concatenate([fitted[t].taken for t in model.steps])
        self._is_unclipped = taken >= fits.min_propensity
        weights = np.concatenate([fits.weights[rows] for rows in self._episodes])
        self._projection: _LogisticProjection | _ProportionProjection
        if len(model.design.dense) and len(self._classes) > 1:
            probabilities = stack_probabilities(fitted, model.steps)
            self._projection = _LogisticProjection(
                model.design, codes, weights, probabilities
            )
        else:
            self._projection = _ProportionProjection(model.design, codes, weights)

    def add_influence(
        self,
        influence: FloatArray,
        taken: Mapping[int, FloatArray],
        by_action: Mapping[tuple[int, int], FloatArray],
        split: IntArray | None,
    ) -> None:
        """Add the model's term to (batch, episodes) `influence`."""
        steps = self._steps
        if len(self._classes) == 1 or not any(t in taken for t in steps):
            return

        batch = max(len(taken[t]) for t in steps if t in taken)
        ends = np.cumsum(self._sizes)

        def stack_steps(parts: list[FloatArray | None]) -> FloatArray:
            if len(parts) == 1 and parts[0] is not None:
                return parts[0]
            stacked = np.zeros((batch, ends[-1]))
            for part, view in zip(parts, np.hsplit(stacked, ends[:-1]), strict=True):
                if part is not None:
                    view[: len(part)] = part
            return stacked

        observed = stack_steps([taken.get(t) for t in steps])
        if not self._is_unclipped.all():
            observed = observed * self._is_unclipped
        by_class = {
            code: stack_steps([by_action.get((t, action)) for t in steps])
            for code, action in enumerate(self._classes.tolist())
            if any((t, action) in by_action for t in steps)
        }
        folds, shares = np.zeros(observed.shape[1], dtype=np.uint8), np.ones((1, 1))
        if split is not None:
            folds = np.concatenate([split[episodes] for episodes in self._episodes])
            count = int(split.max()) + 1
            other_share = (count - _OWN_FOLD_SHARE) / (count - 1)
            shares = np.where(np.eye(count), _OWN_FOLD_SHARE, other_share)
        values = self._projection.project_gradient(observed, by_class, folds, shares)
        parts = np.hsplit(values, ends[:-1])
        for episodes, part in zip(self._episodes, parts, strict=True):
            influence[:batch, episodes] += part


class _LogisticProjection:
    """D' H⁻¹ s for a logistic model. Its arrays are in the order of its basis."""

    def __init__(
        self,
        design: Design,
        codes: IntArray,
        weights: FloatArray,
        probabilities: FloatArray,
    ) -> None:
        self._basis = basis = build_propensity_basis(design, weights)
        self._order = ALL_ROWS if design.group_codes is None else basis.rows
        probabilities = take_rows(probabilities, self._order)
        targets = codes[self._order] == np.arange(1, len(probabilities))[:, None]
        self._probabilities = probabilities[1:]
        self._residuals = targets - self._probabilities
        sample = sample_preconditioner_rows(basis, len(probabilities))
        self._solver = HessianSolver(basis, probabilities, sample)

    def project_gradient(
        self,
        observed: FloatArray,
        by_class: Mapping[int, FloatArray],
        folds: IntArray,
        shares: FloatArray,
    ) -> FloatArray:
        """Return each decision's (batch, rows) influence.

        The gradient is in the log probability of the `observed` class, and of each
        class in `by_class`. Fold f gets `shares[f, g]` times the gradient of fold g.
        """
        shape = (len(observed), len(self._residuals), self._basis.size)
        moments = np.zeros((len(shares), *shape))
        # Only a policy's followers have a gradient.
        is_used = observed.any(axis=0) | bool(by_class)
        for fold, index, basis in self._iterate_blocks(folds, len(observed), is_used):
            residuals = take_rows(self._residuals, index)
            gradient = take_rows(observed, basis.rows)[:, None] * residuals
            parts = {code: take_rows(x, basis.rows) for code, x in by_class.items()}
            if parts:
                total = sum(parts.values(), start=np.zeros((1, 1)))
                gradient -= total[:, None] * take_rows(self._probabilities, index)
            for code in parts.keys() - {0}:
                gradient[:, code - 1] += parts[code]
            flat = gradient.reshape(-1, len(basis.rows))
            moments[fold] += basis.compute_moments(flat).reshape(shape)
        applied = np.tensordot(shares, moments, axes=1).reshape(-1, *shape[1:])
        directions = self._solver.solve_system(applied, _SOLVER_TOLERANCE)
        directions = directions.reshape(len(shares), -1, shape[2])
        values = np.empty(observed.shape)
        for fold, index, basis in self._iterate_blocks(folds, len(observed)):
            fitted = basis.compute_fitted(directions[fold]).reshape(*shape[:2], -1)
            weighted = take_rows(self._residuals, index) * basis.weights
            values[:, basis.rows] = np.einsum("bji,ji->bi", fitted, weighted)
        return values

    def _iterate_blocks(
        self, folds: IntArray, batch: int, is_used: BoolArray | None = None
    ) -> Iterator[tuple[int, IntArray, OrthonormalBasis]]:
        """Yield a fold, some of its indices in the basis, and the basis on those."""
        width = batch * len(self._residuals) + self._basis.n_dense
        size, folds = max(_CHUNK_ENTRIES // width, _MIN_CHUNK_ROWS), folds[self._order]
        used = np.arange(len(folds))
        if is_used is not None:
            used = used[is_used[self._order]]
        for rows in (used[chunk] for chunk in make_chunks(len(used), size)):
            for fold in np.flatnonzero(np.bincount(folds[rows])).tolist():
                index = rows[folds[rows] == fold]
                yield fold, index, self._basis.take_rows(index)


class _ProportionProjection:
    """The closed form for a design of groups. A cell is one class within one group."""

    def __init__(self, design: Design, codes: IntArray, weights: FloatArray) -> None:
        groups = np.zeros(len(codes), dtype=np.intp)
        if design.group_codes is not None:
            groups = design.group_codes.astype(np.intp)
        self._shape = (int(groups.max()) + 1, int(codes.max()) + 1)
        self._groups, self._cells = groups, groups * self._shape[1] + codes
        self._group_shares = weights / np.bincount(groups, weights)[groups]
        self._cell_shares = weights / np.bincount(self._cells, weights)[self._cells]

    def project_gradient(
        self,
        observed: FloatArray,
        by_class: Mapping[int, FloatArray],
        folds: IntArray,
        shares: FloatArray,
    ) -> FloatArray:
        """Return the influence, as `_LogisticProjection.project_gradient` does."""
        values = np.zeros(observed.shape)
        for fold, weights in enumerate(shares[:, folds]):
            weighted = {code: x * weights for code, x in by_class.items()}
            values += self._project_cells(observed * weights, weighted) * (
                folds == fold
            )
        return values

    def _project_cells(
        self, observed: FloatArray, by_class: Mapping[int, FloatArray]
    ) -> FloatArray:
        groups, cells, cell_shares = self._groups, self._cells, self._cell_shares
        totals = sum_by_group(observed, cells, math.prod(self._shape))
        deviations = observed - totals[:, cells] * cell_shares
        by_group = totals.reshape(-1, *self._shape)  # a view
        for code, gradient in by_class.items():
            by_group[:, :, code] += sum_by_group(gradient, groups)
        values = totals[:, cells] * cell_shares
        values -= by_group.sum(axis=2)[:, groups] * self._group_shares
        # Deviations from a small cell's mean understate the noise (as in HC2). A cell
        # of one row has no deviation, and keeps its whole term.
        is_single = cell_shares > 1 - 1e-9
        inflation = 1 / np.sqrt(np.where(is_single, 1.0, 1 - cell_shares)) - 1
        return values - np.where(is_single, observed, deviations * inflation)
