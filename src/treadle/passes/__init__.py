"""Passes from Relax to Relax. Each is a function that returns an `ir.transform.Pass`."""

from treadle.passes.annotate_op_pattern import AnnotateTIROpPattern
from treadle.passes.bindings import (
    BindParams,
    BindSymbolicVars,
    CanonicalizeBindings,
    Normalize,
    UpdateParamStructInfo,
)
from treadle.passes.combine_matmul import CombineParallelMatmul
from treadle.passes.common_subexpr import EliminateCommonSubexpr
from treadle.passes.convert_layout import ConvertLayout
from treadle.passes.dataflow import ConvertToDataflow, RemovePurityChecking, ToNonDataflow
from treadle.passes.dead_code import DeadCodeElimination
from treadle.passes.decompose import DecomposeOpsForInference, DecomposeOpsForTraining
from treadle.passes.devices import RealizeVDevice, UpdateVDevice
from treadle.passes.explicit_memory import (
    CallTIRRewrite,
    ComputePrimValue,
    KillAfterLastUse,
    LowerAllocTensor,
    LowerRuntimeBuiltin,
    VMShapeLower,
)
from treadle.passes.fold_constant import FoldConstant
from treadle.passes.fuse_by_pattern import FuseOpsByPattern, FusionPattern, PatternCheckContext
from treadle.passes.fuse_ops import FuseOps
from treadle.passes.fuse_tir import FuseTIR
from treadle.passes.inline import InlinePrivateFunctions
from treadle.passes.lambda_lift import LambdaLift
from treadle.passes.legalize_ops import LegalizeOps
from treadle.passes.merge_composites import MergeCompositeFunctions
from treadle.passes.mixed_precision import ToMixedPrecision
from treadle.passes.ordering import TopologicalSort
from treadle.passes.plan_memory import StaticPlanBlockMemory
from treadle.passes.python_calls import KeepPythonCalls
from treadle.passes.recognize_composites import (
    FoldBatchnormToConv2D,
    RecognizeComposites,
    SimplifyGraph,
)
from treadle.passes.reorder_matmul import (
    AdjustMatmulOrder,
    ExpandMatmulOfSum,
    ReorderPermuteDimsAfterConcat,
    ReorderTakeAfterMatmul,
)
from treadle.passes.signatures import (
    ExpandTupleArguments,
    RemoveUnusedOutputs,
    RemoveUnusedParameters,
)
from treadle.passes.storage_reuse import DataflowUseInplaceCalls, RewriteDataflowReshape
from treadle.passes.symbols import AttachGlobalSymbol, NormalizeGlobalVar
from treadle.passes.weights import BundleModelParams, LiftTransformParams

__all__ = [
    "AdjustMatmulOrder",
    "AnnotateTIROpPattern",
    "AttachGlobalSymbol",
    "BindParams",
    "BindSymbolicVars",
    "BundleModelParams",
    "CallTIRRewrite",
    "CanonicalizeBindings",
    "CombineParallelMatmul",
    "ComputePrimValue",
    "ConvertLayout",
    "ConvertToDataflow",
    "DataflowUseInplaceCalls",
    "DeadCodeElimination",
    "DecomposeOpsForInference",
    "DecomposeOpsForTraining",
    "EliminateCommonSubexpr",
    "ExpandMatmulOfSum",
    "ExpandTupleArguments",
    "FoldBatchnormToConv2D",
    "FoldConstant",
    "FuseOps",
    "FuseOpsByPattern",
    "FuseTIR",
    "FusionPattern",
    "InlinePrivateFunctions",
    "KeepPythonCalls",
    "KillAfterLastUse",
    "LambdaLift",
    "LegalizeOps",
    "LiftTransformParams",
    "LowerAllocTensor",
    "LowerRuntimeBuiltin",
    "MergeCompositeFunctions",
    "Normalize",
    "NormalizeGlobalVar",
    "PatternCheckContext",
    "RealizeVDevice",
    "RecognizeComposites",
    "RemovePurityChecking",
    "RemoveUnusedOutputs",
    "RemoveUnusedParameters",
    "ReorderPermuteDimsAfterConcat",
    "ReorderTakeAfterMatmul",
    "RewriteDataflowReshape",
    "SimplifyGraph",
    "StaticPlanBlockMemory",
    "ToMixedPrecision",
    "ToNonDataflow",
    "TopologicalSort",
    "UpdateParamStructInfo",
    "UpdateVDevice",
    "VMShapeLower",
]
