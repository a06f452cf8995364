"""`tvm.tir.transform`."""

from collections.abc import Callable

from treadle.ir.late import late
from treadle.ir.transform import FunctionPass as PrimFuncPass
from treadle.ir.transform import PassInfo
from treadle.lowering.pipeline import (
    CanonicalizeLoop,
    CompactBufferAllocation,
    ConvertBlocksToOpaque,
    FlattenBuffer,
    HoistIfThenElse,
    HoistImports,
    HoistInvariants,
    InstrumentBoundCheckers,
    LoopPartition,
    LowerInitBlock,
    LowerIntrin,
    LowerJumps,
    LowerMatchBuffer,
    LowerOpaqueBlock,
    LowerTVMBuiltin,
    Simplify,
    VectorizeLoop,
    VectorizeReduction,
)
from treadle.passes.tvm_api.inline_kernels import InlinePrivateFunctions
from treadle.passes.tvm_api.left_to_build import ForceNarrowIndexToInt32
from treadle.tir.function import PrimFunc, prim_func_pass

DefaultGPUSchedule = late("treadle.autoschedule.gpu.simple:DefaultGPUSchedule")
PlanAndUpdateBufferAllocationLocation = CompactBufferAllocation


def Apply(ftransform: Callable[[PrimFunc], PrimFunc | None]) -> PrimFuncPass:
    return PrimFuncPass(PrimFunc, lambda func, mod, ctx: ftransform(func), PassInfo(0, "Apply"))


def BindTarget(target: object) -> PrimFuncPass:
    return Apply(lambda func: func if "target" in func.attrs else func.with_attr("target", target))


def Filter(fcond: Callable[[PrimFunc], bool]) -> PrimFuncPass:
    return Apply(lambda func: func if fcond(func) else None)
