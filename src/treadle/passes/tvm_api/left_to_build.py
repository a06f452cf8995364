"""The passes of TVM's default pipeline that change nothing, since every build does their work."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.errors import UnsupportedError
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo

PassContext.declare_option("relax.backend.use_cuda_graph", False)  # for `RewriteCUDAGraph`


def _unchanged(name: str) -> Pass:
    return ModulePass(lambda mod, ctx: mod, PassInfo(0, name))


def DispatchSampling() -> Pass:
    """The sampling operators have a lowering for every target."""
    return _unchanged("DispatchSampling")


def DispatchSortScan() -> Pass:
    """Sorts and scans have a lowering for every target."""
    return _unchanged("DispatchSortScan")


def ForceNarrowIndexToInt32() -> Pass:
    """A GPU's code computes in 32 bits where that is enough. A processor gains nothing by it."""
    return _unchanged("ForceNarrowIndexToInt32")


def VMShapeLower(*, emit_err_ctx: bool = True) -> Pass:
    """The back end binds and checks symbolic sizes itself."""
    return _unchanged("VMShapeLower")


def ComputePrimValue() -> Pass:
    """The back end computes expressions of symbolic sizes itself."""
    return _unchanged("ComputePrimValue")


def RewriteCUDAGraph() -> Pass:
    """The runtime records CUDA graphs itself, for a target with `-graphs`."""
    return _unchanged("RewriteCUDAGraph")


def LowerGPUIPCAllocStorage() -> Pass:
    """No pass asks for memory that processes share, so there is none to lower."""
    return _unchanged("LowerGPUIPCAllocStorage")


def AttachExternModules(extern_modules: Sequence[object]) -> Pass:
    """There can be none to attach."""
    if extern_modules:
        raise UnsupportedError("external modules are a part of TVM that Treadle leaves out")
    return _unchanged("AttachExternModules")
