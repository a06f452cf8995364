"""A checksum of an array that is as fast as reading it, which none of `hashlib`'s is."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import relax, tir
from treadle.driver.model import compile
from treadle.relax import op
from treadle.runtime.model import ENTRY, Model

_WORDS = 1 << 14
"""In one page of the array."""


def checksum(array: NDArray[Any]) -> bytes:
    """It misses a change only by a chance of about 2⁻³¹, and never one of a single element."""
    data = array.ravel("K").view(np.uint8)
    whole = len(data) - len(data) % (4 * _WORDS)
    pages = data[:whole].view(np.int32).reshape(-1, _WORDS)
    return (_page_sums()(pages).tobytes() if whole else b"") + data[whole:].tobytes()


@cache
def _page_sums() -> Model:
    """Each page's dot product with a random vector, in 64 bits."""
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, _WORDS, np.int32) | 1
    pages = relax.Var("pages", relax.TensorStructInfo([tir.Var("n", "int64"), _WORDS], "int32"))
    blocks = relax.BlockBuilder()
    with blocks.function(ENTRY, [pages]):
        terms = op.multiply(op.astype(pages, "int64"), relax.const(keys.astype(np.int64)))
        blocks.emit_func_output(op.sum(terms, 1))
    return compile(blocks.get(), cache=False)
