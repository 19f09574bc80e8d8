"""The kinds of policy: each one's public function, and the class that evaluates it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from confsens.arrays import BoolArray, FloatArray, IndexedColumns, IntArray
from confsens.data.context import FormulaContext
from confsens.data.episodes import StepPolicy
from confsens.data.preprocessing import find_action_code
from confsens.errors import PolicyError
from confsens.formula.frames import (
    Column,
    FrameLike,
    coerce_frame,
    convert_column,
    convert_to_floats,
    convert_values,
    factorize_column,
    get_raw_column,
    is_arrow_table,
    is_missing,
)
from confsens.formula.history import History, HistoryView
from confsens.formula.matrices import check_row_wise
from confsens.formula.parsing import Expression, list_references, parse_condition
from confsens.formula.rewriting import Scope, capture_caller_scope
from confsens.policies.evaluation import (
    LabelProbabilities,
    Policy,
    StepEvaluator,
    build_step_policy,
    combine_branches,
    encode_labels,
    get_action_code,
    is_permutation,
    label_matrix,
    read_input_column,
    read_probabilities,
    restore_labels,
    sum_policies,
)
from confsens.policies.external import Function
from confsens.validation import (
    coerce_list,
    format_items,
    suggest_name,
    unwrap_scalar,
    validate_integer,
)

type ActionLabel = str | bytes | float | Decimal | date | timedelta | np.generic
type PolicyFunction = Callable[[pd.DataFrame], object]
type PolicyLike = Policy | PolicyFunction | ActionLabel
type NamedPolicies = Policy | PolicyFunction | Mapping[Any, PolicyLike]


def coerce_policy(declared: Any) -> Policy:
    """Convert a policy, a callable or an action label to a `Policy`."""
    if isinstance(declared, Policy):
        return declared
    if declared is observed or declared is always:
        raise PolicyError(f"Call it to get a policy: {declared.__name__}(...).")
    return Function(declared) if callable(declared) else always(declared)


def coerce_named_policies(declared: Any) -> dict[Hashable, Policy]:
    """Convert one policy, or a dict of policies, to a dict keyed by name."""
    if isinstance(declared, Policy) or callable(declared):
        policy = coerce_policy(declared)
        return {repr(policy): policy}
    if not isinstance(declared, Mapping) or not declared:
        raise PolicyError(
            "policies must be one policy, such as always(1), or a dict of named "
            f"policies, not {declared!r}."
        )
    return {name: coerce_policy(policy) for name, policy in declared.items()}


def always(action: Hashable) -> Policy:
    """Take the same action at every decision.

    Examples
    --------
    >>> always("surgery")
    always('surgery')
    """
    if not pd.api.types.is_scalar(action) or pd.isna(action):
        raise PolicyError(
            f"An action must be a single label, such as 1 or 'high', not {action!r}. "
            "For a different action at each step, use by_step([...])."
        )
    return Always(unwrap_scalar(action))


@dataclass(frozen=True, repr=False)
class Always(Policy):
    action: Hashable

    def __repr__(self) -> str:
        return f"always({self.action!r})"

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        action, labels = self.action, context.action_labels
        is_unlogged = find_action_code(action, labels) is None

        def evaluate(view: HistoryView) -> StepPolicy:
            # A branch may name an action that never occurs, if it is rarely reached.
            mask = view.required_mask
            if is_unlogged and mask is not None and mask.any():
                return build_step_policy({action: 1.0}, view, context)
            return StepPolicy({get_action_code(action, labels): 1.0})

        return evaluate


def observed() -> Policy:
    """Keep the observed action at every decision (the behaviour policy)."""
    return Observed()


@dataclass(frozen=True, repr=False)
class Observed(Policy):
    def __repr__(self) -> str:
        return "observed"

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        return lambda view: StepPolicy({}, observed_probability=1.0)


_OBSERVED = Observed()


def rule(expression: str, then: PolicyLike, otherwise: PolicyLike) -> Policy:
    """Choose by a condition on the history.

    Parameters
    ----------
    expression : str
        A condition on columns, as in a formula, with `lag`, `first`, `cumulative`
        and elementwise `and`, `or`, `not` and `in`. It is run as Python code.
    then, otherwise : action label or policy
        The policies that apply where the condition is true and false.

    Examples
    --------
    >>> rule("severity > 2 and age < 80", then=1, otherwise=observed())
    rule(severity > 2 and age < 80)
    """
    if not isinstance(expression, str):
        raise PolicyError(
            "A rule's condition must be a string, such as 'severity > 2', not a "
            f"{type(expression).__name__}."
        )
    condition = Condition(expression, capture_caller_scope([expression]))
    return Rule(condition, coerce_policy(then), coerce_policy(otherwise))


@dataclass(frozen=True, eq=False)
class Condition:
    """The source of a boolean expression, and the variables that it may read."""

    expression: str
    scope: Scope

    @property
    def subject(self) -> str:
        return f"The rule {self.expression!r}"

    def parse_expression(self, history: History) -> Expression:
        return parse_condition(self.expression, history, self.scope, self.subject)

    def build_evaluator(
        self, context: FormulaContext
    ) -> Callable[[HistoryView], BoolArray]:
        """Return the function that marks the decisions at which the condition holds."""
        parsed = self.parse_expression(context.history)
        checker = context.leakage_checker

        def evaluate(view: HistoryView) -> BoolArray:
            view, step = replace(view, transform_state={}), view.step
            checker.check_references(self.subject, list_references(parsed, step), step)
            is_true = parsed.evaluate_condition(view, self.subject)
            if context.settings.decisions is not None and not (
                view.find_missing_rows(parsed.references).any()
            ):
                view = replace(view, required_mask=None)
            if len(context.specs) > 1 and view.required_mask is None:
                check_row_wise(parsed, view)  # x.median() would differ between steps
            return is_true

        return evaluate


@dataclass(frozen=True, eq=False, repr=False)
class Rule(Policy):
    condition: Condition
    then: Policy
    otherwise: Policy

    def __repr__(self) -> str:
        return f"rule({self.condition.expression})"

    @property
    def branches(self) -> Sequence[Policy]:
        return self.then, self.otherwise

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        evaluate_condition = self.condition.build_evaluator(context)
        then, otherwise = (each.build_evaluator(context) for each in self.branches)

        def evaluate(view: HistoryView) -> StepPolicy:
            is_true = evaluate_condition(view)
            return combine_branches([(then, is_true), (otherwise, ~is_true)], view)

        return evaluate


def by_step(entries: Sequence[PolicyLike]) -> Policy:
    """Use a different policy at each step; the last applies to all later steps.

    Parameters
    ----------
    entries : list of action labels or policies

    Examples
    --------
    >>> by_step([1, observed()])
    by_step([always(1), observed])
    """
    if not isinstance(entries, list | tuple) or not entries:
        raise PolicyError("by_step() requires a list with an entry for each step.")
    return ByStep(tuple(coerce_policy(entry) for entry in entries))


@dataclass(frozen=True, eq=False, repr=False)
class ByStep(Policy):
    entries: tuple[Policy, ...]

    def __repr__(self) -> str:
        return f"by_step({list(self.entries)})"

    @property
    def branches(self) -> Sequence[Policy]:
        return self.entries

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        _check_entry_count("by_step()", len(self.entries), "entries", context)
        entries = [entry.build_evaluator(context) for entry in self.entries]
        last = len(entries) - 1
        return lambda view: entries[min(context.get_rule_step(view.step), last)](view)


def _check_entry_count(
    subject: str, count: int, noun: str, context: FormulaContext
) -> None:
    if count > len(context.specs):
        raise PolicyError(
            f"{subject} has {count} {noun}, but the data end at step "
            f"{len(context.specs)}. Remove the extra entries."
        )


def mix_policies(components: Sequence[tuple[float, PolicyLike]]) -> Policy:
    """Draw one of several policies, independently at each decision.

    Parameters
    ----------
    components : list of (weight, action label or policy)
        The weights are probabilities that sum to 1.

    Examples
    --------
    >>> mix_policies([(0.8, observed()), (0.2, always(1))])
    mix(0.8 observed, 0.2 always(1))
    """
    pairs = list(components) if pd.api.types.is_list_like(components) else []
    if not pairs or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], Real)
        for pair in pairs
    ):
        raise PolicyError(
            "mix_policies() requires a list of (weight, policy) pairs, such as "
            "[(0.8, observed()), (0.2, always(1))]."
        )
    weights = [float(weight) for weight, _ in pairs]
    total = sum(weights)
    if not (min(weights) >= 0 and abs(total - 1) <= 1e-6):
        raise PolicyError(
            f"The weights of mix_policies() are {format_items(weights)}. They must be "
            "non-negative and sum to 1: divide them by their sum."
        )
    policies = [coerce_policy(policy) for _, policy in pairs]
    return Mixture(
        tuple(weight / total for weight in weights if weight),
        tuple(p for weight, p in zip(weights, policies, strict=True) if weight),
    )


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Policy):
    weights: tuple[float, ...]  # positive, with a sum of 1
    components: tuple[Policy, ...]

    def __repr__(self) -> str:
        pairs = zip(self.weights, self.components, strict=True)
        return f"mix({', '.join(f'{w:g} {policy!r}' for w, policy in pairs)})"

    @property
    def branches(self) -> Sequence[Policy]:
        return self.components

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        evaluators = [each.build_evaluator(context) for each in self.components]
        pairs = list(zip(self.weights, evaluators, strict=True))
        return lambda view: sum_policies((w, evaluate(view)) for w, evaluate in pairs)


def allow_grace_period(
    condition: str | Sequence[str | None],
    action: Hashable,
    steps: int,
    before: PolicyLike = _OBSERVED,
    after: PolicyLike | None = None,
) -> Policy:
    """Require an action within a number of decisions after a condition first holds.

    The grace period starts with the decision at which `condition` first holds, and
    continues even if the condition stops holding. Its decisions are left as observed.
    If none of them was `action`, the next decision is set to `action`. With
    `decisions=` in the model, the other rows are neither tested nor counted.

    Parameters
    ----------
    condition : str, or a list of them by step
        As in `rule`. Wide data need a list, such as ``["cd4_1 < 350", "cd4_2 < 350"]``.
        Its last entry applies to all later steps, and an entry of None never holds.
    action : action label
        It counts as taken only from the decision at which `condition` first holds.
    steps : int
        The number of decisions left as observed. With 0, `action` is taken at once.
    before : action label or policy, default `observed()`
        The policy until `condition` first holds.
    after : action label or policy, optional
        The policy at the decisions after `action` was taken; by default, `action`.

    Examples
    --------
    >>> allow_grace_period("cd4 < 350", 1, steps=2, before=0)
    grace_period(cd4 < 350; 1, steps=2)
    """
    entries: Any = condition if isinstance(condition, list | tuple) else [condition]
    expressions = [entry for entry in entries if isinstance(entry, str)]
    if not expressions or not all(isinstance(e, str | None) for e in entries):
        raise PolicyError(
            "A grace period's condition must be a string, such as 'cd4 < 350', or a "
            f"list of them by step (got {type(condition).__name__}). Add a "
            "precomputed condition to the data as a column."
        )
    if not isinstance(required := coerce_policy(action), Always):
        raise PolicyError(
            f"A grace period's action must be a label, such as 1, not {action!r}. "
            "Pass a policy for the later decisions as after=."
        )
    scope = capture_caller_scope(expressions)
    return GracePeriod(
        tuple(None if entry is None else Condition(entry, scope) for entry in entries),
        required,
        validate_integer("steps", steps, 0),
        coerce_policy(before),
        required if after is None else coerce_policy(after),
    )


@dataclass(frozen=True, eq=False, repr=False)
class GracePeriod(Policy):
    conditions: tuple[Condition | None, ...]  # by step; the last one is repeated
    action: Always
    steps: int
    before: Policy
    after: Policy

    def __repr__(self) -> str:
        text = ", ".join(c.expression for c in self.conditions if c is not None)
        return f"grace_period({text}; {self.action.action!r}, steps={self.steps})"

    @property
    def branches(self) -> Sequence[Policy]:
        return self.before, self.action, self.after

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        tracker = GracePeriodTracker(self, context)
        policies = (self.before, _OBSERVED, self.action, self.after)
        evaluators = [policy.build_evaluator(context) for policy in policies]

        def evaluate(view: HistoryView) -> StepPolicy:
            phases = tracker.compute_phases(view.step, view.is_required)
            is_due = phases > self.steps
            masks = (phases == 0, (phases > 0) & ~is_due, is_due, phases < 0)
            return combine_branches(zip(evaluators, masks, strict=True), view)

        return evaluate


class GracePeriodTracker:
    """Tracks one grace period over increasing steps.

    An episode's history is read only once the policy is required for it, so a nested
    grace period accepts missing values in the episodes that never reach its branch.
    """

    def __init__(
        self, policy: GracePeriod, context: FormulaContext, allows_missing: bool = False
    ) -> None:
        conditions, action = policy.conditions, policy.action.action
        _check_entry_count("The grace period", len(conditions), "conditions", context)
        self._action_code = find_action_code(action, context.action_labels)
        if self._action_code is None:
            raise PolicyError(
                f"The grace period requires the action {action!r}, which never occurs "
                f"in the data. The actions are {format_items(context.action_labels)}."
            )
        self._context = context
        self._allows_missing = allows_missing
        self._deadline = policy.steps + 1
        self._conditions = [
            None if each is None else each.build_evaluator(context)
            for each in conditions
        ]
        n_episodes = context.timeline.n_episodes
        self._next_steps = np.zeros(n_episodes, dtype=np.intp)
        # Decisions since the condition first held, including the latest one.
        self._decision_counts = np.zeros(n_episodes, dtype=np.intp)
        self._is_taken_earlier = np.zeros(n_episodes, dtype=bool)
        self._is_taken = np.zeros(n_episodes, dtype=bool)

    def compute_phases(self, step: int, required_mask: BoolArray | bool) -> IntArray:
        """Count the decisions since the condition first held, up to the deadline.

        The phase is −1 once the action has been taken.
        """
        episodes = self._context.timeline.get_episodes(step)
        is_required = np.zeros(len(self._next_steps), dtype=bool)
        is_required[episodes] = required_mask
        for t in range(self._next_steps[is_required].min(initial=step), step + 1):
            self._update_state(t, is_required & (self._next_steps <= t))
        self._next_steps[is_required] = step + 1
        counts = np.minimum(self._decision_counts[episodes], self._deadline)
        return np.where(self._is_taken_earlier[episodes], -1, counts)

    def _update_state(self, step: int, is_selected: BoolArray) -> None:
        """Add the decision at `step` to the state of the selected episodes."""
        context, episodes = self._context, self._context.timeline.get_episodes(step)
        is_selected = is_selected[episodes]
        self._is_taken_earlier[episodes] |= is_selected & self._is_taken[episodes]
        is_selected = is_selected & context.find_decisions(step)[episodes]
        has_held = self._decision_counts[episodes] > 0
        if evaluate := self._conditions[min(step, len(self._conditions) - 1)]:
            mask = is_selected & ~has_held & (not self._allows_missing)
            view = context.history.build_view([step])
            has_held |= evaluate(
                view if mask.all() else replace(view, required_mask=mask)
            )
        is_active = is_selected & has_held
        is_action = context.actions[step] == self._action_code
        self._decision_counts[episodes] += is_active
        self._is_taken[episodes] |= is_active & is_action


def stochastic(probabilities: Mapping[Any, float | Hashable]) -> Policy:
    """Choose each action with a given probability.

    Parameters
    ----------
    probabilities : dict of action label to number or column name
        They must sum to 1 at every decision. Omitted actions have probability 0.

    Examples
    --------
    >>> stochastic({0: 0.25, 1: 0.75})
    stochastic({0: 0.25, 1: 0.75})
    """
    if not isinstance(probabilities, Mapping) or not probabilities:
        raise PolicyError(
            "stochastic() requires a dict of action to probability, such as "
            "{0: 0.25, 1: 0.75}."
        )
    return Stochastic(
        {unwrap_scalar(key): unwrap_scalar(p) for key, p in probabilities.items()}
    )


@dataclass(frozen=True, eq=False, repr=False)
class Stochastic(Policy):
    probabilities: Mapping[Any, Any]

    def __repr__(self) -> str:
        return f"stochastic({self.probabilities})"

    def compute_probabilities(
        self, view: HistoryView, context: FormulaContext
    ) -> LabelProbabilities:
        def read_probability(entry: Any) -> FloatArray | float:
            if isinstance(entry, Real | Decimal):
                return float(entry)
            values = read_input_column(entry, view, context, "stochastic()")
            return convert_to_floats(values, entry, "probability")

        return {a: read_probability(entry) for a, entry in self.probabilities.items()}


def from_column(column: Hashable | list[Hashable]) -> Policy:
    """Take the action that a column of the data holds.

    Parameters
    ----------
    column : column name, or a list of them by step
        It must be known before the decision. A list is for wide data.

    Examples
    --------
    >>> from_column("recommended")
    from_column('recommended')
    """
    if isinstance(column, list) and column:
        return by_step([from_column(name) for name in column])
    if not isinstance(column, Hashable):
        raise PolicyError(
            f"from_column() requires a column name, not a {type(column).__name__}. "
            "Pass the values themselves to from_array()."
        )
    return FromColumn(column)


@dataclass(frozen=True, eq=False, repr=False)
class FromColumn(Policy):
    column: Hashable

    def __repr__(self) -> str:
        return f"from_column({self.column!r})"

    def compute_probabilities(
        self, view: HistoryView, context: FormulaContext
    ) -> LabelProbabilities:
        values = read_input_column(self.column, view, context, "from_column()")
        return encode_labels(values, view, f"Column {self.column!r} has")


def from_table(
    frame: FrameLike,
    action: Hashable,
    probability: Hashable | None = None,
    *,
    on: Hashable | Sequence[Hashable],
) -> Policy:
    """Look the action up in a table.

    Parameters
    ----------
    frame : pandas or polars DataFrame
        A row for each state, or for each state and action with `probability`.
    action : column name
        The column of `frame` that holds the action.
    probability : column name, optional
        The column of `frame` that holds the action's probability in that state.
    on : column name or list of them
        The state columns, which have the same names in `frame` and in the data.
    """
    frame = coerce_frame(frame, "The first argument of from_table()", PolicyError)
    keys = tuple(coerce_list("on", on))
    columns = [*keys, action, *([] if probability is None else [probability])]
    for name in columns:
        if not isinstance(name, Hashable) or name not in frame.columns:
            raise PolicyError(
                f"The table has no column {name!r}. {suggest_name(name, frame.columns)}"
            )
    if len(set(columns)) < len(columns):
        raise PolicyError("on, action and probability must name different columns.")
    return LookupTable(frame[columns].copy(), action, probability, keys)


@dataclass(frozen=True, eq=False, repr=False)
class LookupTable(Policy):
    frame: pd.DataFrame
    action: Hashable
    probability: Hashable | None
    on: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return f"table({', '.join(map(str, self.on))})"

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        table_states, probabilities = self._read_table()

        def evaluate(view: HistoryView) -> StepPolicy:
            states = self._match_states(table_states, view, context)
            if not len(required := np.flatnonzero(view.is_required)):
                return StepPolicy({})
            # One decision for each state that occurs is validated and stored.
            codes, used_states = pd.factorize(states[required])
            examples = np.zeros(len(used_states), dtype=np.intp)
            examples[codes] = view.rows[required]
            by_state = build_step_policy(
                {label: p[used_states] for label, p in probabilities.items()},
                HistoryView(view.history, ((view.step, examples),)),
                context,
            ).action_probabilities
            index = np.zeros(len(view), dtype=np.min_scalar_type(len(used_states)))
            index[required] = codes
            columns = {action: np.asarray(p) for action, p in by_state.items()}
            return StepPolicy(IndexedColumns(columns, index))

        return evaluate

    def _read_table(self) -> tuple[pd.Index, dict[Any, FloatArray]]:
        """Return the distinct states, and each action's probability in each of them."""
        table = {
            c: convert_column(get_raw_column(self.frame, c), c) for c in self.frame
        }
        for name, values in table.items():
            if not len(values) or is_missing(values).any():
                raise PolicyError(
                    f"The table's column {name!r} has missing values. Fill them in."
                )
        codes, states = _build_index([table[name] for name in self.on]).factorize()
        actions, labels = factorize_column(table[self.action])
        keys, weights = codes, 1.0
        if (name := self.probability) is not None:
            keys = codes * len(labels) + actions
            weights = convert_to_floats(table[name], name, "probability")
        if (is_duplicate := pd.Index(keys).duplicated()).any():
            raise PolicyError(
                f"The table has more than one row for {format_items(self.on)} = "
                f"{unwrap_scalar(states[codes[is_duplicate.argmax()]])!r}. Keep one "
                "row per state, or one per state and action with probability=."
            )
        probabilities = np.zeros((len(labels), len(states)))
        probabilities[actions, codes] = weights
        return states, dict(zip(labels, probabilities, strict=True))

    def _match_states(
        self, table_states: pd.Index, view: HistoryView, context: FormulaContext
    ) -> IntArray:
        """Return each decision's index in `table_states`, or −1."""
        columns = [read_input_column(c, view, context, "The table") for c in self.on]
        states = _build_index(columns)
        codes = table_states.get_indexer(states)
        if (is_unmatched := view.select_required(codes < 0)).any():
            raise PolicyError(
                f"The table has no row for {format_items(self.on)} = "
                f"{unwrap_scalar(states[int(is_unmatched.argmax())])!r}, which occurs "
                f"at {view.describe_first(is_unmatched)}. Add a row for every state in "
                "the data."
            )
        return codes


