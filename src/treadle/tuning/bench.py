"""Has schedules timed by a worker process, and starts another when one of them ends it."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from treadle import tir
from treadle.analysis.nest import sizes_of
from treadle.errors import Error
from treadle.runtime.systems import system
from treadle.runtime.threads import num_threads
from treadle.target import Cpu, Gpu
from treadle.tuning.records import Record, Workload

Times = list[list[float]]
"""For each schedule, the seconds that a call took in each round."""
HUNG = 124
"""The status with which a worker ends itself when a schedule takes too long."""


class TrialError(Error):
    """A schedule could not be built, gave a wrong result, crashed or hung."""


def symbolic_sizes(kernel: tir.PrimFunc) -> list[tir.Var]:
    return [size for size in sizes_of(kernel) if size.dtype.is_int]


@dataclass(frozen=True)
class Subject:
    """A kernel, and the conditions under which to time it."""

    workload: Workload
    cpu: Cpu
    sizes: tuple[int, ...]
    """A value for each of its `symbolic_sizes`."""
    weights: tuple[int, ...] = ()
    """The positions of the parameters that are weights."""
    cold_bytes: int = 0
    """How much of other weights is read between one use of these and the next."""
    threads: int = field(default_factory=num_threads)
    gpu: Gpu | None = None

    @property
    def device(self) -> Cpu | Gpu:
        return self.gpu or self.cpu


@dataclass(frozen=True)
class Request:
    subject: Subject
    records: Sequence[Record]
    rounds: int


class Bench:
    """The worker is no `multiprocessing` child, which would run the user's script again."""

    command: Sequence[str] = sys.executable, "-P", "-m", "treadle.tuning.worker"

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None

    def race(self, subject: Subject, records: Sequence[Record], rounds: int) -> Times:
        """Time schedules in turns, once each has given the same result as the default."""
        worker = self._worker = self._worker or self._start()
        assert worker.stdin is not None
        assert worker.stdout is not None
        try:
            pickle.dump(Request(subject, records, rounds), worker.stdin)
            worker.stdin.flush()
            answer: Times | str = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = worker.wait()
            self.close()
            ending = signal.strsignal(-status) if status < 0 else f"status {status}"
            answer = "it hung" if status == HUNG else f"it crashed ({ending})"
        if isinstance(answer, str):
            raise TrialError(answer)
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            **system.own_process_group,  # Ctrl-C is for the search to handle
        )

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            with suppress(OSError), worker:
                worker.kill()
