"""Tells a fault from rounding, in a model that quantises its activations.

Floats that differ in their last bit may round to neighbouring integers. Later layers spread that
step, so two right programs give outputs that differ by far more than a float's rounding.
"""

from __future__ import annotations

import numpy as np

from treadle.tuning.comparison import difference

_MOST_MOVED = 0.2
"""The share of a tensor that may be out by a step. Ties come near it, and truncation gives half."""
_NUDGED = 1e-4
"""The share of each tensor that a trial moves."""
_STEPS = 255


def steps_apart(actual: np.ndarray, expected: np.ndarray) -> float:
    """As `difference`, for integers that stand for real numbers."""
    if actual.dtype != expected.dtype:
        return np.inf
    return difference(actual.astype(np.float64), expected.astype(np.float64))


def is_rounding(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether these are integers of which a few are out by one step."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind not in "iu":
        return False
    steps = np.abs(actual.astype(np.int64) - expected)
    return bool(steps.max(initial=0) <= 1 and steps.sum() <= max(1, _MOST_MOVED * steps.size))


def nudged(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """`expected` as another right program might have rounded it.

    It has the steps of `actual`, and a few more at random, since a build with other fusions rounds
    other elements apart. Floats are yet to be rounded to 8 bits. A scalar is a zero point.
    """
    is_integer = expected.dtype.kind in "iu"
    result = (actual if is_integer else expected).flatten()
    if expected.ndim and expected.size:
        count = max(1, round(_NUDGED * expected.size))
        places = np.random.default_rng(0).choice(expected.size, count, replace=False)
        chosen, step = expected.ravel()[places], 1 if is_integer else np.ptp(expected) / _STEPS
        inwards = np.where(chosen > expected.mean(), -step, step)
        result[places] = np.clip(chosen + inwards, expected.min(), expected.max())
    return result.reshape(expected.shape)
