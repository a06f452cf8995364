"""Chooses tokens on the host. The caller draws the random number, so a choice can be repeated."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import BadValueError
from treadle.runtime.tensor import Tensor, as_array


def _chosen(weights: NDArray[Any], point: float) -> int:
    """The first position at which the running sum passes `point`, or else the last possible."""
    possible = np.flatnonzero(weights > 0)
    if not possible.size or not np.isfinite(weights).all():
        raise BadValueError("probabilities are finite, and at least one is positive")
    sums = np.cumsum(weights, dtype=np.float64)
    return int(min(np.searchsorted(sums, point, side="right"), possible[-1]))


def _row(value: Any) -> NDArray[np.float64]:
    array = as_array(value)
    if not array.ndim or not array.size or array.size != array.shape[-1]:
        raise BadValueError(f"expected one row with an entry for each token, not {array.shape}")
    return array.reshape(-1).astype(np.float64)


def multinomial_from_uniform(probabilities: Any, uniform: Any) -> Tensor:
    """For each row, the token that its number from [0, 1] falls on."""
    rows, points = as_array(probabilities), as_array(uniform)
    if rows.ndim != 2 or points.size != len(rows):
        raise BadValueError(
            f"expected a matrix and a number for each row, not {rows.shape} and {points.shape}"
        )
    return Tensor(np.array(list(map(_chosen, rows, points.flat)), np.int64).reshape(-1, 1))


def sample_top_p_from_prob(probabilities: Any, top_p: float, uniform: float) -> int:
    """Choose among the fewest of the likeliest tokens that together reach `top_p`."""
    row = _row(probabilities)
    order = np.argsort(-row, kind="stable")
    kept = row[order[: np.searchsorted(np.cumsum(row[order]), top_p) + 1]]
    return int(order[_chosen(kept, uniform * kept.sum())])


def sample_top_p_from_logits(logits: Any, temperature: float, top_p: float, uniform: float) -> int:
    row = _row(logits)
    if temperature <= 0:
        return int(row.argmax())
    weights = np.exp((row - row.max()) / temperature)
    return sample_top_p_from_prob(weights / weights.sum(), top_p, uniform)
