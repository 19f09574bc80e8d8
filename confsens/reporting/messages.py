"""The message for each finding. A warning gives the cause, its effect and a remedy."""

from collections.abc import Iterable, Mapping
from string import Formatter
from typing import Any

import pandas as pd

from confsens.diagnostics.checks import Finding
from confsens.reporting.summary import format_count, format_percent, format_steps
from confsens.validation import Scale, format_items

WARNINGS = {
    "uneven_entry_weights": (
        "Few survive to the last entries, so one entrant stands for up to "
        "{largest:,.0f} people, and the effective sample size is {ess:,.0f}. Keeping "
        "only those who enter by time {time:.4g} raises it to {kept_ess:,.0f}. The "
        "estimates then describe the people who would enter by that time."
    ),
    "small_ess": (
        "{name!r} has an effective sample size of {ess:.1f} ({followers:#follower} by "
        "step {step}). Its value depends on a few episodes and on the outcome model, "
        "and its interval may be too narrow. Use a policy closer to the observed one, "
        "fewer steps or more data."
    ),
    "unsupported_decisions": (
        "At step {step}, {fraction:percent} of the episodes under {name!r} "
        "violate positivity: its action has a propensity near 0. The outcome model "
        "extrapolates there, and no bound or interval covers its error. Leave those "
        "decisions observed(); diagnose() identifies them."
    ),
    "mean_weight": (
        "At {steps:steps}, the importance ratios of {name!r} average {mean:.2f}, not "
        "1. The propensity model is misspecified, which biases the bounds. Use a "
        "richer propensity formula."
    ),
    "mean_logged_weight": (
        "At {steps:steps}, the importance ratios of {name!r} average {mean:.2f}, not "
        "1, which biases the bounds. Check that the logged column is the probability "
        "of the action taken, and that the policy's actions were possible."
    ),
    "absent_weight": (
        "The sample lacks {fraction:percent} of the importance weight of {name!r}: "
        "trajectories that it would often produce never occurred. The outcome model "
        "extrapolates to them in 'dr', 'wdr' and 'tight', whose intervals omit its "
        "error. Use a policy closer to the observed one, fewer steps or more data. A "
        "pooled propensity or censoring model may lack a term for the time."
    ),
    "refused_estimator": "There is no result for {method!r}. {reason}",
    "inestimable_terms": (
        "The data cannot estimate {names:items}: for each, one of the two arms has "
        "fewer than 2 {unit}s that inform it. Such a term has an uninformative "
        "interval, and no standard error or critical {parameter}. Merge rare levels of "
        "by= or subgroups=."
    ),
    "few_tail_episodes": (
        "For {name!r} at {steps:steps} and {parameter} = {gamma:g}, the worst case "
        "depends on about {count:#episode} in the outcome's tail. Worse outcomes may "
        "be unobserved, so the bound and its interval may be too narrow. Rely on "
        "smaller values of {parameter}, or use more data."
    ),
    "basis_misfit": (
        "For {name!r} at {steps:steps} and {parameter} = {gamma:g}, the basis is "
        "misspecified: squared terms and other covariates explain {explained:percent} "
        "of the residual variance (p = {p_value:.1g}). The bound may be too wide or "
        "too narrow. Add splines or interactions to basis=."
    ),
    "confounder_memory": (
        "The data speak against a memoryless confounder: the record predicts the"
        " next {predicted} beyond the {formula} formula's terms (p = {p_value:.1g}). "
        "The bounds may be too narrow. Add {terms} to that formula, or use "
        "confounder_type='persistent'."
    ),
    "nonstationary": (
        "For {name!r}, the pooled outcome model's residuals depend on the step (p = "
        "{p_value:.1g}), which biases 'regression'. Either the formula omits part of "
        "the state, or the dynamics or the policy change with time. Add what is "
        "missing to the formula, including all that the policy reads, or use 'wdr'."
    ),
    "unfinished_episodes": (
        "Under {name!r}, {fraction:percent} of the episodes reach step {step}, where "
        "the longest recorded one ends. The value omits any later rewards, and no "
        "interval covers them. Use a discount, or compare policies over this horizon."
    ),
    "heavy_tail": (
        "One episode accounts for {fraction:percent} of the variance for {name!r}. "
        "With so heavy a tail the interval may be too narrow. Check for outliers and "
        "extreme weights."
    ),
    "clipped_weights": (
        "{option} clipped {count:#weight} for {name!r}. That lowers the variance but "
        "adds a bias that no interval covers. See how far the estimate moved, and try "
        "less clipping."
    ),
    "few_clusters": (
        "There are only {count:#cluster} (effective number {effective_count}), so the "
        "standard errors are themselves uncertain and the intervals may be too narrow. "
        "Use finer clusters if they are independent."
    ),
    "few_following_clusters": (
        "For {name!r}, only about {count:#cluster} took the policy's actions, so the "
        "interval may be too narrow. It needs more clusters, not more episodes."
    ),
    "in_sample_overfit": (
        "With folds=1, an outcome model is evaluated on its training rows, and has "
        "only {row_count:.1f} for each coefficient. The intervals may be too narrow. "
        "Use the default folds."
    ),
    "estimate_out_of_range": (
        "By {method!r}, the estimate for {name!r} is outside the range that the "
        "observed returns allow ({minimum:.4g} to {maximum:.4g}), so it should not be "
        "used. Check the overlap and the propensity formula."
    ),
    "bound_crosses_estimate": (
        "By {method!r}, sampling error or a wrong propensity model put the {side} "
        "bound for {name!r} past the estimate. It is shown at the estimate, which is "
        "no sign of robustness. Use the interval, or a policy closer to the observed "
        "one."
    ),
    "dropped_episodes": (
        "missing='drop' removed {fraction:percent} of the episodes. If missingness "
        "depends on the actions or on later values, the estimate has a bias that "
        "{parameter} does not cover. For missing outcomes, use censoring=."
    ),
    "uneven_event_steps": (
        "The gaps in {column} are uneven, but the risk is by step, which counts an "
        "episode's rows. A step is then not one point in time. For a risk by time, "
        "give every episode a row for each interval, with covariates carried forward."
    ),
    "infinite_benchmark": (
        "Some action never occurs at some values of {name!r}, so its odds ratio is "
        "infinite and is no benchmark. If that separation is due to sampling rather "
        "than to a treatment rule, merge rare levels or actions."
    ),
    "restricted_action": (
        "At step {step}, {column} = {label!r} violates positivity in "
        "{fraction:percent} of the decisions. The rule excludes it there, and wherever "
        "the features cannot distinguish those decisions; if no action remains, it "
        "defers. For a less conservative rule, add the covariates that diagnose() "
        "names to the features."
    ),
    "unconfirmed_budget_rule": (
        "The rule shows no worst-case gain over observed practice, but observed "
        "practice exceeds the budget and cannot replace it. The rule is returned, and "
        "may do worse than practice. Check its bounds, or raise the budget."
    ),
    "unmodelled_feature": (
        "At step {step} the features read {columns:items}, but the outcome formula "
        "does not, so Q-learning cannot estimate how they modify an action's effect. "
        "Add them to it, or use method='tree' or 'linear'."
    ),
}

