"""Operators that make a tensor from a shape or from scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from treadle import te, tir
from treadle.dtype import FLOAT32, INT64, VOID, DataType
from treadle.errors import BadValueError
from treadle.ir.node import node
from treadle.relax.conversion import coerce_expr
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.factors import broadcasting
from treadle.relax.op.inference import (
    Operand,
    rank,
    require_integer,
    require_rank,
    shape_info,
    tensor,
)
from treadle.relax.op.term import Partials, Term, call, no_gradient
from treadle.relax.struct_info import PrimStructInfo, ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi import creation, shapes


def _require_scalar(fill_value: Operand) -> None:
    if rank(fill_value) != 0:
        raise BadValueError(f"`fill_value` must be a scalar, but has {fill_value}")


@node("relax.full")
class Full(Operator):
    """A tensor of one value, by default of that value's dtype."""

    dtype: DataType = VOID

    fusion = OpPatternKind.BROADCAST

    def infer(self, shape: Expr, fill_value: Operand) -> StructInfo:
        shape_info(shape)
        _require_scalar(fill_value)
        return tensor(shape, self.dtype or fill_value.dtype, fill_value)

    def lower(self, shape: shapes.Shape, fill_value: te.Tensor | tir.PrimExpr) -> te.Tensor:
        return topi.full(shape, self.dtype or fill_value.dtype, fill_value)

    def gradient(self, g: Term, y: Term, shape: Term, fill_value: Term) -> Partials:
        return [None, g]


@node("relax.full_like")
class FullLike(Operator):
    """A tensor of one value, with the shape of `x`, and by default its dtype."""

    dtype: DataType = VOID

    fusion = OpPatternKind.BROADCAST
    factors = broadcasting

    def infer(self, x: TensorStructInfo, fill_value: Operand) -> StructInfo:
        _require_scalar(fill_value)
        return x.replace(dtype=self.dtype or x.dtype)

    def lower(self, x: te.Tensor, fill_value: te.Tensor | tir.PrimExpr) -> te.Tensor:
        return topi.full(x.shape, self.dtype or x.dtype, fill_value)

    def gradient(self, g: Term, y: Term, x: Term, fill_value: Term) -> Partials:
        return [None, g]


@node()
class Filled(Operator):
    dtype: DataType

    fusion = OpPatternKind.ELEMWISE
    gradient = staticmethod(no_gradient)
    value: ClassVar[int]

    def infer(self, shape: Expr) -> StructInfo:
        shape_info(shape)
        return tensor(shape, self.dtype)

    def lower(self, shape: shapes.Shape) -> te.Tensor:
        return topi.full(shape, self.dtype, self.value)


@node("relax.zeros")
class Zeros(Filled):
    value = 0


@node("relax.ones")
class Ones(Filled):
    value = 1


@node()
class FilledLike(Operator):
    dtype: DataType = VOID

    fusion = OpPatternKind.ELEMWISE
    factors = broadcasting
    gradient = staticmethod(no_gradient)
    value: ClassVar[int]

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return x.replace(dtype=self.dtype or x.dtype)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return topi.full(x.shape, self.dtype or x.dtype, self.value)


@node("relax.zeros_like")
class ZerosLike(FilledLike):
    value = 0


@node("relax.ones_like")
class OnesLike(FilledLike):
    value = 1


@node("relax.arange")
class Arange(Operator):
    dtype: DataType

    fusion = OpPatternKind.INJECTIVE

    def infer(self, start: PrimStructInfo, end: PrimStructInfo, step: PrimStructInfo) -> StructInfo:
        if start.value is None or end.value is None or step.value is None:
            return tensor(1, self.dtype)
        return tensor([creation.range_length(start.value, end.value, step.value)], self.dtype)

    def lower(self, start: tir.PrimExpr, end: tir.PrimExpr, step: tir.PrimExpr) -> te.Tensor:
        return topi.arange(start, end, step, self.dtype)


_arange = define(Arange)


def arange(start: Any, end: Any = None, step: Any = 1, dtype: str | None = None) -> Call:
    """NumPy's `arange`. By default the result is int64 if all bounds are integers, else float32."""
    bounds = list(map(coerce_expr, (0, start, step) if end is None else (start, end, step)))
    infos = [getattr(bound, "struct_info_", None) for bound in bounds]
    is_float = any(isinstance(info, PrimStructInfo) and info.dtype.is_float for info in infos)
    return _arange(*bounds, dtype or (FLOAT32 if is_float else INT64))


def _lengths(**given: PrimStructInfo) -> list[tir.PrimExpr] | int:
    """The shape that has these extents, or its rank if one is unknown."""
    for name, length in given.items():
        require_integer(length, name)
        if isinstance(length.value, tir.IntImm) and length.value.value < 0:
            raise BadValueError(f"`{name}` cannot be negative, but is {length.value.value}")
    known = shapes.wide(x.value for x in given.values() if x.value is not None)
    return known if len(known) == len(given) else len(given)


