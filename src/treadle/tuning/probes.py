"""A build of a model that reads the clock around each kernel call, in its own native code.

Kernels are timed where they run: with the caches, the threads and the data that the kernel before
left them. A kernel may have a rival, which a switch puts in its place from one run to the next.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle import tir
from treadle.backend import link
from treadle.backend.assembly import KernelCall
from treadle.dtype import HANDLE, INT32, INT64
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.ir.span import source_names
from treadle.runtime.model import Model
from treadle.runtime.systems import system
from treadle.runtime.tensor import address
from treadle.target import Cpu
from treadle.tir import PrimExpr, PrimFunc, Stmt, builtin

Feed = Mapping[str, Any]
"""A model's inputs, by name."""
Sizes = Mapping[tir.Var, int]

_LOG_WORDS = 1 << 22
"""Pages of the log that no run reaches are never given memory."""
_SITE, _START, _END, _SIZES = 0, 1, 3, 5
"""An entry of the log: the call's number, two readings of the clock, and the call's sizes."""
_SPARE_WORDS = 1 << 10
"""Past the end of the log, where entries go once it is full."""


@dataclass(frozen=True)
class Event:
    """One call of a kernel. Times are in seconds, and `start` is from the start of the run."""

    site: KernelCall
    sizes: Sizes
    start: float
    seconds: float

    @property
    def nodes(self) -> list[str]:
        return source_names(self.site.span)


@dataclass(frozen=True)
class Run:
    seconds: float
    events: list[Event]

    def seconds_in(self, kernels: Collection[str]) -> float:
        return sum(event.seconds for event in self.events if event.site.name in kernels)


class Probed:
    """The code holds the addresses of this object's arrays, so one thread may run it at a time."""

    def __init__(
        self,
        scheduled: IRModule,
        cpu: Cpu,
        rivals: Mapping[str, PrimFunc] | None = None,
        report: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.scheduled = scheduled
        self._rivals = list(rivals or ())
        self._switches = np.zeros(len(self._rivals), np.int64)
        self._cursor = np.zeros(1, np.int64)
        self._log = np.zeros(_LOG_WORDS + _SPARE_WORDS, np.int64)
        self._sites: list[KernelCall] = []
        mod = scheduled.clone()
        for name, rival in (rivals or {}).items():
            mod[_rival_of(name)] = rival.without_attr("global_symbol")
        start = time.monotonic()
        self.model = Model(link(mod, cpu, report, self._timed))
        self.link_seconds = time.monotonic() - start

    def outputs(self, feed: Feed, replaced: Collection[str] = ()) -> list[Any]:
        """What the model gives, with the rivals of the `replaced` kernels."""
        self._switches[:] = [name in replaced for name in self._rivals]
        self._cursor[0] = 0
        self.model.state.reset()
        return list(self.model.run(feed).values())

    def run(self, feed: Feed, replaced: Collection[str] = ()) -> Run:
        start = time.perf_counter_ns()
        self.outputs(feed, replaced)
        seconds = (time.perf_counter_ns() - start) / 1e9
        if self._cursor[0] > _LOG_WORDS:
            raise UnsupportedError("one run of this model calls too many kernels to time each")
        return Run(seconds, list(self._events(start)))

    def _events(self, origin: int) -> Iterator[Event]:
        words, at, tick = self._log[: self._cursor[0]].tolist(), 0, system.clock.tick
        while at < len(words):
            site = self._sites[words[at + _SITE]]
            start, end = (words[at + k] * tick + words[at + k + 1] for k in (_START, _END))
            names = _whole_sizes(site)
            sizes = dict(zip(names, words[at + _SIZES : at + _SIZES + len(names)], strict=True))
            yield Event(site, sizes, (start - origin) / 1e9, max(end - start, 1) / 1e9)
            at += _SIZES + len(names)

    def _timed(self, site: KernelCall) -> Stmt:
        arrays = self._switches, self._cursor, self._log
        switches, cursor, log = tables = [
            tir.decl_buffer([tir.index(array.size)], INT64, "probe") for array in arrays
        ]
        first, at = tir.index(0), tir.Var("entry", INT64)
        sizes = [site.sizes[size].astype(INT64) for size in _whole_sizes(site)]

        def write(place: int, word: PrimExpr) -> Stmt:
            return tir.BufferStore(log, word, [at + place])

        def read_clock(place: int) -> Stmt:
            arguments = [tir.const(x, INT32) for x in system.clock.arguments]
            into = builtin.address_of(log[at + place])
            return tir.Evaluate(builtin.call_extern(INT32, system.clock.function, *arguments, into))

        call = site.statement()
        if site.name in self._rivals:
            is_replaced = tir.NE(switches[tir.index(self._rivals.index(site.name))], first)
            rival = replace(site, name=_rival_of(site.name))
            call = tir.IfThenElse(is_replaced, rival.statement(), call)
        steps = [
            tir.BufferStore(cursor, cursor[first] + (_SIZES + len(sizes)), [first]),
            write(_SITE, tir.index(len(self._sites))),
            *(write(place, size) for place, size in enumerate(sizes, _SIZES)),
            read_clock(_START),
            call,
            read_clock(_END),
        ]
        self._sites.append(site)
        body = tir.LetStmt(at, tir.Min(cursor[first], tir.index(_LOG_WORDS)), tir.sequence(steps))
        for table, array in zip(tables, arrays, strict=True):
            body = tir.LetStmt(
                table.data, builtin.reinterpret(HANDLE, tir.index(address(array))), body
            )
        return body


def _rival_of(kernel: str) -> str:
    return f"{kernel}.rival"


def _whole_sizes(site: KernelCall) -> list[tir.Var]:
    return [size for size in site.sizes if size.dtype.is_int]
