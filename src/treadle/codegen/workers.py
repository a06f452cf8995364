"""Worker processes, which call functions for a compilation. Only processes compile side by side.

A worker is a fresh interpreter, so the program's threads and its `__main__` are no concern.
"""

from __future__ import annotations

import gc
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any, TypeVar

R = TypeVar("R")

_MOST_WORKERS = 15
"""Each takes about 100 MB, and few models have the kernels to keep more of them busy."""
_COMPILER = "treadle.autoschedule.rules", "treadle.codegen.recipe"
"""What a pool's workers import while they wait for their first kernel."""

_current: ContextVar[WorkerPool | None] = ContextVar("worker_pool", default=None)


class WorkerDiedError(Exception):
    """Its text is what the worker said. An exception ends a worker, as LLVM's fatal errors do."""


class Worker:
    def __init__(self, process: subprocess.Popen[bytes], complaints: IO[bytes]) -> None:
        self._process, self._complaints = process, complaints

    def call(self, function: Callable[..., R], *args: Any) -> R:
        """What it logs is logged here."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        try:
            pickle.dump((function, args), requests)
            requests.flush()
            result, logged = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            status = self._process.wait()
            self._complaints.seek(0)
            said = self._complaints.read().decode(errors="replace").strip()
            raise WorkerDiedError(said or f"status {status}") from None
        for name, level, message in logged:
            logging.getLogger(name).log(level, "%s", message)
        return result  # type: ignore[no-any-return]


@contextmanager
def worker(*imports: str) -> Iterator[Worker]:
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile() as complaints,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *imports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env=os.environ | environment,
        ) as process,
    ):
        try:
            yield Worker(process, complaints)
        finally:
            process.kill()
            process.communicate()  # which closes a broken pipe without complaint


class WorkerPool:
    """Workers that threads share. Each call goes to one that is idle."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.size, self.owner = len(workers), os.getpid()
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for each in workers:
            self._idle.put(each)

    def call(self, function: Callable[..., R], *args: Any) -> R:
        taken = self._idle.get()
        try:
            return taken.call(function, *args)
        finally:
            self._idle.put(taken)


def worker_count() -> int:
    """One core is this process's own."""
    from treadle.runtime import host, threads  # which a lone worker does without

    return min(host.usable_cores() - 1, threads.num_threads() - 1, _MOST_WORKERS)


def current_pool() -> WorkerPool | None:
    """That of an enclosing `with`. A forked process must leave its parent's alone."""
    found = _current.get()
    return found if found is not None and found.owner == os.getpid() else None


@contextmanager
def worker_pool(is_worthwhile: bool = True) -> Iterator[WorkerPool]:
    """The current one, or a new one whose workers start in the background. It may be empty."""
    if (current := current_pool()) is not None or not is_worthwhile:
        yield current or WorkerPool([])
        return
    with ExitStack() as stack:
        workers = []
        with suppress(OSError):  # where no more processes can be had, fewer do the work
            for _ in range(worker_count()):
                workers.append(stack.enter_context(worker(*_COMPILER)))
        stack.callback(_current.reset, _current.set(started := WorkerPool(workers)))
        yield started


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.logged: list[tuple[str, int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.logged.append((record.name, record.levelno, record.getMessage()))


def _serve(imports: Sequence[str]) -> None:
    gc.set_threshold(100_000)  # a compilation makes few cycles
    for name in imports:
        import_module(name)
    gc.freeze()
    log = logging.getLogger("treadle")
    log.setLevel(logging.INFO)
    log.addHandler(collector := _Collector())
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, args = pickle.load(sys.stdin.buffer)
        collector.logged.clear()
        pickle.dump((function(*args), collector.logged), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    try:
        _serve(sys.argv[1:])
    except RuntimeError as error:  # which is how llvmlite refuses some IR
        sys.exit(str(error))
