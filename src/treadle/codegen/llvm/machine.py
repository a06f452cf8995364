"""From LLVM IR to an object file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import llvmlite.binding as llvm

from treadle.errors import BadValueError, InternalError
from treadle.ir.transform import PassContext
from treadle.target import Cpu


def _machine(cpu: Cpu, level: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The features alone say which instructions may be used; each function names a CPU to tune for.
    baseline = "x86-64" if cpu.is_x86 else "generic"
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu=baseline,
        features=",".join(f"+{feature}" for feature in sorted(cpu.features)),
        opt=level,
        reloc="pic",
        codemodel="small",
    )


def _optimised(text: str, machine: Any, level: int, context: Any) -> Any:
    try:
        module = llvm.parse_assembly(text, context)
        module.verify()
    except RuntimeError as error:
        raise InternalError(f"Treadle generated invalid LLVM IR: {error}") from None
    module.data_layout = str(machine.target_data)
    if level:
        # The schedule has already decided what is unrolled and vectorised.
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
    return module


def _level(given: int | None) -> int:
    """`PassContext(opt_level=0)` asks for a quick compilation; any other for fast code."""
    return given if given is not None else 2 if PassContext.current().opt_level else 0


def compile_ir(text: str, cpu: Cpu, level: int | None = None) -> bytes:
    level = _level(level)
    machine = _machine(cpu, level)
    return bytes(machine.emit_object(_optimised(text, machine, level, llvm.create_context())))


def renderer(texts: Sequence[str], cpu: Cpu) -> Callable[[str], bytes]:
    """A function that shows modules together, optimised as `compile_ir` would optimise them now."""
    return partial(_rendered, texts, cpu, _level(None))


def _rendered(texts: Sequence[str], cpu: Cpu, level: int, form: str) -> bytes:
    if form not in ("ll", "s", "asm", "o"):
        raise BadValueError(f"the forms of code are 'll', 's', 'asm' and 'o', not {form!r}")
    machine, context = _machine(cpu, level), llvm.create_context()
    whole, *others = (_optimised(text, machine, level, context) for text in texts or [""])
    for module in others:
        whole.link_in(module)
    if form == "o":
        return bytes(machine.emit_object(whole))
    return str(whole if form == "ll" else machine.emit_assembly(whole)).encode()
