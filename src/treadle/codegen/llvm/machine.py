"""From LLVM IR to an object file, or to text for a person to read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from treadle.codegen.background import Background
from treadle.codegen.llvm import toolchain
from treadle.codegen.llvm.builder import Unit
from treadle.codegen.llvm.workers import (
    WorkerDiedError,
    current_pool,
    worker,
    worker_count,
    worker_pool,
)
from treadle.errors import BadValueError, InternalError, UnsupportedError
from treadle.ir.transform import PassContext
from treadle.runtime.native import uninterrupted
from treadle.runtime.systems.triples import object_format
from treadle.target import Cpu

_LINES_FOR_A_WORKER = 4000
"""LLVM takes about as long over this much IR as workers take to start."""
_LINES_FOR_A_UNIT = 100
"""And as long over this much as it takes to set up for a unit."""


@uninterrupted()
def compile_ir(unit: Unit, cpu: Cpu, level: int | None = None) -> bytes:
    job = _job([unit], cpu, _level() if level is None else level, "o")
    if unit.is_foreign:
        return _in_child(job, cpu)
    try:
        return toolchain.render(**job)
    except RuntimeError as error:
        raise InternalError(f"Treadle generated invalid LLVM IR: {error}") from None


def compile_all(units: Iterable[Unit], cpu: Cpu, count: int = 0) -> Iterator[bytes]:
    """`compile_ir` of each. Once the job looks large, workers compile while more are made.

    `count`, if it is known, says how many units will come, so that the first can show that.
    """
    if count > 1 and current_pool():
        yield from _in_workers(units, cpu)
        return
    waiting, lines = iter(units), 0
    for seen, unit in enumerate(waiting, 1):
        lines += _LINES_FOR_A_UNIT + unit.text.count("\n")
        if lines * max(count / seen, 1) > _LINES_FOR_A_WORKER and worker_count():
            yield from _in_workers(chain([unit], waiting), cpu)
        else:
            yield compile_ir(unit, cpu)


def _in_workers(units: Iterable[Unit], cpu: Cpu) -> list[bytes]:
    level = _level()

    def compile_one(unit: Unit) -> bytes:
        try:
            return workers.render(_job([unit], cpu, level, "o"))
        except WorkerDiedError:
            return compile_ir(unit, cpu, level)  # which says what is wrong with the unit

    with worker_pool() as workers, Background(workers.size) as threads:
        objects = [threads.submit(compile_one, unit) for unit in units]
        return [future.result() for future in objects]


def renderer(units: Sequence[Unit], cpu: Cpu) -> Callable[[str], bytes]:
    """A function that shows units together, optimised as `compile_ir` would optimise them now."""
    return partial(_rendered, units, cpu, _level())


@uninterrupted()
def _rendered(units: Sequence[Unit], cpu: Cpu, level: int, form: str) -> bytes:
    if form not in ("ll", "s", "asm", "o"):
        raise BadValueError(f"the forms of code are 'll', 's', 'asm' and 'o', not {form!r}")
    return toolchain.render(**_job(units, cpu, level, form))


def _level() -> int:
    """`PassContext(opt_level=0)` asks for a quick compilation; any other for fast code."""
    return 2 if PassContext.current().opt_level else 0


def _job(units: Sequence[Unit], cpu: Cpu, level: int, form: str) -> dict[str, Any]:
    # The features alone say which instructions may be used; each function names a CPU to tune for.
    return {
        "units": [([unit.text, *unit.imports], unit.vectorizes) for unit in units],
        "form": form,
        "level": level,
        **object_format(cpu.triple),
        "cpu": "x86-64" if cpu.is_x86 else "generic",
        "features": ",".join(f"+{feature}" for feature in sorted(cpu.features)),
    }


def _in_child(job: dict[str, Any], cpu: Cpu) -> bytes:
    """LLVM ends the process when it has no instruction for an intrinsic, so it gets its own."""
    try:
        with worker() as child:
            return child.render(job)
    except WorkerDiedError as said:
        raise UnsupportedError(
            f"LLVM refuses an intrinsic or an imported module. Check its name and types, and that "
            f"the target ({cpu.triple}, {cpu.name}) has the instructions.\n{said}"
        ) from None
