"""The process that builds, checks and times candidates, so that one of them can end only it.

It reads pickled requests on its standard input, and answers each with times or a message.
"""

from __future__ import annotations

import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import numpy as np

from treadle import tir
from treadle.arith.evaluation import evaluate
from treadle.backend import link
from treadle.errors import BadValueError, Error
from treadle.ir.module import IRModule
from treadle.runtime.device import Device, sync_all
from treadle.runtime.executable import Executable
from treadle.runtime.systems import system
from treadle.runtime.tensor import Tensor, tensor
from treadle.runtime.threads import set_num_threads
from treadle.tuning.bench import HUNG, Request, Subject, Times, symbolic_sizes
from treadle.tuning.comparison import agree
from treadle.tuning.records import Record

_SAMPLE_SECONDS = 1e-3
"""A shorter call is repeated until it fills this."""
_MOST_COPIES, _MOST_COLD_BYTES = 256, 1 << 27
_DEFAULT_SECONDS = 600
"""How long the default schedule may take to build and run."""
_GRACE_SECONDS, _SLOWDOWN = 3, 15
"""A candidate hangs if it takes this much longer than that many times the default."""


class _Watchdog(threading.Thread):
    """Ends the process when its time is up, even inside native code, which releases the GIL."""

    _deadline = math.inf

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def run(self) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(0.25)
        os._exit(HUNG)


_watchdog = _Watchdog(daemon=True)


class _Rig:
    """Operands for one kernel, what its default schedule makes of them, and its candidates."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._gpu = Device(subject.gpu.kind) if subject.gpu else None
        set_num_threads(subject.threads)
        _watchdog.allow(_DEFAULT_SECONDS)
        start, default = time.monotonic(), Record(subject.workload)
        executable = self._built(default)
        # Signs exercise more of a kernel, but would leave nothing to compare after a logarithm.
        for least in (-1.0, 0.0):
            self._operands = list(_operands(subject, least))
            self._expected = self._results(executable)
            if all(np.isfinite(result).all() for result in self._expected):
                break
        self._patience = _GRACE_SECONDS + _SLOWDOWN * (time.monotonic() - start)
        self._checked = {(subject.workload, default.key): executable.function("main")}
        self._arguments = cycle(self._copies())

    def race(self, records: Sequence[Record], rounds: int) -> Times:
        functions = list(map(self._function, records))
        calls = math.ceil(_SAMPLE_SECONDS / min(self._time(f, 1) for f in functions * 2))
        times: Times = [[] for _ in functions]
        for turn in range(rounds):
            for k in np.roll(range(len(functions)), turn):  # each is first as often as the others
                times[k].append(self._time(functions[k], calls))
        return times

    def _function(self, record: Record) -> Callable[..., Any]:
        if (key := (record.workload, record.key)) not in self._checked:
            _watchdog.allow(self._patience)
            executable = self._built(record)
            if not agree(self._results(executable), self._expected):
                raise BadValueError("its result differs from the default schedule's")
            self._checked[key] = executable.function("main")
        return self._checked[key]

    def _built(self, record: Record) -> Executable:
        subject = self.subject
        kernel = record.scheduled(subject.device).with_attr("global_symbol", "main")
        return link(IRModule({"main": kernel}), subject.cpu, gpu=subject.gpu)

    def _results(self, executable: Executable) -> list[np.ndarray]:
        """Outputs start as the same noise each time, so an element that is left out shows."""
        operands = list(map(self._copy, self._operands))
        executable.function("main")(operands)
        written = (operands[k] for k in executable.stretches[0].written)
        return [x.numpy() if isinstance(x, Tensor) else x for x in written]

    def _copy(self, operand: Any) -> Any:
        """Aligned, and where the kernel runs."""
        if not isinstance(operand, np.ndarray):
            return operand
        copy = tensor(operand, self._gpu)
        return copy if self._gpu else copy.array

    def _copies(self) -> list[list[Any]]:
        """Sets of arguments to use in turn, so that weights are as cold as in the model."""
        weights = self.subject.weights
        size = sum(self._operands[k].nbytes for k in weights)
        count = min(self.subject.cold_bytes, _MOST_COLD_BYTES) // size if size else 1
        shared = [x if k in weights else self._copy(x) for k, x in enumerate(self._operands)]
        return [
            [self._copy(x) if k in weights else x for k, x in enumerate(shared)]
            for _ in range(min(max(count, 1), _MOST_COPIES))
        ]

    def _time(self, function: Callable[..., Any], calls: int) -> float:
        _watchdog.allow(self._patience)
        start = time.perf_counter()
        for arguments in islice(self._arguments, calls):
            function(arguments)
        sync_all()
        return (time.perf_counter() - start) / calls


def _operands(subject: Subject, least: float) -> Iterator[Any]:
    """Floats from `least` to 1. Integers are 0 or 1, which are valid as indices and as masks."""
    kernel, random = subject.workload.kernel, np.random.default_rng(0)
    sizes = dict(zip(symbolic_sizes(kernel), subject.sizes, strict=True))
    for param in kernel.params:
        if (buffer := kernel.buffer_map.get(param)) is None:
            yield sizes.get(param, 1.0)
            continue
        lanes = [tir.index(buffer.dtype.lanes)] * (buffer.dtype.lanes > 1)
        shape = [int(evaluate(extent, sizes)) for extent in (*buffer.shape, *lanes)]
        noise = random.random(shape, np.float32)
        values = least + (1 - least) * noise if buffer.dtype.is_float else noise < 0.5
        yield np.asarray(values).astype(buffer.dtype.scalar.numpy)


def main() -> None:
    system.silence_crashes()
    _watchdog.start()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel may print
    rig = None
    with suppress(EOFError, OSError):  # the search has ended
        while True:
            request: Request = pickle.load(sys.stdin.buffer)
            answer: Times | str
            try:
                if rig is None or rig.subject != request.subject:
                    rig = None  # its operands go before the next are made
                    rig = _Rig(request.subject)
                answer = rig.race(request.records, request.rounds)
            except (Error, MemoryError) as error:
                answer = str(error)
            _watchdog.allow(math.inf)
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    main()