def _build_index(columns: list[Column]) -> pd.Index:
    arrays = []
    for values in map(np.asarray, columns):
        if values.dtype == np.float32:  # match the float64 with the same decimal form
            codes, levels = factorize_column(values)
            values = np.array([*levels, np.nan])[codes]
        arrays.append(values.astype(np.int64) if values.dtype == bool else values)
    return pd.MultiIndex.from_arrays(arrays) if len(arrays) > 1 else pd.Index(arrays[0])


def from_array(
    values: ArrayLike | FrameLike, actions: Sequence[Hashable] | None = None
) -> Policy:
    """Take precomputed actions, or draw them with precomputed probabilities.

    Parameters
    ----------
    values : array, list, Series or DataFrame
        Labels, or a rows × actions matrix of probabilities. It has a row for every row
        of the data passed to `DecisionModel`, in that order, including rows that the
        model drops. For wide data, pass one policy for each step to `by_step`.
        A pandas index that contradicts the order of the data is an error.
    actions : list of action labels, optional
        The action of each column of a matrix. By default, the column names of a
        DataFrame, or else `model.actions`.

    Examples
    --------
    >>> from_array([[0.9, 0.1], [0.5, 0.5], [0, 1]], actions=["wait", "treat"])
    from_array(3 x 2)
    """
    has_index = isinstance(values, pd.Series | pd.DataFrame)
    is_frame = isinstance(values, pd.DataFrame) or is_arrow_table(values)
    if is_frame:
        table = coerce_frame(values, "values", PolicyError).copy()
    else:
        table = _convert_array(values).copy()
    if actions is not None:
        return FromArray(_label_columns(table, actions, is_frame), has_index, True)
    if isinstance(table, pd.DataFrame) and table.shape[1] == 1:
        table = table.iloc[:, 0]
    return FromArray(table, has_index, is_frame)


