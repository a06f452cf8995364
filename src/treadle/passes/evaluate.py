"""Computes constants at compile time, by building and running the very kernels that define them."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.backend import link
from treadle.codegen.background import Background
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.lowering.statements import rewrite_statements
from treadle.runtime.tensor import Tensor
from treadle.target import Cpu, Gpu, Target

_SHORT_SUM = 16


def evaluate(mod: IRModule, names: Sequence[str]) -> list[Tensor]:
    """Run some functions on this machine, side by side, and give all their results in order.

    Each takes nothing and returns a tuple of tensors.
    """
    executable = link(mod, Cpu.of(Target("cpu")), scheduler=_UnrollShortSums, lay_out=list)
    first, *others = map(executable.function, names)
    with Background(len(others)) as threads:
        running = [threads.submit(function, []) for function in others]
        results = [first([]), *(future.result() for future in running)]
    return [Tensor(array) for arrays in results for array in arrays]


def _UnrollShortSums(cpu: Cpu, gpu: Gpu | None) -> Pass:
    """The only scheduling that pays for itself in code that runs once."""

    def unrolled(loop: tir.Stmt) -> tir.Stmt | None:
        match loop:
            case tir.For(
                kind=tir.ForKind.SERIAL,
                extent=tir.IntImm(value=steps),
                body=tir.BlockRealize(block=tir.Block(init=tir.Stmt())),
            ) if steps <= _SHORT_SUM:
                return loop.replace(kind=tir.ForKind.UNROLLED)
        return None

    def scheduled(kernel: tir.PrimFunc, mod: IRModule, ctx: PassContext) -> tir.PrimFunc:
        body = rewrite_statements(kernel.body, unrolled)
        return kernel.with_body(body).with_attr("tir.is_scheduled", True)

    return FunctionPass(tir.PrimFunc, scheduled, PassInfo(0, "UnrollShortSums"))