@node("relax.eye")
class Eye(Operator):
    dtype: DataType = FLOAT32

    fusion = OpPatternKind.INJECTIVE

    def infer(self, n: PrimStructInfo, m: PrimStructInfo, k: PrimStructInfo) -> StructInfo:
        require_integer(k, "k")
        return tensor(_lengths(n=n, m=m), self.dtype)

    def lower(self, n: tir.PrimExpr, m: tir.PrimExpr, k: tir.PrimExpr) -> te.Tensor:
        return topi.eye(n, m, k, self.dtype)


@node("relax.eye_like")
class EyeLike(Operator):
    dtype: DataType = VOID

    fusion = OpPatternKind.INJECTIVE
    gradient = staticmethod(no_gradient)

    def infer(self, x: TensorStructInfo, k: PrimStructInfo) -> StructInfo:
        require_rank(x, 2, "x")
        require_integer(k, "k")
        return x.replace(dtype=self.dtype or x.dtype)

    def lower(self, x: te.Tensor, k: tir.PrimExpr) -> te.Tensor:
        return topi.eye(x.shape[0], x.shape[1], k, self.dtype or x.dtype)


_eye, _eye_like = define(Eye), define(EyeLike)


def eye(n: Any, m: Any = None, k: Any = 0, dtype: str = "float32") -> Call:
    """An `n` by `m` matrix, by default square, with ones on its `k`th diagonal."""
    return _eye(n, n if m is None else m, k, dtype)


def eye_like(x: Expr, k: Any = 0, dtype: str | None = None) -> Call:
    """`eye` with the shape of `x`, and by default its dtype."""
    return _eye_like(x, k, dtype)


@node("relax.hamming_window")
class HammingWindow(Operator):
    """`alpha - beta * cos(2πi / n)`, where `n` is the size if periodic, and else one less."""

    dtype: DataType

    fusion = OpPatternKind.INJECTIVE

    def infer(
        self,
        window_size: PrimStructInfo,
        periodic: PrimStructInfo,
        alpha: PrimStructInfo,
        beta: PrimStructInfo,
    ) -> StructInfo:
        if not self.dtype.is_float:
            raise BadValueError(f"`dtype` must be a float type, not {self.dtype!r}")
        return tensor(_lengths(window_size=window_size), self.dtype)

    def lower(self, size: Any, periodic: Any, alpha: Any, beta: Any) -> te.Tensor:
        return topi.hamming_window(size, periodic, alpha, beta, self.dtype)


@node("relax.size")
class Size(Operator):
    """The number of elements, as a scalar of int64."""

    fusion = OpPatternKind.INJECTIVE

    def infer(self, expr: TensorStructInfo) -> StructInfo:
        return tensor([], INT64, expr)

    def lower(self, expr: te.Tensor) -> te.Tensor:
        return topi.tensor_size(expr, INT64)


hamming_window = define(HammingWindow)
size = define(Size)


@node()
class Triangle(Operator):
    """Keep one side of the `k`th diagonal of the last two axes, with it, and zero the other."""

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW
    upper: ClassVar[bool]

    def infer(self, x: TensorStructInfo, k: PrimStructInfo) -> StructInfo:
        require_integer(k, "k")
        if x.ndim in (0, 1):
            raise BadValueError(f"`x` must have two axes or more, not {x.ndim}")
        return x

    def lower(self, x: te.Tensor, k: tir.PrimExpr) -> te.Tensor:
        return topi.trilu(x, k, self.upper)

    def gradient(self, g: Term, y: Term, x: Term, k: Term) -> Partials:
        return call(self, g, k)


@node("relax.tril")
class Tril(Triangle):
    upper = False


@node("relax.triu")
class Triu(Triangle):
    upper = True


_tril, _triu = define(Tril), define(Triu)


def tril(x: Expr, k: Any = 0) -> Call:
    """Zero what lies above the `k`th diagonal."""
    return _tril(x, k)


def triu(x: Expr, k: Any = 0) -> Call:
    """Zero what lies below the `k`th diagonal."""
    return _triu(x, k)


@node("relax.shape_of")
class ShapeOf(Operator):
    def infer(self, expr: TensorStructInfo) -> StructInfo:
        return ShapeStructInfo(ndim=expr.ndim) if expr.shape is None else expr.shape.struct_info


@node("relax.shape_to_tensor")
class ShapeToTensor(Operator):
    """The extents of a shape, as a vector of int64."""

    fusion = OpPatternKind.INJECTIVE

    def infer(self, expr: ShapeStructInfo) -> StructInfo:
        return tensor(1 if expr.ndim < 0 else [tir.index(expr.ndim)], INT64)

    def lower(self, expr: Sequence[tir.PrimExpr]) -> te.Tensor:
        return creation.vector(expr)


@node("relax.tensor_to_shape")
class TensorToShape(Operator):
    """The shape whose extents a vector of integers holds."""

    def infer(self, expr: TensorStructInfo) -> StructInfo:
        require_rank(expr, 1, "expr")
        require_integer(expr, "expr")
        length = expr.extents[0] if expr.extents else None
        return ShapeStructInfo(ndim=length.value if isinstance(length, tir.IntImm) else -1)


full = define(Full)
full_like = define(FullLike)
zeros = define(Zeros)
ones = define(Ones)
zeros_like = define(ZerosLike)
ones_like = define(OnesLike)
shape_of = define(ShapeOf)
shape_to_tensor = define(ShapeToTensor)
tensor_to_shape = define(TensorToShape)