NOTES = {
    "refused_unsupported": (
        "At step {step}, {fraction:percent} of the episodes under {name!r} "
        "have no support in the data. Above 1%, an analysis raises OverlapError."
    ),
    "bounded_unsupported": (
        "At step {step}, {fraction:percent} of the episodes under {name!r} "
        "have no support in the data. Lower bounds and limits give them the lowest "
        "return, and upper ones the highest, also at {parameter} = 1. diagnose() "
        "identifies them."
    ),
    "bounded_absent_weight": (
        "The importance weights of {name!r} or its baseline average clearly less than "
        "1, so the sample lacks some large ones. Lower bounds and limits give that "
        "weight the lowest return, and upper ones the highest, also at {parameter} = 1."
    ),
    "short_follow_up": (
        "In some arm or subgroup, {fraction:percent} of the target has no follow-up to "
        "the last time. The bounds and limits allow for any outcome there, also "
        "at {parameter} = 1."
    ),
    "policy_terms": (
        "For 'regression', the outcome formula is crossed with what it lacks of the "
        "policies' inputs: {terms}."
    ),
    "point_treatment": (
        "No episode ever changes its action, so there is one decision, at step 1. "
        "Policies choose that action, and it stays fixed at the later steps."
    ),
    "positivity_unchecked": (
        "Only the probability of the action taken is logged, so positivity of the "
        "policies' actions cannot be checked."
    ),
    "uneven_time_gaps": (
        "The gaps in {column} are uneven. Lags and discounting count steps, not time."
    ),
    "delayed_entry": (
        "Late entrants are weighted by their chance of surviving to entry, so every "
        "estimator needs the outcome's hazard model to be right: 'dr' is not doubly "
        "robust here, and the weighting estimators also need the models of entry and "
        "censoring. Both are assumed to be independent of the event, given the action "
        "and the covariates, and {parameter} does not cover that."
    ),
    "censoring_assumed_ignorable": (
        "{parameter} covers the decisions only: the censoring model is assumed to "
        "explain drop-out. confounded='censoring' relaxes that."
    ),
    "censoring_is_drop_out": (
        "All censoring counts as drop-out, which {parameter} covers. If some is "
        "planned, as at the end of a study, administrative= exempts it and narrows the "
        "bounds."
    ),
    "memoryless_assumed": (
        "A memoryless confounder acts only through its step's reward and the next "
        "step's outcome terms. The data cannot confirm that, and a lasting one can "
        "exceed these bounds."
    ),
    "memoryless_unused": (
        "The bounds allow for a persistent confounder, and so for a memoryless one. "
        "With confounded drop-out, the narrower memoryless bounds need a return with "
        "two values."
    ),
    "observed_after_intervention": (
        "{name!r} leaves decisions as observed after changing an earlier one. This "
        "assumes that, given the history, the earlier action is independent of the "
        "later action that would have been taken."
    ),
    "imbalance": (
        "After weighting, {term} has a standardised difference of {smd:.2f} at step "
        "{step}, more than sampling error explains. The weights are misspecified or "
        "clipped, which biases 'ipw', 'wis' and the bounds. Add the term, or splines "
        "and interactions, to the propensity or censoring formula; check_balance() "
        "shows every term."
    ),
    "grace_period": (
        "Within its grace period, {name!r} takes the action when usual care did, so "
        "its value is specific to that timing. {parameter} applies only to the "
        "decisions that the policy sets."
    ),
    "wide_interval": (
        "For {names:items}, the interval is wider than the standard error suggests. "
        "The estimate depends on few episodes or events, so the limits allow for one "
        "more that the sample lacks."
    ),
    "bounds_nested": (
        "Sampling error left some bounds or limits narrower than at a smaller "
        "{parameter}. They were widened to match."
    ),
    "clipped_to_range": (
        "Some numbers were clipped to the range that the outcome allows."
    ),
    "out_of_fold_evaluation": (
        "{name!r} was learned from {count:,} of these {total:,} episodes, so each of "
        "those is evaluated out of fold, by a policy learned without it. This "
        "estimates the value of the learning procedure, not of the printed rule, and "
        "tends to underestimate it: each such policy was trained on {fraction:.0%} of "
        "the episodes."
    ),
    "fixed_rule_evaluation": (
        "{name!r} is evaluated as a fixed rule, since none of these episodes matches "
        "its training data."
    ),
    "loaded_policy_evaluation": (
        "{name!r} was loaded from a file, which does not identify its training "
        "episodes, so it is evaluated as a fixed rule. On its training data, "
        "estimates, bounds and intervals are optimistic."
    ),
    "last_rule_repeated": (
        "{name!r} was learned for {count:#step}, and its last rule applies at any "
        "later step."
    ),
    "costs_excluded": (
        "The rules maximise the value net of costs, but reported values exclude the "
        "costs."
    ),
    "costs_included": (
        "The gain is net of costs, which are charged to the policy and to observed "
        "practice alike."
    ),
    "limits_cover_final_rule": (
        "The estimate and the bounds are out of fold. Each interval also contains the "
        "final rule's in-sample interval, so that it covers that rule's gain."
    ),
    "selected_on_gain": (
        "The rule was kept because of its gain on these data. A gain that passed "
        "narrowly tends to be overestimated, in any analysis of the same episodes."
    ),
    "usual_practice_returned": (
        "{name!r} defers everywhere, so it equals observed practice: the candidate "
        "rule showed no gain in the worst case."
    ),
    "heuristic_robust_policy": (
        "After a confounded step, backward induction is a heuristic: the bound is "
        "valid, but another policy may have a better one."
    ),
    "logistic_benchmark": (
        "The model's propensities come from {estimator}. These odds ratios are from a "
        "logistic fit of the same formula."
    ),
    "marginal_benchmark": (
        "The odds ratio differs between episodes. The table gives the least Lambda "
        "whose bounds allow for omitting the covariate, if the outcome is linear in "
        "the log of that ratio."
    ),
    "largest_pair": "Each odds ratio is the largest over pairs of competing actions.",
    "interacting_covariate": (
        "Through interactions, the odds ratio of {names:items} differs between "
        "episodes. The table gives its 90th percentile."
    ),
    "many_levels": (
        "{term} has many levels, and the sampling error of their intercepts inflates "
        "its {parameter}. The interval allows for that."
    ),
}

