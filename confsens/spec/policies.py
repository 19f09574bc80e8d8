"""Policy declarations. `data.policy_evaluation` evaluates them on the data."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pandas as pd

from confsens.errors import PolicyError
from confsens.spec.frames import coerce_frame
from confsens.spec.scope import Scope, capture_caller_scope
from confsens.spec.validation import (
    coerce_list,
    suggest_name,
    unwrap_scalar,
    validate_integer,
)


class Policy:
    """A mapping from the history at each decision to an action or a distribution."""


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
