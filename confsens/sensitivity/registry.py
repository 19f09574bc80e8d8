"""The values of `sensitivity_model=` and `bound=`."""

from confsens.sensitivity.base import SensitivityModel
from confsens.sensitivity.marginal import MarginalBound
from confsens.sensitivity.naive import MarginalNaiveBound, RosenbaumNaiveBound
from confsens.sensitivity.namkoong import NamkoongBound
from confsens.sensitivity.rosenbaum import RosenbaumBound

BOUNDS: list[type[SensitivityModel]] = [
    RosenbaumBound,
    NamkoongBound,
    RosenbaumNaiveBound,
    MarginalBound,
    MarginalNaiveBound,
]