ERRORS = {
    "unmodelled_inputs": (
        "At step {step}, the action of {name!r} predicts its next action beyond the "
        "outcome formula's terms (z = {z:.1f}). It reads something that the formula "
        "lacks, so 'regression' would be biased. Add that to the formula, declare the "
        "policy with rule() or from_column(), or use 'dr' or 'wdr'."
    ),
    "control_variate": (
        "At step {step}, the logged probabilities do not balance the outcome model's "
        "predictions for {name!r} (z = {z:.1f}). Either a covariate of the outcome "
        "formula depends on the action taken, or the logged probabilities are wrong. "
        "Remove any such covariate, and check that the column holds the probability of "
        "the action taken."
    ),
}
_TEMPLATES = WARNINGS | NOTES | ERRORS


def format_overlap_error(
    overlap: pd.Series, is_logged: bool, has_censoring: bool
) -> str:
    """Explain a row of the overlap table that has too many unsupported decisions."""
    text = (
        f"At step {overlap.step}, {format_percent(overlap.unsupported)} of the episodes"
        f" under {overlap.policy!r} violate positivity: its action has a propensity"
        " near 0 (or, for estimator='regression', no comparable rows), so its value is"
        " not identified."
    )
    if overlap.deficit:
        text += (
            f" Its importance ratios average {format_percent(overlap.deficit)} less"
            " than they should. Use a policy closer to the logged one"
        )
    else:
        text += (
            " diagnose() shows those decisions. Leave them observed(), simplify the"
            " formulas"
        )
    text += ", or pass on_no_overlap='extrapolate' to rely on the outcome model."
    if is_logged:
        text += (
            " If the logger did explore those actions, check that the logged column is"
            " the probability of the action taken."
        )
    if has_censoring:
        text += (
            " Censoring that is certain has this effect too: for an event, ask for an"
            " earlier times= or horizon=."
        )
    return text


class _MessageFormatter(Formatter):
    """Adds the format specifiers "percent", "steps", "items" and "#noun"."""

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec:
            case "percent":
                return format_percent(value)
            case "steps":
                return format_steps(value)
            case "items":
                return format_items(value)
            case _ if format_spec.startswith("#"):
                return format_count(value, format_spec[1:])
        return super().format_field(value, format_spec)


def format_findings(
    findings: Iterable[Finding], templates: Mapping[str, str], scale: Scale
) -> tuple[str, ...]:
    """Return the distinct messages of the `findings` that are in `templates`."""
    messages = []
    for finding in findings:
        # A code without any template raises, so that no finding is lost silently.
        template = _TEMPLATES[finding.code]
        if finding.code in templates:
            values = {"parameter": scale.parameter, **finding.values}
            messages.append(_MessageFormatter().vformat(template, (), values))
    return tuple(dict.fromkeys(messages))
