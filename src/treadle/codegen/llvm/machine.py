"""From LLVM IR to an object file, or to text for a person to read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle.codegen.llvm import toolchain
from treadle.codegen.llvm.builder import Unit
from treadle.codegen.workers import (
    WorkerDiedError,
    worker,
)
from treadle.errors import BadValueError, InternalError, UnsupportedError
from treadle.ir.transform import PassContext
from treadle.runtime import store
from treadle.runtime.native import uninterrupted
from treadle.runtime.systems.triples import object_format
from treadle.target import Cpu


@uninterrupted()
def compile_ir(unit: Unit, cpu: Cpu, level: int | None = None) -> bytes:
    job = _job([unit], cpu, _level() if level is None else level, "o")
    if unit.is_foreign:
        return _in_child(job, cpu)
    try:
        return toolchain.render(**job)
    except RuntimeError as error:
        raise InternalError(f"Treadle generated invalid LLVM IR: {error}") from None


def compile_cached(unit: Unit, cpu: Cpu, level: int) -> bytes:
    """For what is no kernel. Where the cache has the kernels, it has this too, under its text."""
    key = "unit", unit, cpu.identity, level
    if not store.keeps_kernels():
        return compile_ir(unit, cpu, level)
    if (code := store.recall(*key)) is None:
        store.keep(code := compile_ir(unit, cpu, level), *key)
    return code


@uninterrupted()
def rendered(units: Sequence[Unit], cpu: Cpu, form: str) -> bytes:
    """Some units together, optimised as `compile_ir` would optimise them."""
    if form not in ("ll", "s", "asm", "o"):
        raise BadValueError(f"the forms of code are 'll', 's', 'asm' and 'o', not {form!r}")
    return toolchain.render(**_job(units, cpu, _level(), form))


def _level() -> int:
    """`PassContext(opt_level=0)` asks for a quick compilation; any other for fast code."""
    return 2 if PassContext.current().opt_level else 0


def _job(units: Sequence[Unit], cpu: Cpu, level: int, form: str) -> dict[str, Any]:
    # The features alone say which instructions may be used; each function names a CPU to tune for.
    return {
        "units": [([unit.text, *unit.imports], unit.vectorizes, unit.is_tidy) for unit in units],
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
            return child.call(partial(toolchain.render, **job))
    except WorkerDiedError as said:
        raise UnsupportedError(
            f"LLVM refuses an intrinsic or an imported module. Check its name and types, and that "
            f"the target ({cpu.triple}, {cpu.name}) has the instructions.\n{said}"
        ) from None
