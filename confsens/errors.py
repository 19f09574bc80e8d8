"""The errors and warnings that the package raises."""

import os
import warnings

_PACKAGE_PREFIX = os.path.dirname(__file__) + os.sep


class ConfsensError(ValueError):
    """Base of every error that confsens raises."""


class DataError(ConfsensError):
    """The data cannot be read as declared."""


class FormulaError(ConfsensError):
    """A formula or a rule cannot be evaluated, or reads the future."""


class PolicyError(ConfsensError):
    """A policy does not give a valid action for every decision."""


class OverlapError(ConfsensError):
    """A policy needs actions that the data (almost) never show."""


class LimitError(ConfsensError):
    """The job is past a stated limit on size or work."""


class SolverError(ConfsensError):
    """An optimisation failed, so there is no number to report."""


class ConfsensWarning(UserWarning):
    """Base of every warning that confsens issues."""


def issue_warning(message: str) -> None:
    """Issue a `ConfsensWarning` attributed to the first caller outside the package."""
    warnings.warn(message, ConfsensWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))
