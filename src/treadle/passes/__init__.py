"""Passes from Relax to Relax. Each is a function that returns an `ir.transform.Pass`."""

from treadle.passes.annotate_op_pattern import AnnotateTIROpPattern
from treadle.passes.bindings import (
    BindParams,
    BindSymbolicVars,
    CanonicalizeBindings,
    Normalize,
    NormalizeGlobalVar,
)
from treadle.passes.common_subexpr import EliminateCommonSubexpr
from treadle.passes.dead_code import DeadCodeElimination
from treadle.passes.fold_constant import FoldConstant
from treadle.passes.fuse_ops import FuseOps
from treadle.passes.fuse_tir import FuseTIR
from treadle.passes.legalize_ops import LegalizeOps
from treadle.passes.recognize_composites import RecognizeComposites, SimplifyGraph

__all__ = [
    "AnnotateTIROpPattern",
    "BindParams",
    "BindSymbolicVars",
    "CanonicalizeBindings",
    "DeadCodeElimination",
    "EliminateCommonSubexpr",
    "FoldConstant",
    "FuseOps",
    "FuseTIR",
    "LegalizeOps",
    "Normalize",
    "NormalizeGlobalVar",
    "RecognizeComposites",
    "SimplifyGraph",
]
