"""`ConfsensWarning` is an error in tests, unless a test declares it by code."""

import pytest

# A regular expression that identifies the message of each warning.
WARNING_PATTERNS = {
    "small_ess": "effective sample size of",
    "unsupported_decisions": "episodes under .* violate positivity",
    "absent_weight": "The sample lacks .* of the importance weight",
    "refused_estimator": "There is no result for",
    "mean_weight": "importance ratios of .* not 1",
    "inestimable_terms": "The data cannot estimate",
    "few_tail_episodes": "the worst case depends on about",
    "basis_misfit": "the basis is misspecified",
    "heavy_tail": "One episode accounts for",
    "clipped_weights": "clipped .* weights? for",
    "few_clusters": "standard errors are themselves uncertain",
    "few_following_clusters": "took the policy's actions",
    "in_sample_overfit": "With folds=1",
    "estimate_out_of_range": "outside the range that the observed returns allow",
    "bound_crosses_estimate": "past the estimate",
    "dropped_episodes": "removed .* of the episodes",
    "infinite_benchmark": "odds ratio is infinite",
    "restricted_action": "The rule excludes it there",
    "unmodelled_feature": "Q-learning cannot estimate",
    "unfinished_episodes": "The value omits any later rewards",
    "nonstationary": "residuals depend on the step",
    "unconfirmed_budget_rule": "practice exceeds the budget",
    "intercept_removed": "removes the intercept",
}


def allow_warnings(*codes):
    """Return a mark that permits the warnings with `codes` in a test or a module."""
    pattern = "|".join(WARNING_PATTERNS[code] for code in codes)
    return pytest.mark.filterwarnings(f"ignore:.*({pattern}):confsens.ConfsensWarning")
