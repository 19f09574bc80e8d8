"""Policy declarations, which `policies.evaluation` evaluates on the data."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from confsens.errors import PolicyError
from confsens.formula.columns import coerce_frame, is_arrow_table
from confsens.formula.names import Scope, capture_caller_scope
from confsens.validation import (
    coerce_list,
    format_items,
    suggest_name,
    unwrap_scalar,
    validate_integer,
)


class Policy:
    """A mapping from the history at each decision to an action or a distribution."""


type ActionLabel = str | bytes | float | Decimal | date | timedelta | np.generic
type PolicyFunction = Callable[[pd.DataFrame], object]
type PolicyLike = Policy | PolicyFunction | ActionLabel
type NamedPolicies = Policy | PolicyFunction | Mapping[Any, PolicyLike]


@dataclass(frozen=True, repr=False)
class Always(Policy):
    action: Hashable

    def __repr__(self) -> str:
        return f"always({self.action!r})"


@dataclass(frozen=True, repr=False)
class Observed(Policy):
    def __repr__(self) -> str:
        return "observed"


@dataclass(frozen=True, eq=False, repr=False)
class Rule(Policy):
    expression: str
    then: Policy
    otherwise: Policy
    scope: Scope

    def __repr__(self) -> str:
        return f"rule({self.expression})"


@dataclass(frozen=True, eq=False, repr=False)
class Stochastic(Policy):
    probabilities: Mapping[Any, Any]

    def __repr__(self) -> str:
        return f"stochastic({self.probabilities})"


@dataclass(frozen=True, eq=False, repr=False)
class Table(Policy):
    frame: pd.DataFrame
    action: Hashable
    probability: Hashable | None
    on: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return f"table({', '.join(map(str, self.on))})"


@dataclass(frozen=True, eq=False, repr=False)
class ByStep(Policy):
    entries: tuple[Policy, ...]

    def __repr__(self) -> str:
        return f"by_step({list(self.entries)})"


@dataclass(frozen=True, eq=False, repr=False)
class Function(Policy):
    function: Callable[[pd.DataFrame], Any]

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Policy):
    weights: tuple[float, ...]  # positive, with a sum of 1
    components: tuple[Policy, ...]

    def __repr__(self) -> str:
        pairs = zip(self.weights, self.components, strict=True)
        return f"mix({', '.join(f'{w:g} {policy!r}' for w, policy in pairs)})"


@dataclass(frozen=True, eq=False)
class Condition:
    """The source of a boolean expression, and the variables that it may read."""

    expression: str
    scope: Scope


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


_OBSERVED = Observed()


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


def observed() -> Policy:
    """Keep the observed action at every decision (the behaviour policy)."""
    return Observed()


def rule(expression: str, then: Any, otherwise: Any) -> Policy:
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
    scope = capture_caller_scope([expression])
    return Rule(expression, coerce_policy(then), coerce_policy(otherwise), scope)


def stochastic(probabilities: Mapping[Any, Any]) -> Policy:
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


def from_table(
    frame: pd.DataFrame,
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
    return Table(frame[columns].copy(), action, probability, keys)


def by_step(entries: Sequence[Any]) -> Policy:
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


def allow_grace_period(
    condition: str | Sequence[str | None],
    action: Hashable,
    steps: int,
    before: Any = _OBSERVED,
    after: Any = None,
) -> Policy:
    """Require an action within a number of decisions after a condition first holds.

    The grace period starts with the decision at which `condition` first holds, and
    continues even if the condition stops holding. Its decisions are left as observed.
    If none of them was `action`, the next decision is set to `action`.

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
    entries: list[Any] = (
        list(condition) if isinstance(condition, list | tuple) else [condition]
    )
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


def list_branches(policy: Policy) -> Sequence[Policy]:
    """Return the policies that are nested directly in `policy`."""
    match policy:
        case Rule():
            return policy.then, policy.otherwise
        case ByStep():
            return policy.entries
        case Mixture():
            return policy.components
        case GracePeriod():
            return policy.before, policy.action, policy.after
    return ()


def list_nested_policies(policy: Policy) -> list[Policy]:
    """Return `policy` and the distinct policies nested in it, at any depth."""
    nested = map(list_nested_policies, list_branches(policy))
    return list(dict.fromkeys(chain([policy], *nested)))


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


