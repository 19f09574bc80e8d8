"""The independent streams of random numbers that one `seed` gives."""

from enum import IntEnum, unique

import numpy as np


@unique
class Stream(IntEnum):
    """Each use of the seed. Renumbering a stream changes results."""

    FOLDS = 0
    REPLICATE_BLOCKS = 1
    MULTIPLIERS = 2
    REFIT_WEIGHTS = 3
    ESTIMATOR_ROWS = 4
    HALVES = 5
    CONTROL_VARIATE = 6
    BLOCK_ORDER = 7
    JOINT_LEVEL = 8


def make_generator(seed: int, stream: Stream, *indices: int) -> np.random.Generator:
    """Return the generator of `stream`, or of its part with these `indices`."""
    return np.random.default_rng([seed, stream, *indices])
