"""Checks for tests of schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import script, tir
from treadle.analysis.nest import sizes_of
from treadle.errors import BadValueError, CheckError
from treadle.ir.module import IRModule
from treadle.ir.structural import assert_structural_equal
from treadle.schedule import Schedule, Trace


def assert_structural_equal_ignore_global_symbol(
    func1: tir.PrimFunc, func2: tir.PrimFunc, *args: Any, **kwargs: Any
) -> None:
    lhs, rhs = (func.without_attr("global_symbol") for func in (func1, func2))
    assert_structural_equal(lhs, rhs, *args, **kwargs)


def verify_trace_roundtrip(
    sch: Schedule,
    mod: tir.PrimFunc | IRModule,
    *,
    debug_mask: str | int = "all",
    text_format: str | Sequence[str] = ("python", "json"),
) -> Schedule:
    """Replay a schedule's trace on `mod` from its text, and check that the result is the same."""
    replayed = sch
    for form in [text_format] if isinstance(text_format, str) else text_format:
        replayed = Schedule(mod, debug_mask=debug_mask)
        if form == "json":
            Trace.apply_json_to_schedule(sch.trace.save_json(), replayed)
        elif form == "python":
            sizes = {var.name: var for var in _sizes(replayed)}
            exec("\n".join(sch.trace.as_python()), {**sizes, "sch": replayed, "T": script.tir})
        else:
            raise BadValueError(f'a trace is written as "python" or "json", not {form!r}')
        assert_structural_equal(replayed.mod, sch.mod)
        if replayed.trace.as_python() != sch.trace.as_python():
            raise CheckError(
                f"replayed from {form}, the trace is\n{replayed.trace}\nnot\n{sch.trace}"
            )
    return replayed


def _sizes(sch: Schedule) -> list[tir.Var]:
    funcs = (func for func in sch.mod.functions.values() if isinstance(func, tir.PrimFunc))
    return [var for func in funcs for var in sizes_of(func)]
