"""What a policy reads that the state of a pooled outcome model lacks."""

from collections.abc import Hashable, Iterator

from confsens.data.conditions import ConditionEvaluator
from confsens.data.policy_evaluation import SelfEvaluatingPolicy
from confsens.data.preprocessing import FormulaContext
from confsens.data.stacked_rules import has_common_times
from confsens.diagnostics.findings import Finding, build_finding
from confsens.formula.references import ColumnReference
from confsens.spec import policies


def check_policy_inputs(
    name: Hashable, policy: policies.Policy, context: FormulaContext
) -> Iterator[Finding]:
    """Report memory that fitted Q evaluation would redraw at every step."""
    modelled = {
        _describe_reference(reference)
        for factor in context.specs[0].outcome.factors
        for reference in factor.references
    }
    time = None if has_common_times(context) else context.settings.time
    missing = set()
    for nested in policies.list_nested_policies(policy):
        if isinstance(nested, policies.GracePeriod):
            missing.add("the phase of its grace period")
        missing |= {
            _describe_reference(reference)
            for reference in _list_references(nested, context)
            if reference.path or reference.column == time
        }
    if missing := missing - modelled:
        yield build_finding(
            "unmodelled_history", name=name, terms=", ".join(sorted(missing))
        )


def _list_references(
    policy: policies.Policy, context: FormulaContext
) -> list[ColumnReference]:
    match policy:
        case policies.Rule():
            return list(ConditionEvaluator(context).parse_condition(policy).references)
        case policies.Table():
            return [ColumnReference(column, ()) for column in policy.on]
        case SelfEvaluatingPolicy():
            return policy.list_references()
    return []


def _describe_reference(reference: ColumnReference) -> str:
    text = str(reference.column)
    for kind, k in reversed(reference.path):
        if kind != "initial":
            text = f"{kind.removeprefix('strict ')}({text}{f', {k}' * (k > 1)})"
    return text
