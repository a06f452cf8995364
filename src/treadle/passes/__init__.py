"""Passes from Relax to Relax. Each is a function that returns an `ir.transform.Pass`."""

from treadle.passes.annotate_op_pattern import AnnotateTIROpPattern
from treadle.passes.bindings import BindParams, BindSymbolicVars, CanonicalizeBindings, Normalize
from treadle.passes.common_subexpr import EliminateCommonSubexpr
from treadle.passes.dataflow import ConvertToDataflow, RemovePurityChecking, ToNonDataflow
from treadle.passes.dead_code import DeadCodeElimination
from treadle.passes.fold_constant import FoldConstant
from treadle.passes.fuse_ops import FuseOps
from treadle.passes.fuse_tir import FuseTIR
from treadle.passes.inline import InlinePrivateFunctions
from treadle.passes.lambda_lift import LambdaLift
from treadle.passes.legalize_ops import LegalizeOps
from treadle.passes.recognize_composites import RecognizeComposites, SimplifyGraph
from treadle.passes.symbols import AttachGlobalSymbol, NormalizeGlobalVar

__all__ = [
    "AnnotateTIROpPattern",
    "AttachGlobalSymbol",
    "BindParams",
    "BindSymbolicVars",
    "CanonicalizeBindings",
    "ConvertToDataflow",
    "DeadCodeElimination",
    "EliminateCommonSubexpr",
    "FoldConstant",
    "FuseOps",
    "FuseTIR",
    "InlinePrivateFunctions",
    "LambdaLift",
    "LegalizeOps",
    "Normalize",
    "NormalizeGlobalVar",
    "RecognizeComposites",
    "RemovePurityChecking",
    "SimplifyGraph",
    "ToNonDataflow",
]
