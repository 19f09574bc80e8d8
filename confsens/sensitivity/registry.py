"""The values of `sensitivity_model=` and `bound=`."""

from confsens.sensitivity.base import SensitivityModel
from confsens.sensitivity.marginal import MarginalBound
from confsens.sensitivity.published import (
    MarginalNaiveBound,
    NamkoongBound,
    RosenbaumNaiveBound,
)
from confsens.sensitivity.rosenbaum import RosenbaumBound

BOUNDS: list[type[SensitivityModel]] = [
    RosenbaumBound,
    NamkoongBound,
    RosenbaumNaiveBound,
    MarginalBound,
    MarginalNaiveBound,
]