@dataclass(frozen=True, eq=False, repr=False)
class FromArray(Policy):
    """A Series of labels, or a frame of probabilities with a column for each action."""

    values: pd.Series | pd.DataFrame
    has_index: bool  # whether the user passed a pandas object
    has_action_labels: bool  # otherwise the columns are in the order of model.actions

    def __repr__(self) -> str:
        return f"from_array({' x '.join(map(str, self.values.shape))})"

    def compute_probabilities(
        self, view: HistoryView, context: FormulaContext
    ) -> LabelProbabilities:
        index, name = view.history.frame.index, "from_array()"
        if len(self.values) != len(index):
            raise PolicyError(
                f"{name} has {len(self.values):,} rows, but the model's data have "
                f"{len(index):,}. Give a row for every row of the data passed to "
                "DecisionModel, including dropped rows. To apply a policy to other "
                "data, use from_column() or from_estimator()."
            )
        if self.has_index:
            _check_index(self.values.index, index)
        values = self.values.iloc[view.rows]
        if isinstance(values, pd.Series):
            return encode_labels(convert_values(values, name), view, f"{name} has")
        if not self.has_action_labels:
            values = label_matrix(values, context.action_labels, f"{name} has")
        return read_probabilities(restore_labels(values, context.action_labels))


def _convert_array(values: Any) -> pd.Series | pd.DataFrame:
    if isinstance(values, pd.Series):
        return values
    # dtype=object keeps a list such as [0, "high"] from becoming text.
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim not in (1, 2) or not array.size:
        raise PolicyError(
            "from_array() requires a label for each row, or a rows × actions matrix of "
            f"probabilities (got {type(values).__name__} of shape {array.shape})."
        )
    if np.ma.is_masked(values):
        array = np.where(values.mask, np.array(None), array)
    table = pd.Series(array) if array.ndim == 1 else pd.DataFrame(array)
    return table.infer_objects()


