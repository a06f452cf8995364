"""From a module, or a lone function, to an executable. Every way of compiling comes here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle.autoschedule import ApplyDefaultSchedules
from treadle.backend import link
from treadle.codegen.workers import worker_pool
from treadle.distributed.predicates import require_lowered
from treadle.driver.admission import check_limits
from treadle.driver.garbage import rare_collections
from treadle.driver.pipeline import build_passes
from treadle.errors import BadTypeError
from treadle.ir.expr import BaseFunc
from treadle.ir.module import IRModule
from treadle.ir.transform import Pass, PassContext, Sequential
from treadle.relax.expr import Function
from treadle.runtime.executable import Executable
from treadle.runtime.progress import progress_bar, report
from treadle.target import Cpu, Gpu, Target

_BINDINGS_FOR_WORKERS = 100
"""A graph of this size is all but sure to need workers."""


def as_module(program: IRModule | BaseFunc) -> IRModule:
    if isinstance(program, BaseFunc):  # a function that is compiled alone is there to be called
        name = program.attrs.get("global_symbol", "main")
        return IRModule({name: program.with_attr("global_symbol", name)})
    if not isinstance(program, IRModule):
        raise BadTypeError(f"expected an IRModule or a function, not {type(program).__name__}")
    return program


@rare_collections()
@progress_bar(is_lazy=True)
def build(
    program: IRModule | BaseFunc,
    target: Any = None,
    pipeline: Pass | str | None = "default",
    kernel_passes: Sequence[Pass] = (),
) -> Executable:
    """Optimise and compile for `target`: by default the current one, a function's, or the host.

    `kernel_passes` see the kernels once those are scheduled, and before they are lowered.
    """
    mod = as_module(program)
    if pipeline == "default":
        require_lowered(mod)
    declared = (f.attrs["target"] for f in mod.functions.values() if "target" in f.attrs)
    chosen = Target(target or Target.current() or next(declared, "cpu"))
    cpu, gpu = Cpu.of(chosen), Gpu.of(chosen)
    *early, _ = passes = build_passes(chosen, pipeline)
    progress = partial(report, "Generating code")
    with worker_pool(_is_large(mod)):  # which starts up while the passes run
        if kernel_passes or PassContext.current().instruments:  # these see all kernels scheduled
            return link(optimised(mod, chosen, [*passes, *kernel_passes]), cpu, progress, gpu=gpu)
        mod = optimised(mod, chosen, early)
        return link(mod, cpu, progress, gpu=gpu, scheduler=ApplyDefaultSchedules)


def _is_large(mod: IRModule) -> bool:
    graphs = (func for func in mod.functions.values() if isinstance(func, Function))
    return sum(len(func.body.bindings) for func in graphs) >= _BINDINGS_FOR_WORKERS


def optimised(
    mod: IRModule,
    target: Target,
    passes: Sequence[Pass],
    watch: Callable[[IRModule], None] = lambda mod: None,
) -> IRModule:
    """`watch` sees the module after each pass."""
    check_limits(mod)
    for done, step in enumerate(passes):
        report("Optimising", done, len(passes))
        with target:
            mod = Sequential([step])(mod)
        watch(mod)
    return mod
