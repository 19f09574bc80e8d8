"""The values of `estimator=`."""

from confsens.estimators.base import Estimator
from confsens.estimators.doubly_robust import DoublyRobust
from confsens.estimators.ipw import InverseProbabilityWeighting
from confsens.estimators.per_decision import (
    PerDecisionImportanceSampling,
    WeightedPerDecisionImportanceSampling,
)
from confsens.estimators.regression import Regression
from confsens.estimators.wdr import WeightedDoublyRobust
from confsens.estimators.wis import WeightedImportanceSampling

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
