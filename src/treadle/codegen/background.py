"""Threads for the parts of a compilation that wait for a process, or run without Python's lock.

`ThreadPoolExecutor` would refuse to work in a program whose main thread has returned.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self, TypeVar

R = TypeVar("R")


class Background:
    """Leaving its `with` drops the calls that have not begun, and waits for those that have."""

    def __init__(self, count: int) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        # If Ctrl-C cuts the `with` short, these must not keep the program alive.
        self._threads = [Thread(target=self._serve, daemon=True) for _ in range(count)]
        self._is_open = True

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join()

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        future: Future[R] = Future()
        self._calls.put((future, lambda: function(*args)))
        return future

    def _serve(self) -> None:
        while (waiting := self._calls.get()) is not None and self._is_open:
            future, call = waiting
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
