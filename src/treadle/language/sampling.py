"""Chooses the next token from the logits, in a few passes over the vocabulary and with no sort."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import Error
from treadle.language.sequences import Logits
from treadle.language.settings import Settings

_BLOCK, _STRIDE = 512, 32
_FAINTEST = -80.0
"""The logarithm of the least weight, below which float32 would soon be subnormal, and slow."""


class Sampler:
    """Each prompt has its own, so that its draws do not depend on any other's."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._random = settings, Random(settings.seed)

    def choose(self, logits: Logits, earlier: Sequence[int]) -> int:
        """The steps are in transformers' order: penalty, temperature, top-k, top-p and min-p."""
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1:
            logits, seen = logits.copy(), np.array(earlier)
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
        best = int(logits.argmax())  # which is a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise Error(f"the logits after {len(earlier)} tokens hold {logits[best]}")
        if not settings.do_sample:
            return best
        if not 0 < settings.top_k < len(logits):
            return self._sample(logits - logits[best])
        kept = _top(logits, settings.top_k)
        return int(kept[self._sample(logits[kept] - logits[best])])

    def _sample(self, scores: Logits) -> int:
        """The best score is 0. Top-p is by rejection.

        A token is in the nucleus if the likelier ones weigh less than `top_p`. If the one drawn is
        not, then only those can be, and the next draw is among them.
        """
        settings = self._settings
        with np.errstate(over="ignore"):
            scores *= np.clip(1 / settings.temperature, 1e-30, 1e30).astype(np.float32)
        weights = np.exp(np.maximum(scores, _FAINTEST, out=scores), out=scores)
        nucleus = settings.top_p * weights.sum() if settings.top_p < 1 else None
        if settings.min_p:
            weights *= weights >= settings.min_p
        while True:
            token = self._draw(weights)
            if nucleus is None or weights[token] == 1:
                return token
            weights *= weights > weights[token]
            if weights.sum() < nucleus:
                return token

    def _draw(self, weights: Logits) -> int:
        """First a block and then a token in it, since a running sum of them all is slow."""
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = self._pick(blocks) * _BLOCK
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: NDArray[Any]) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted((1 - self._random.random()) * totals[-1]))


def _top(logits: Logits, count: int) -> NDArray[np.intp]:
    """The best tokens, with any that tie. The best of a sample first rule out nearly all others."""

    def least_of_best(values: Logits) -> Any:
        return np.partition(values, -count)[-count] if len(values) > count else -np.inf

    near = np.flatnonzero(logits >= least_of_best(logits[::_STRIDE]))
    return near.compress(logits[near] >= least_of_best(logits[near]))
