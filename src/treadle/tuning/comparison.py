"""Whether two programs give the same results, and whether one of them is faster."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from treadle.dtype import DataType

_CHANCE = 0.02
"""How often noise alone may pass for a gain."""


def difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, over the largest finite magnitude of `expected`.

    Shapes, dtypes, integers, NaNs and infinities must match exactly, or the result is infinite.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    scale = np.abs(expected[finite]).max(initial=0) or 1.0
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0) / scale)


def agree(actual: Iterable[Any], expected: Iterable[Any]) -> bool:
    """A schedule may reorder sums, so floats need only share a little over half their digits."""

    def is_close(got: np.ndarray, wanted: np.ndarray) -> bool:
        if wanted.dtype.kind not in "fV" or not DataType(wanted.dtype).is_float:
            return np.array_equal(got, wanted)
        precision = float(DataType(wanted.dtype).finfo.eps)
        return difference(got, wanted) <= math.pow(precision, 0.55)

    return all(map(is_close, map(np.asarray, actual), map(np.asarray, expected)))


class Race:
    """The times of two programs that took turns. Load that comes and goes slows both of a pair."""

    def __init__(self, challenger: Sequence[float], holder: Sequence[float]) -> None:
        self._ratios = [a / b if b else 1.0 for a, b in zip(challenger, holder, strict=True)]
        self.ratio = statistics.median(self._ratios)
        """The challenger's time over the holder's."""

    def is_won(self, margin: float) -> bool:
        """Whether the challenger gains this share, and wins more rounds than chance would give."""
        rounds, wins = len(self._ratios), sum(ratio < 1 for ratio in self._ratios)
        as_lucky = sum(math.comb(rounds, k) for k in range(wins, rounds + 1))
        return self.ratio <= 1 - margin and as_lucky / 2**rounds <= _CHANCE
