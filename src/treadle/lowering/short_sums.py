"""The only scheduling that pays for itself in code that runs once, as a folded constant's does."""

from __future__ import annotations

from treadle import tir
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.lowering.statements import rewrite_statements
from treadle.target import Cpu, Gpu

_SHORT_SUM = 16


def UnrollShortSums(cpu: Cpu, gpu: Gpu | None) -> Pass:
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
