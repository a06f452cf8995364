"""Tells whoever is listening how far a compilation has come, and shows that on a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

Listener = Callable[[str, int, int], None]
"""Takes the stage, how many of its steps are done, and how many it has."""

_PATIENCE_SECONDS = 2.0

_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)
_terminal = threading.Lock()
"""Of compilations that run at once, one has the bar."""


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


@contextmanager
def progress_bar(is_lazy: bool = False) -> Iterator[None]:
    """Shows the reports, if there is a terminal and nobody else is listening.

    A lazy bar appears only once the work has taken a while.
    """
    bars: list[Any] = []
    due = time.monotonic() + _PATIENCE_SECONDS * is_lazy

    def update(stage: str, done: int, total: int | None) -> None:
        if not bars and time.monotonic() >= due and _terminal.acquire(blocking=False):
            stack.callback(_terminal.release)
            bars.append(stack.enter_context(_bar()))
        for bar in bars:
            bar.update(*bar.task_ids, description=stage, completed=done, total=total)

    with ExitStack() as stack:
        if _listener.get() is None and sys.stderr is not None and sys.stderr.isatty():
            stack.enter_context(reporting(update))
            update("Starting", 0, None)
        yield


def _bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "{task.description:<16}", BarColumn(), TimeElapsedColumn()
    # What the program prints meanwhile must still go to its own standard output.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("Starting", total=None)
    return bar
