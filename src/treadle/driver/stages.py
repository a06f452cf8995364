"""A model at each stage of its compilation, as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.autoschedule.rules import default_schedule, is_unscheduled
from treadle.codegen.gpu import print_code
from treadle.codegen.llvm.machine import rendered
from treadle.codegen.llvm.statements import emit_module
from treadle.driver import tuned
from treadle.driver.build import optimised
from treadle.driver.pipeline import by_name, finalize_passes, legalize_passes
from treadle.driver.sources import import_source
from treadle.errors import BadKeyError
from treadle.ir.instrument import PassInstrument
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.ir.transform import Pass, PassContext, PassInfo
from treadle.lowering import gpu, lower
from treadle.lowering.calls import connect_kernels
from treadle.lowering.pipeline import STEPS
from treadle.target import Cpu, Gpu, Target
from treadle.tir import PrimFunc
from treadle.tuning.records import kernels_of
from treadle.tuning.replay import replayed

_CODE = {"llvm": "ll", "asm": "s"}
_GPU_CODE = "source"


class Stages:
    """A stage is named for the pass that ends it, or is a landmark such as `kernels`."""

    def __init__(self, target: Any) -> None:
        self._target = Target(target)
        self._cpu, self._gpu = Cpu.of(self._target), Gpu.of(self._target)
        self._passes: dict[str, Sequence[Pass]] = {"imported": []}
        """Those that lead to each stage at which the program is still a module."""
        graph, scheduling = legalize_passes(self._target), finalize_passes(self._target)
        for count, name in enumerate(by_name(graph), 1):
            self._passes[name] = graph[:count]
        traced = {} if self._gpu else {"trace": graph}  # no trace gives a GPU's tiled products
        self._passes |= {"kernels": graph, **traced, "scheduled": [*graph, *scheduling]}
        self._steps = [step.info.name for step in (gpu.STEPS if self._gpu else STEPS)]
        code = [_GPU_CODE] if self._gpu else ["lowered", *_CODE]
        self.names = [*self._passes, *self._steps, *code]

    def show(
        self,
        source: Any,
        dims: Mapping[str, int],
        stage: str,
        only: str | None = None,
        quantize: str | None = None,
    ) -> dict[str, str]:
        """The text of each function, or of `only` one. A whole module has the name ""."""
        if stage not in self.names:
            raise BadKeyError(f"there is no stage {stage!r}; there are {', '.join(self.names)}")
        passes = self._passes.get(stage, self._passes["scheduled"])
        mod = optimised(import_source(source, dims, quantize), self._target, passes)
        if stage in self._passes and stage != "trace":
            if only is None:
                return {"": mod.script()}
            functions = {var.name_hint: func for var, func in mod.functions_items()}
            return {name: func.script() for name, func in _chosen(functions, only).items()}
        if stage == "trace":
            kernels = _chosen(kernels_of(mod), only)
            return {name: schedule_trace(kernel, self._cpu) for name, kernel in kernels.items()}
        kernels = _chosen(connect_kernels(kernels_of(mod)), only)
        return {name: self._lowered(name, kernel, stage) for name, kernel in kernels.items()}

    def _lowered(self, name: str, kernel: PrimFunc, stage: str) -> str:
        reached = self._steps[: self._steps.index(stage) + 1] if stage in self._steps else []
        with PassContext(instruments=[watcher := _Watcher(reached, kernel)]):
            if own := Gpu.of_kernel(kernel.attrs, self._gpu):
                lowered, functions = gpu.lower_for_gpu(name, kernel, own, NameSupply())
            else:
                lowered = lower(kernel)
        if stage == _GPU_CODE:
            return print_code(functions, own).source if own else "// this kernel runs on the CPU"
        if stage in _CODE:
            text = emit_module({name: lowered}, self._cpu)
            return rendered([text], self._cpu, _CODE[stage]).decode()
        return str((lowered if stage == "lowered" else watcher.kernel).script())


def schedule_trace(kernel: PrimFunc, cpu: Cpu) -> str:
    """The steps by which a build schedules a kernel, as Python."""
    record = tuned.database().best(kernel, cpu)
    if record and replayed(record, kernel, cpu):
        return f"# tuned: {dict(record.choices)}\n{record.schedule(cpu).trace}"
    if not is_unscheduled(kernel):
        return "# the rules leave this kernel as it was written"
    return str(default_schedule(kernel, cpu).trace.simplified(remove_postproc=False))


class _Watcher(PassInstrument):
    """Keeps a kernel as the last of some steps leaves it, or would if that were not skipped."""

    def __init__(self, wanted: Sequence[str], kernel: PrimFunc) -> None:
        self._wanted, self.kernel = wanted, kernel

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        if info.name in self._wanted:
            [self.kernel] = kernels_of(mod).values()


def _chosen(functions: dict[str, Any], only: str | None) -> dict[str, Any]:
    if only is not None and only not in functions:
        raise BadKeyError(f"there is no {only!r} at this stage; there are {', '.join(functions)}")
    return functions if only is None else {only: functions[only]}
