"""Rotary position embedding: how far each pair of a head's features turns at a position.

The kinds of scaling have the names, parameters and formulas of transformers' `rope_scaling`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import BadValueError, UnsupportedError

Floats = NDArray[np.float64]
_KINDS = "default", "linear", "llama3", "yarn", "longrope", "gptj", "llama4"
_INTERLEAVED = "gptj", "llama4"
"""These pair neighbouring features. The others pair the two halves."""
_ORIGINAL = "original_max_position_embeddings"


class Rotary:
    """Turns the first `width` of `depth` features. With `a` as `position * frequencies[f]`,

    y[f] = gain * (x[f] * cos(a) + x[partners[f]] * sin(a))

    A feature that is its own partner stays as it is. A sequence of more than `short_length` tokens
    takes the `long_frequencies`.
    """

    def __init__(
        self, depth: int, width: int, theta: float, scale: float, scaling: Mapping[str, Any]
    ) -> None:
        if width % 2 or not 0 <= width <= depth:
            raise BadValueError(f"rotary_dim must be even and at most {depth}, not {width}")
        if width and not theta > 1:
            raise BadValueError(f"rope_theta must be above 1, not {theta}")
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        if kind not in _KINDS:
            raise UnsupportedError(f"there is no rope_type {kind!r}; there are {', '.join(_KINDS)}")
        pairs = np.arange(width).reshape(-1, 2)
        self._is_interleaved = kind in _INTERLEAVED
        self._firsts, self._seconds = pairs.T if self._is_interleaved else pairs.reshape(2, -1)
        self.partners = np.arange(depth, dtype=np.int64)
        self.partners[self._firsts], self.partners[self._seconds] = self._seconds, self._firsts
        self.gain, self.short_length = 1.0, None
        short = long = float(theta) ** (-pairs[:, 0] / max(width, 1))
        try:
            if kind == "linear":
                short = long = short / _positive(scaling, "factor")
            elif kind in ("llama3", "llama4"):
                short = long = _llama3(short, scaling)
            elif kind == "yarn":
                short = long = _yarn(short, theta, scaling)
                self.gain = scaling.get("attention_factor") or _yarn_gain(scaling)
            elif kind == "longrope":
                short, long = (_divided(short, scaling[x]) for x in ("short_factor", "long_factor"))
                self.gain = scaling.get("attention_factor") or _longrope_gain(scaling)
                self.short_length = scaling[_ORIGINAL]
        except KeyError as error:
            raise BadValueError(f"the rope_type {kind!r} needs {error} in rope_scaling") from None
        self.frequencies, self.long_frequencies = (self._signed(x * scale) for x in (short, long))

    def plain(self, theta: float) -> Rotary:
        """One that pairs the same features, with this base and no scaling."""
        scaling = {"rope_type": "gptj"} if self._is_interleaved else {}
        return Rotary(len(self.partners), 2 * len(self._firsts), theta, 1, scaling)

    def _signed(self, of_pairs: Floats) -> Floats:
        frequencies = np.zeros(len(self.partners))
        frequencies[self._firsts], frequencies[self._seconds] = -of_pairs, of_pairs
        return frequencies

    def turns(self, start: int, end: int) -> NDArray[np.float32]:
        """For the last positions of a sequence, (position, cosine or sine, feature)."""
        is_long = self.short_length is not None and end > self.short_length
        frequencies = self.long_frequencies if is_long else self.frequencies
        angles = np.arange(start, end)[:, None] * frequencies
        return np.asarray(self.gain * np.stack([np.cos(angles), np.sin(angles)], 1), np.float32)


def _positive(scaling: Mapping[str, Any], name: str) -> float:
    if not (isinstance(value := scaling[name], int | float) and value > 0):
        raise BadValueError(f"{name!r} of rope_scaling must be a positive number, not {value!r}")
    return value


def _blended(frequencies: Floats, share: Floats, scaling: Mapping[str, Any]) -> Floats:
    """Slow each frequency by the factor, for its share."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / _positive(scaling, "factor"))


def _llama3(frequencies: Floats, scaling: Mapping[str, Any]) -> Floats:
    few, many = (_positive(scaling, f"{end}_freq_factor") for end in ("low", "high"))
    circles = frequencies * _positive(scaling, _ORIGINAL) / math.tau
    share = (many - circles) / (many - few) if many > few else np.where(circles < few, 1.0, 0.0)
    return _blended(frequencies, share, scaling)


def _yarn(frequencies: Floats, theta: float, scaling: Mapping[str, Any]) -> Floats:
    def pair(circles: float) -> float:
        """The one that turns so many times in the original context."""
        ratio = _positive(scaling, _ORIGINAL) / (circles * math.tau)
        return len(frequencies) * math.log(ratio, theta)

    first, last = pair(scaling.get("beta_fast") or 32), pair(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    share = (np.arange(len(frequencies)) - first) / (last - first or 0.001)
    return _blended(frequencies, share, scaling)


def _yarn_gain(scaling: Mapping[str, Any]) -> float:
    step = 0.1 * math.log(max(scaling["factor"], 1))
    above, below = scaling.get("mscale"), scaling.get("mscale_all_dim")
    return (1 + step * above) / (1 + step * below) if above and below else 1 + step


def _divided(frequencies: Floats, factors: Any) -> Floats:
    divisors = np.asarray(factors, np.float64)
    if divisors.shape != frequencies.shape or not (divisors > 0).all():
        raise BadValueError(
            f"longrope needs a positive factor for each of {len(frequencies)} pairs of features, "
            f"not {divisors.tolist()}"
        )
    return frequencies / divisors


def _longrope_gain(scaling: Mapping[str, Any]) -> float:
    original = _positive(scaling, _ORIGINAL)
    factor = scaling.get("factor") or _positive(scaling, "max_position_embeddings") / original
    return math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