def _label_columns(values: Any, actions: Any, has_names: bool) -> pd.DataFrame:
    if not pd.api.types.is_list_like(actions, allow_sets=False):
        raise PolicyError(f"actions must be a list of labels, not {actions!r}.")
    labels = [unwrap_scalar(label) for label in actions]
    distinct_count = len(set(map(always, labels)))
    if values.shape[1:] != (len(labels),) or distinct_count < len(labels):
        raise PolicyError(
            "actions must have one distinct label for each column of a probability "
            f"matrix, but it is {format_items(labels)} and values has shape "
            f"{values.shape}. For an array of labels, omit actions."
        )
    if (
        has_names
        and not isinstance(values.columns, pd.RangeIndex)
        and set(values.columns) == set(labels)
        and list(values.columns) != labels
    ):
        raise PolicyError(
            f"actions is {format_items(labels)}, but the columns of values are in the "
            f"order {format_items(values.columns)}. Omit actions to use their names."
        )
    return values.set_axis(pd.Index(labels, dtype=object), axis=1)


def _check_index(labels: pd.Index, index: pd.Index) -> None:
    """Raise PolicyError if `labels` contradict alignment with `index` by position."""
    is_default = labels.equals(pd.RangeIndex(len(labels)))
    if not labels.equals(index) and (not is_default or is_permutation(labels, index)):
        raise PolicyError(
            "The index of the values of from_array() differs from that of the data, "
            "so the row order is ambiguous. Pass values.loc[data.index] to align by "
            "label, or values.set_axis(data.index) to align by position."
        )
