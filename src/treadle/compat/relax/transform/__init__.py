"""`tvm.relax.transform`."""

from treadle.ir.transform import FunctionPass
from treadle.passes import *
from treadle.passes.decorators import DataflowBlockPass, dataflowblock_pass, function_pass

from ..._modules import lazy, left_out

globals().update(
    left_out(
        __name__,
        "AllocateWorkspace AlterOpImpl AttachAttrLayoutFreeBuffers AttachExternModules "
        "FewShotTuning LazyGetInput LazySetOutput LazyTransformParams MetaScheduleApplyDatabase "
        "MetaScheduleTuneIRMod MetaScheduleTuneTIR RealizeVDevice RewriteCUDAGraph RunCodegen "
        "SpecializePrimFuncBasedOnCallSite SplitLayoutRewritePreproc UpdateVDevice",
    )
)

__getattr__ = lazy(__name__, "transform", Gradient="treadle.autodiff:Gradient")
