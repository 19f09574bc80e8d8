"""An estimate with its influence values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from confsens.arrays import FloatArray, IntArray, RowIndex

DIFFERENCE = "difference"


@dataclass(frozen=True, eq=False)
class Estimate:
    """Estimates of shape (terms, rows), where the rows are those of a `BoundGrid`.

    Attributes
    ----------
    influence : (terms, rows, blocks) array
        The influence values, summed within sampling units and then within blocks.
    refit_errors : (terms, rows, replicates) array
        The refitted values minus `value`. It is empty for the score bootstrap.
    tail_excess : (terms, rows, 2) array
        How far one unobserved episode could move each value, down and up.
    degrees_of_freedom : (terms,) array
        It is 0 for a term that the data cannot estimate.
    feasible_range : (terms, 2) array
        The lowest and highest value possible, which may be infinite.
    components : tuple of Estimate
        Estimates that sum to this one. The sums of their limits are limits too.
    arms : tuple of Estimate
        A difference's two means. The baseline has its bounds' rows swapped, so that
        each row is the first arm's minus the second's.
    effect_scale : str
        On a ratio scale, `value` may be 0, infinite or NaN (0 / 0), the standard errors
        and influence values are those of its logarithm, and the limits come from
        `difference`.
    imputations : tuple of Estimate
        The estimates that this one pools, from which its limits come.
    """

    value: FloatArray
    std_error: FloatArray
    influence: FloatArray
    refit_errors: FloatArray
    tail_excess: FloatArray
    degrees_of_freedom: FloatArray
    feasible_range: FloatArray
    components: tuple[Estimate, ...] = ()
    arms: tuple[Estimate, ...] = ()
    effect_scale: str = DIFFERENCE
    difference: Estimate | None = None
    imputations: tuple[Estimate, ...] = ()

    def apply_delta_method(self, value: FloatArray, jacobian: FloatArray) -> Estimate:
        """Return the estimate of a function of the terms, whose value is `value`.

        `jacobian` has shape (new terms, terms). The tail excess is the largest that
        any one term contributes.
        """
        influence = np.tensordot(jacobian, self.influence, axes=1)
        errors = np.tensordot(jacobian, self.refit_errors, axes=1)
        std_error = np.full(value.shape, np.nan)
        if errors.size:
            std_error = errors.std(axis=2, ddof=1)
        elif influence.size:
            std_error = np.linalg.norm(influence, axis=2)
        slopes = jacobian[:, :, None, None]
        tails = np.where(slopes >= 0, self.tail_excess, self.tail_excess[..., ::-1])
        return Estimate(
            value,
            std_error,
            influence,
            errors,
            (np.abs(slopes) * tails).max(axis=1),
            np.where(jacobian != 0, self.degrees_of_freedom, np.inf).min(axis=1),
            np.tile([-np.inf, np.inf], (len(value), 1)),
        )


def concatenate_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Join estimates with the same grid, units and scale along the terms axis."""
    return _combine_arrays(estimates, lambda _, arrays: np.concatenate(arrays))


def select_terms(estimate: Estimate, terms: RowIndex) -> Estimate:
    return _combine_arrays([estimate], lambda _, arrays: arrays[0][terms])


def select_rows(estimate: Estimate, rows: IntArray) -> Estimate:
    """Keep each term's own row of the (terms, count) indices `rows`."""
    terms = np.arange(len(rows))[:, None]

    def select_array(name: str, arrays: Sequence[FloatArray]) -> FloatArray:
        has_rows = name not in ("degrees_of_freedom", "feasible_range")
        return arrays[0][terms, rows] if has_rows else arrays[0]

    return _combine_arrays([estimate], select_array)


def _combine_arrays(
    estimates: Sequence[Estimate], combine: Callable[[str, Any], FloatArray]
) -> Estimate:

    def join_values(name: str, values: Sequence[Any]) -> Any:
        match values[0]:
            case np.ndarray():
                return combine(name, values)
            case Estimate():
                return _combine_arrays(values, combine)
            case tuple():
                return tuple(join_values(name, x) for x in zip(*values, strict=True))
        return values[0]

    names = [field.name for field in fields(Estimate)]
    return replace(
        estimates[0],
        **{x: join_values(x, [getattr(e, x) for e in estimates]) for x in names},
    )
