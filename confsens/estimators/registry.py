"""The values of `estimator=`."""

from confsens.estimators.base import Estimator
from confsens.estimators.importance_sampling import (
    InverseProbabilityWeighting,
    PerDecisionImportanceSampling,
    WeightedImportanceSampling,
    WeightedPerDecisionImportanceSampling,
)
from confsens.estimators.outcome_based import (
    DoublyRobust,
    Regression,
    WeightedDoublyRobust,
)

ESTIMATORS: dict[str, Estimator] = {
    estimator.name: estimator
    for estimator in (
        DoublyRobust(),
        InverseProbabilityWeighting(),
        WeightedImportanceSampling(),
        Regression(),
        PerDecisionImportanceSampling(),
        WeightedPerDecisionImportanceSampling(),
        WeightedDoublyRobust(),
    )
}
