"""Products of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import te
from treadle.dtype import VOID, DataType
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.binary import add
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import (
    common_dtype,
    extents,
    named,
    require_rank,
    tensor,
    tensors_in,
)
from treadle.relax.op.manipulate import permute_dims
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi
from treadle.te.topi.contraction import Equation
from treadle.te.topi.linear_algebra import product_rank, product_shape


@node("relax.matmul")
class Matmul(Operator):
    """NumPy's `matmul`. With `out_dtype`, the operands are converted to that first."""

    out_dtype: DataType = VOID

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE

    def infer(self, x1: TensorStructInfo, x2: TensorStructInfo) -> StructInfo:
        dtype, a, b = self.out_dtype or common_dtype(x1=x1, x2=x2), extents(x1), extents(x2)
        if UNKNOWN_NDIM in (x1.ndim, x2.ndim):
            return tensor(UNKNOWN_NDIM, dtype, x1, x2)
        if a is None or b is None:
            return tensor(product_rank(x1.ndim, x2.ndim), dtype, x1, x2)
        shape, settled, _ = product_shape(a, b)
        return tensor(shape if settled else len(shape), dtype, x1, x2)

    def lower(self, x1: te.Tensor, x2: te.Tensor) -> te.Tensor:
        return topi.matmul(x1, x2, out_dtype=self.out_dtype)


@node("relax.einsum")
class Einsum(Operator):
    """NumPy's `einsum`, of a tuple of tensors."""

    subscripts: str

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE

    def infer(self, operands: TupleStructInfo) -> StructInfo:
        parts = tensors_in(operands, "operands")
        dtype, ranks = common_dtype(**named(parts, "operands")), [x.ndim for x in parts]
        if UNKNOWN_NDIM in ranks:
            return tensor(UNKNOWN_NDIM, dtype, *parts)
        equation = Equation(self.subscripts, ranks)
        known = [shape for shape in map(extents, parts) if shape is not None]
        if len(known) == len(parts):
            found, settled, _ = equation.extents(known)
            if settled:
                return tensor([found[label] for label in equation.output], dtype, *parts)
        return tensor(len(equation.output), dtype, *parts)

    def lower(self, operands: Sequence[te.Tensor]) -> te.Tensor:
        return topi.einsum(self.subscripts, *operands)


@node("relax.outer")
class Outer(Operator):
    """The product of each element of one vector with each of another."""

    fusion = OpPatternKind.BROADCAST

    def infer(self, x1: TensorStructInfo, x2: TensorStructInfo) -> StructInfo:
        require_rank(x1, 1, "x1")
        require_rank(x2, 1, "x2")
        a, b = extents(x1), extents(x2)
        return tensor(2 if a is None or b is None else [*a, *b], common_dtype(x1=x1, x2=x2), x1, x2)

    def lower(self, x1: te.Tensor, x2: te.Tensor) -> te.Tensor:
        return topi.einsum("i,j", x1, x2)


matmul = define(Matmul)
einsum = define(Einsum)
outer = define(Outer)


def linear(
    data: Expr, weight: Expr, bias: Expr | None = None, out_dtype: str | None = None
) -> Call:
    """`data @ weight.T + bias`."""
    product = matmul(data, permute_dims(weight), out_dtype)
    return product if bias is None else add(product, bias)
