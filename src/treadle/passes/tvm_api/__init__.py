"""The passes that only TVM's API offers. No build runs one unless its user asks."""

from treadle.passes.tvm_api.alter_op import AlterOpImpl
from treadle.passes.tvm_api.combine_matmul import CombineParallelMatmul
from treadle.passes.tvm_api.convert_layout import ConvertLayout
from treadle.passes.tvm_api.decompose import DecomposeOpsForInference, DecomposeOpsForTraining
from treadle.passes.tvm_api.explicit_memory import (
    CallTIRRewrite,
    KillAfterLastUse,
    LowerAllocTensor,
    LowerRuntimeBuiltin,
)
from treadle.passes.tvm_api.fuse_by_pattern import (
    FuseOpsByPattern,
    FusionPattern,
    PatternCheckContext,
)
from treadle.passes.tvm_api.fuse_transpose import FuseTransposeMatmul
from treadle.passes.tvm_api.lazy_weights import LazyGetInput, LazySetOutput, LazyTransformParams
from treadle.passes.tvm_api.left_to_build import (
    AttachExternModules,
    ComputePrimValue,
    LowerGPUIPCAllocStorage,
    RewriteCUDAGraph,
    VMShapeLower,
)
from treadle.passes.tvm_api.merge_composites import MergeCompositeFunctions
from treadle.passes.tvm_api.mixed_precision import ToMixedPrecision
from treadle.passes.tvm_api.plan_memory import StaticPlanBlockMemory
from treadle.passes.tvm_api.reorder_matmul import (
    AdjustMatmulOrder,
    ExpandMatmulOfSum,
    ReorderPermuteDimsAfterConcat,
    ReorderTakeAfterMatmul,
)
from treadle.passes.tvm_api.reshapes import RemoveRedundantReshape
from treadle.passes.tvm_api.signatures import (
    ExpandTupleArguments,
    RemoveUnusedOutputs,
    RemoveUnusedParameters,
)
from treadle.passes.tvm_api.weights import BundleModelParams, LiftTransformParams

__all__ = [
    "AdjustMatmulOrder",
    "AlterOpImpl",
    "AttachExternModules",
    "BundleModelParams",
    "CallTIRRewrite",
    "CombineParallelMatmul",
    "ComputePrimValue",
    "ConvertLayout",
    "DecomposeOpsForInference",
    "DecomposeOpsForTraining",
    "ExpandMatmulOfSum",
    "ExpandTupleArguments",
    "FuseOpsByPattern",
    "FuseTransposeMatmul",
    "FusionPattern",
    "KillAfterLastUse",
    "LazyGetInput",
    "LazySetOutput",
    "LazyTransformParams",
    "LiftTransformParams",
    "LowerAllocTensor",
    "LowerGPUIPCAllocStorage",
    "LowerRuntimeBuiltin",
    "MergeCompositeFunctions",
    "PatternCheckContext",
    "RemoveRedundantReshape",
    "RemoveUnusedOutputs",
    "RemoveUnusedParameters",
    "ReorderPermuteDimsAfterConcat",
    "ReorderTakeAfterMatmul",
    "RewriteCUDAGraph",
    "StaticPlanBlockMemory",
    "ToMixedPrecision",
    "VMShapeLower",
]
