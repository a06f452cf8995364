"""What passes ask about the calls of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.arith import Facts
from treadle.dtype import DataType
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.relax.effects import inplace_indices
from treadle.relax.expr import Call, Expr, ShapeExpr, Tuple
from treadle.relax.op.core import CallTIR, CallTIRWithGrad
from treadle.relax.op.definition import operator_of
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo

_NO_SIZES = ShapeExpr([])


@dataclass(frozen=True)
class KernelCall:
    """A `call_tir` or `call_tir_inplace` of a PrimFunc, whose arguments are proved to fit."""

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
        tensors = [
            (info.dtype, info.shape.values)
            for info in infos
            if isinstance(info, TensorStructInfo) and isinstance(info.shape, ShapeExpr)
        ]
        kernel = mod[callee]
        if not isinstance(kernel, tir.PrimFunc) or len(tensors) < len(infos):
            return None
        outputs = tensors[len(inputs) :]
        overwritten = inplace_indices(value) or [-1] * len(outputs)
        fresh = [output for output, index in zip(outputs, overwritten, strict=True) if index < 0]
        if not _fits(kernel, [*tensors[: len(inputs)], *fresh], sizes.values):
            return None
        shapes = [shape for _, shape in outputs]
        return cls(callee.name_hint, kernel, inputs.fields, shapes, sizes.values)


def _fits(
    kernel: tir.PrimFunc,
    tensors: Sequence[tuple[DataType, Sequence[tir.PrimExpr]]],
    sizes: Sequence[tir.PrimExpr],
) -> bool:
    """Whether the arguments are sure to be what the kernel takes, so that no check is needed."""
    takes_buffer = [param in kernel.buffer_map for param in kernel.params]
    if takes_buffer != [True] * len(tensors) + [False] * len(sizes):
        return False
    pairs: list[tuple[tir.PrimExpr, tir.PrimExpr]] = []
    pairs.extend(zip(kernel.params[len(tensors) :], sizes, strict=True))
    for param, (dtype, shape) in zip(kernel.params, tensors, strict=False):
        buffer = kernel.buffer_map[param]
        if buffer.dtype != dtype or len(buffer.shape) != len(shape):
            return False
        pairs.extend(zip(buffer.shape, shape, strict=True))
    bound: dict[tir.PrimExpr, tir.PrimExpr] = {
        own: given for own, given in reversed(pairs) if isinstance(own, tir.Var)
    }

    cast = {size: value.astype(size.dtype) for size, value in bound.items()}
    facts = Facts()
    return all(
        facts.equal(bound[own] if own in bound else tir.substitute(own, cast), given)
        for own, given in pairs
    )


def has_extents(*infos: StructInfo) -> bool:
    """Whether the extents of each tensor and shape inside are known, if only symbolically."""
    return not any(
        (isinstance(leaf, TensorStructInfo) and leaf.extents is None)
        or (isinstance(leaf, ShapeStructInfo) and leaf.values is None)
        for leaf in leaves(*infos)
    )
