"""Tells whoever is listening how far a compilation has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]
"""Takes the stage, how many of its steps are done, and how many it has."""

_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)


@contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(stage: str, done: int, total: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(stage, done, total)
