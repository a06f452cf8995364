"""Has Python's cycle collector wait longer while a compilation runs."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """A compilation makes millions of nodes and few cycles, so most collections find nothing.

    Where scopes nest, or overlap in threads, the first alone changes the threshold and restores it.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(usual)
