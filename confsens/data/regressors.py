"""The design of an outcome model or a basis, under each action."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from confsens.arrays import FloatArray
from confsens.cache import Digestible
from confsens.formula.design import Design


@dataclass(frozen=True, eq=False)
class Regressors(Digestible):
    """The design of an outcome model or a basis at one step.

    If the formula names the current action, `counterfactual_designs` holds the design
    with every row's action set to each code. A scikit-learn `estimator` is fitted to
    `features`, the same columns before whitening, and recalibrated on `level_terms`.
    """

    design: Design
    counterfactual_designs: Mapping[int, Design] = field(default_factory=dict)
    estimator: Any = None
    features: Regressors | None = None
    level_terms: FloatArray | None = None

    def list_content(self) -> list[object]:
        """Omit the counterfactual columns, which follow from the same formula."""
        actions = list(self.counterfactual_designs)
        return [self.design, actions, self.features, self.level_terms]

    def get_design(self, action: int) -> Design:
        return self.counterfactual_designs.get(action, self.design)


def slice_regressors(regressors: Regressors, rows: slice) -> Regressors:
    """Return one step's part of stacked `regressors`, without a copy."""
    return replace(
        regressors,
        design=regressors.design.take_rows(rows),
        counterfactual_designs={
            a: d.take_rows(rows) for a, d in regressors.counterfactual_designs.items()
        },
        features=regressors.features and slice_regressors(regressors.features, rows),
    )
