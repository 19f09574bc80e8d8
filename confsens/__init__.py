"""Off-policy evaluation with bounds under hidden confounding.

Declare the data and its models in a `DecisionModel`, then pass it to an analysis such
as `policy_bounds` or `compare_policies` and print the result's `summary()`.
"""

from confsens import datasets
from confsens.api.benchmark import benchmark_gamma
from confsens.api.diagnose import check_balance, diagnose
from confsens.api.effect import treatment_effect
from confsens.api.imputations import pool_imputations
from confsens.api.learn import learn_policy, load_policy
from confsens.api.model import DecisionModel
from confsens.api.policies import compare_policies, policy_bounds, policy_value
from confsens.api.risk import estimate_risk
from confsens.data.declaration import logged, pooled, sklearn
from confsens.data.person_periods import build_person_periods
from confsens.data.trials import stack_trials
from confsens.errors import (
    ConfsensError,
    ConfsensWarning,
    DataError,
    FormulaError,
    LimitError,
    OverlapError,
    PolicyError,
    SolverError,
)
from confsens.policies.declarations import (
    allow_grace_period,
    always,
    by_step,
    from_array,
    from_column,
    from_table,
    mix_policies,
    observed,
    rule,
    stochastic,
)
from confsens.policies.evaluation import Policy
from confsens.policies.external import from_estimator

__version__ = "0.3.0"

__all__ = [
    "ConfsensError",
    "ConfsensWarning",
    "DataError",
    "DecisionModel",
    "FormulaError",
    "LimitError",
    "OverlapError",
    "Policy",
    "PolicyError",
    "SolverError",
    "allow_grace_period",
    "always",
    "benchmark_gamma",
    "build_person_periods",
    "by_step",
    "check_balance",
    "compare_policies",
    "datasets",
    "diagnose",
    "estimate_risk",
    "from_array",
    "from_column",
    "from_estimator",
    "from_table",
    "learn_policy",
    "load_policy",
    "logged",
    "mix_policies",
    "observed",
    "policy_bounds",
    "policy_value",
    "pool_imputations",
    "pooled",
    "rule",
    "sklearn",
    "stack_trials",
    "stochastic",
    "treatment_effect",
]
