"""The sorted analysis sample, on which designs are built."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.data.decisions import DECISION_COLUMN
from confsens.data.declaration import PropensitySpec, expand_to_steps, list_entries
from confsens.data.regressors import Regressors
from confsens.data.sample import Sample
from confsens.errors import LimitError
from confsens.formula.design import MAX_ENTRIES, Design, Whitening, fit_whitening
from confsens.formula.history import HistoryView
from confsens.formula.matrices import (
    ActionColumns,
    CounterfactualDesign,
    DesignEncoding,
    build_design,
    iterate_action_columns,
)
from confsens.formula.parsing import (
    Expression,
    Formula,
    list_references,
    parse_expression,
    parse_formula,
)
from confsens.formula.rewriting import capture_caller_scope


@dataclass(frozen=True, eq=False)
class WhitenedDesign:
    """A whitened design, with the encoding and whitening that produced it."""

    design: Design
    encoding: DesignEncoding
    whitening: Whitening


@dataclass(frozen=True, eq=False)
class FormulaContext(Sample):
    """The sorted analysis sample, on which formulas and policies are evaluated.

    With `rule_step`, a policy applies that step's rule at every step after the first,
    and `original` is the model's own context. With `rule_fold`, a learned policy
    applies that fold's rule to every episode.
    """

    weights: FloatArray  # with a mean of 1
    actions: tuple[IntArray, ...]  # the codes at each step
    action_labels: tuple[Any, ...]
    n_incomplete: int
    n_zero_weight: int
    has_uneven_gaps: bool
    n_unexposed: int = 0  # never at risk after the origin
    rule_step: int | None = None
    rule_fold: int | None = None
    original: FormulaContext | None = None
    # The results of `build_whitened`, by terms and steps.
    designs: dict[Hashable, WhitenedDesign] = field(default_factory=dict)
    # The results of `Fingerprints.match_episodes`, by digest.
    episode_matches: dict[bytes, IntArray] = field(default_factory=dict)

    def get_rule_step(self, step: int) -> int:
        """Return the step whose rule a policy applies to the decisions of `step`."""
        return step if self.rule_step is None or not step else self.rule_step

    def restrict_formula(
        self, formula: Formula, step: int, may_read_action: bool = False
    ) -> Formula:
        """Return the terms that are defined at `step`. Raise on future leakage."""
        return self.resolve_formula(formula, [step], may_read_action)

    def parse_right_sides(self, role: str, declared: Any) -> list[Formula]:
        """Parse a one-sided formula, or a list of them, into one for each step."""
        texts = list_entries(role, declared)
        scope = capture_caller_scope(text for text in texts if isinstance(text, str))
        frame, is_long = self.history.frame, self.timeline.is_long
        indices = expand_to_steps(role, range(len(texts)), len(self.specs))
        # Only a basis may use by_action(), which reads the step's action column.
        actions = [spec.action if role == "basis" else None for spec in self.specs]
        keys = list(zip(indices, actions, strict=True))
        formulas = {
            (i, action): parse_formula(texts[i], frame, scope, is_long, False, action)
            for i, action in dict.fromkeys(keys)
        }
        return [formulas[key] for key in keys]

    def build_whitened(
        self, formula: Formula, steps: Sequence[int], use_groups: bool = True
    ) -> WhitenedDesign:
        """Build the whitened design on the stacked decisions of `steps`, once."""
        key = (formula.right_side, *(f.key for f in formula.factors), *steps)
        grouped = self.designs.get((key, True))
        if grouped is not None and grouped.design.group_codes is None:
            return grouped
        if (key, use_groups) not in self.designs:
            view = self.history.build_view(steps)
            raw, encoding = build_design(formula, view, use_groups)
            weights = [self.weights[self.timeline.get_episodes(t)] for t in steps]
            whitening = fit_whitening(raw.dense, np.concatenate(weights))
            design = whitening.transform_design(raw, overwrite=True)
            self.designs[key, use_groups] = WhitenedDesign(design, encoding, whitening)
        return self.designs[key, use_groups]

    def build_features(
        self, formula: Formula, steps: Sequence[int]
    ) -> tuple[Design, DesignEncoding]:
        """Build the dense, unwhitened design for a scikit-learn estimator."""
        view = replace(self.history.build_view(steps), keeps_nan=True)
        design, encoding = build_design(formula, view, use_groups=False)
        # A numeric column keeps its own name, without Q().
        names = tuple(
            name
            if len(term) > 1 or term[0].column is None or term[0] in encoding.levels
            else str(term[0].column)
            for name, term in zip(encoding.names, encoding.terms, strict=True)
        )
        is_weighted = bool(np.ptp(self.weights) > 0)
        design = replace(design, column_names=names, has_sampling_weights=is_weighted)
        return design, encoding

    def build_regressors(
        self,
        formula: Formula,
        steps: Sequence[int],
        estimator: Any = None,
        use_groups: bool = True,
    ) -> Regressors:
        """Build an outcome or basis design, per action if it includes the action."""
        formula = self.resolve_formula(formula, steps, may_read_action=True)
        flags = self._list_decision_factors(steps)
        # Rows without a decision get their own coefficients. An estimator gets a flag.
        whitened = self.build_whitened(cross_terms(formula, flags), steps, use_groups)
        design, matrix = whitened.design, whitened.whitening.matrix
        view = self.history.build_view(steps)
        actions = np.concatenate([self.actions[t] for t in steps])
        counterfactuals: dict[int, Design] = {}
        if columns := self._build_action_columns(whitened.encoding, view, actions):
            base = _remove_action_columns(design, matrix, columns, actions)
            counterfactuals = {
                a: CounterfactualDesign(base, c, matrix) for a, c in columns.items()
            }
        if estimator is None:
            return Regressors(design, counterfactuals)
        formula = replace(formula, terms=(*formula.terms, *zip(flags)))
        raw, encoding = self.build_features(formula, steps)
        view = replace(view, keeps_nan=True)
        columns = self._build_action_columns(encoding, view, actions)
        features = Regressors(
            raw, {a: CounterfactualDesign(raw, c) for a, c in columns.items()}
        )
        return Regressors(design, counterfactuals, estimator, features)

    def _list_decision_factors(self, steps: Sequence[int]) -> list[Expression]:
        """Return the indicator of a decision, if it varies on the rows of `steps`."""
        if self.settings.decisions is None:
            return []
        mask = np.concatenate([self.find_decisions(t) for t in steps])
        if mask.all() or not mask.any():
            return []
        text = f"C(Q({DECISION_COLUMN!r}))"
        return [parse_expression(text, self.history.frame, {}, True)]

    def _build_action_columns(
        self, encoding: DesignEncoding, view: HistoryView, actions: IntArray
    ) -> dict[int, ActionColumns]:
        """Return the columns that depend on the action, by action; none if none do."""
        step, _ = view.parts[-1]
        action = self.specs[step].action
        factors = [
            factor
            for factor in encoding.formula.factors
            if (action, step) in list_references(factor, step)
        ]
        if not factors:
            return {}
        encoding.check_row_wise_factors(replace(view, parts=view.parts[:1]), factors)
        codes = np.flatnonzero(np.bincount(actions)).tolist()
        overrides = [{action: self.action_labels[code]} for code in codes]
        all_columns = iterate_action_columns(encoding, view, factors, overrides)
        by_action = {}
        for code, columns in zip(codes, all_columns, strict=True):
            width = len(columns.varying) + (columns.group_codes is not None)
            if len(codes) * width * len(view) > MAX_ENTRIES:
                raise LimitError(
                    f"{encoding.formula.text!r} includes the action, so it requires "
                    f"{len(codes)} designs of {len(view):,} × {width:,}, above the "
                    f"limit of {MAX_ENTRIES:,} entries. Remove {action!r} to fit each "
                    "action separately."
                )
            by_action[code] = columns
        return by_action


def cross_terms(formula: Formula, factors: Iterable[Any]) -> Formula:
    """Add each of `factors` to `formula`, alone and times each of its terms."""
    products = [
        (*term, factor)
        for factor in dict.fromkeys(factors)
        for term in ((), *formula.terms)
    ]
    return replace(formula, terms=(*formula.terms, *products))


def resolve_propensity_formula(
    context: FormulaContext, spec: PropensitySpec, steps: Sequence[int]
) -> Formula:
    """Return the formula to fit on `steps`. A censoring model may read the action."""
    assert spec.formula is not None
    is_censoring = spec is not context.specs[steps[0]].propensity
    return context.resolve_formula(spec.formula, steps, is_censoring)


def _remove_action_columns(
    whitened: Design,
    matrix: FloatArray,
    by_action: Mapping[int, ActionColumns],
    actions: IntArray,
) -> Design:
    """Return `whitened` as it would be with the action's own columns set to 0."""
    if not len(next(iter(by_action.values())).index):
        return whitened
    dense = whitened.dense.copy()
    for action, columns in by_action.items():
        rows = np.flatnonzero(actions == action)
        shift = matrix[:, columns.varying_index] @ columns.varying[:, rows]
        dense[:, rows] -= (
            shift + (matrix[:, columns.index] @ columns.constants)[:, None]
        )
    return replace(whitened, dense=dense)
