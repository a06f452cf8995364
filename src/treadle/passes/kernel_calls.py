"""What passes ask about the calls of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.relax.expr import Call, Expr, ShapeExpr, Tuple
from treadle.relax.op.core import CallTIR, CallTIRWithGrad
from treadle.relax.op.definition import operator_of
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo

_NO_SIZES = ShapeExpr([])


@dataclass(frozen=True)
class KernelCall:
    """A `call_tir` or `call_tir_inplace` of a PrimFunc, on tensors with spelled-out shapes."""

    name: str
    kernel: tir.PrimFunc
    inputs: Sequence[Expr]
    output_shapes: Sequence[Sequence[tir.PrimExpr]]
    sizes: Sequence[tir.PrimExpr]

    @classmethod
    def of(cls, value: Expr, mod: IRModule) -> KernelCall | None:
        operator = operator_of(value)
        if not isinstance(operator, CallTIR) or isinstance(operator, CallTIRWithGrad):
            return None
        assert isinstance(value, Call)
        callee, inputs, sizes = [*value.args, _NO_SIZES][:3]
        if not (isinstance(callee, GlobalVar) and callee.name_hint in mod):
            return None
        if not (isinstance(inputs, Tuple) and isinstance(sizes, ShapeExpr)):
            return None
        infos = [*(operand.struct_info for operand in inputs.fields), *leaves(value.struct_info)]
        shapes = [
            info.shape.values
            for info in infos
            if isinstance(info, TensorStructInfo) and isinstance(info.shape, ShapeExpr)
        ]
        kernel = mod[callee]
        if not isinstance(kernel, tir.PrimFunc) or len(shapes) < len(infos):
            return None
        buffers = len(infos) - sum(index >= 0 for index in inplace_indices(value))
        takes_buffer = [param in kernel.buffer_map for param in kernel.params]
        if takes_buffer != [True] * buffers + [False] * len(sizes):
            return None
        return cls(callee.name_hint, kernel, inputs.fields, shapes[len(inputs) :], sizes.values)


def inplace_indices(value: Expr) -> Sequence[int]:
    """For each result of an in-place call, the input that it overwrites or -1. Otherwise empty."""
    attrs = value.attrs if isinstance(value, Call) else None
    return getattr(attrs, "inplace_indices", ())


def has_extents(*infos: StructInfo) -> bool:
    """Whether the extents of each tensor and shape inside are known, if only symbolically."""
    return not any(
        (isinstance(leaf, TensorStructInfo) and leaf.extents is None)
        or (isinstance(leaf, ShapeStructInfo) and leaf.values is None)
        for leaf in leaves(*infos)
    )
