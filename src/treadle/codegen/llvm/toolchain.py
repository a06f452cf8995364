"""Drives LLVM. This imports nothing of Treadle's, so that a worker loads it quickly."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

Unit = tuple[Sequence[str], bool, bool]
"""A module, then those that are linked into it; and its `vectorizes` and `is_tidy`."""


def render(units: Sequence[Unit], form: str, level: int, triple: str, **machine: str) -> bytes:
    """Optimise each unit, and give them together as "ll", "s" or "o". Bad IR is a RuntimeError."""
    target = _target_machine(triple, level, **machine)
    context = llvm.create_context()
    whole, *others = (
        _optimised(unit, target, level, context) for unit in units or [([""], False, False)]
    )
    for module in others:
        whole.link_in(module)
    if form == "o":
        return bytes(target.emit_object(whole))
    return str(whole if form == "ll" else target.emit_assembly(whole)).encode()


@cache
def _target_machine(triple: str, level: int, **options: str) -> Any:
    """Its tables take as long to set up as a small kernel takes to compile."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(opt=level, **options)


def _optimised(unit: Unit, target: Any, level: int, context: Any) -> Any:
    sources, vectorizes, is_tidy = unit
    module, *imports = (llvm.parse_assembly(text, context) for text in sources)
    for part in module, *imports:
        part.verify()
        part.triple, part.data_layout = target.triple, str(target.target_data)
    _link_privately(module, imports)
    if level:
        # The schedule has decided what is unrolled. With no fast-math flags, the loop vectoriser
        # keeps the order of a sum of floats, and tests at run time what may overlap.
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        options.loop_unrolling = options.slp_vectorization = False
        options.loop_vectorization = options.loop_interleaving = vectorizes
        passes = llvm.create_pass_builder(target, options)
        (_few_passes() if is_tidy else passes.getModulePassManager()).run(module, passes)
    return module


def _few_passes() -> Any:
    """They take a quarter of the time of the standard pipeline."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    return passes


def _link_privately(module: Any, imports: Sequence[Any]) -> None:
    """Several kernels may import the same definitions, so each keeps its copy to itself."""
    imported: set[str] = set()
    for part in imports:
        imported.update(value.name for value in _definitions(part))
        module.link_in(part)
    for value in _definitions(module) if imported else ():
        if value.name in imported:
            value.linkage = "internal"


def _definitions(module: Any) -> list[Any]:
    return [v for v in (*module.functions, *module.global_variables) if not v.is_declaration]