@dataclass(frozen=True, eq=False, repr=False)
class FromColumn(Policy):
    column: Hashable

    def __repr__(self) -> str:
        return f"from_column({self.column!r})"


@dataclass(frozen=True, eq=False, repr=False)
class FromArray(Policy):
    """A Series of labels, or a frame of probabilities with a column for each action."""

    values: pd.Series | pd.DataFrame
    has_index: bool  # whether the user passed a pandas object
    has_action_labels: bool  # otherwise the columns are in the order of model.actions

    def __repr__(self) -> str:
        return f"from_array({' x '.join(map(str, self.values.shape))})"


@dataclass(frozen=True, eq=False, repr=False)
class FromEstimator(Policy):
    classifier: Any
    formula: str
    scope: Scope

    def __repr__(self) -> str:
        return f"from_estimator({type(self.classifier).__name__})"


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


def from_array(values: Any, actions: Sequence[Hashable] | None = None) -> Policy:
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
        values = coerce_frame(values, "values", PolicyError)
    elif not isinstance(values, pd.Series):
        values = _convert_array(values)
    values = values.copy()
    if values.ndim == 2 and values.shape[1] == 1 and actions is None:
        values = values.iloc[:, 0]
    if actions is None:
        return FromArray(values, has_index, is_frame)
    return FromArray(_label_columns(values, actions, is_frame), has_index, True)


def from_estimator(classifier: Any, formula: str) -> Policy:
    """Draw each action with the probability that a fitted classifier predicts.

    The classifier is copied, and evaluated as a fixed rule. If its training used the
    outcomes, evaluate it on other episodes.

    Parameters
    ----------
    classifier : fitted classifier
        It has `predict_proba`, and its `classes_` are action labels.
    formula : str
        Its features, such as ``"~ x + z"``, with no intercept. They are matched to
        `feature_names_in_` if it has them, and otherwise passed in the order written.
        Stateful transforms, such as `center` and `bs`, belong in a `Pipeline`.
    """
    name = type(classifier).__name__
    if not hasattr(classifier, "predict_proba") or not hasattr(classifier, "classes_"):
        raise PolicyError(
            "from_estimator() requires a fitted classifier with predict_proba and "
            f"classes_, which this {name} lacks. Call fit() first, or for hard labels "
            "pass a function, such as lambda rows: classifier.predict(rows[columns])."
        )
    if not all(map(pd.api.types.is_scalar, classifier.classes_)):
        raise PolicyError(f"This {name} has several outputs. Fit it to one action.")
    if not isinstance(formula, str):
        raise PolicyError(
            f"from_estimator() requires a formula such as '~ x + z', not {formula!r}."
        )
    return FromEstimator(deepcopy(classifier), formula, capture_caller_scope([formula]))


def mix_policies(components: Sequence[tuple[float, Any]]) -> Policy:
    """Draw one of several policies, independently at each decision.

    Parameters
    ----------
    components : list of (weight, action label or policy)
        The weights are probabilities that sum to 1.

    Examples
    --------
    >>> from confsens import observed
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


def _convert_array(values: Any) -> pd.Series | pd.DataFrame:
    # dtype=object keeps a list such as [0, "high"] from becoming text.
    array = np.asarray(
        values, dtype=object if isinstance(values, list | tuple) else None
    )
    if array.ndim not in (1, 2) or not array.size:
        raise PolicyError(
            "from_array() requires a label for each row, or a rows × actions matrix of "
            f"probabilities (got {type(values).__name__} of shape {array.shape})."
        )
    if np.ma.is_masked(values):
        array = np.where(values.mask, None, array)
    return (
        pd.Series(array) if array.ndim == 1 else pd.DataFrame(array)
    ).infer_objects()


def _label_columns(values: Any, actions: Any, has_names: bool) -> pd.DataFrame:
    if not pd.api.types.is_list_like(actions, allow_sets=False):
        raise PolicyError(f"actions must be a list of labels, not {actions!r}.")
    labels = [unwrap_scalar(label) for label in actions]
    if values.shape[1:] != (len(labels),) or len(set(map(always, labels))) < len(
        labels
    ):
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
