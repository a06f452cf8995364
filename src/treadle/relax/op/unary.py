"""Operators that act on each element of one tensor."""

from __future__ import annotations

from treadle import te, tir
from treadle.dtype import BOOL, FLOAT32, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, OpPatternKind, define, variant
from treadle.relax.op.inference import require_float
from treadle.relax.struct_info import PrimStructInfo, StructInfo, TensorStructInfo
from treadle.te import topi


@node()
class Unary(Operator):
    """A function of each element."""

    fusion = OpPatternKind.ELEMWISE

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return x


@node()
class FloatUnary(Unary):
    """A function of each element, for floats."""

    def infer(self, x: TensorStructInfo) -> StructInfo:
        require_float(x, "x")
        return x


@node()
class BitwiseUnary(Unary):
    """A function of each element, for integers and bools."""

    def infer(self, x: TensorStructInfo) -> StructInfo:
        if x.dtype.is_float:
            raise BadTypeError(f"`x` must hold integers or bools, not {x.dtype}")
        return x


@node()
class Predicate(Unary):
    """A test of each element."""

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return x.replace(dtype=BOOL)


Abs, abs = variant(Unary, "relax.abs", topi.abs)
Negative, negative = variant(Unary, "relax.negative", topi.negative)
Sign, sign = variant(Unary, "relax.sign", topi.sign)
Square, square = variant(Unary, "relax.square", topi.square)
Floor, floor = variant(Unary, "relax.floor", topi.floor)
Ceil, ceil = variant(Unary, "relax.ceil", topi.ceil)
Trunc, trunc = variant(Unary, "relax.trunc", topi.trunc)
Round, round = variant(Unary, "relax.round", topi.round)
LogicalNot, logical_not = variant(Unary, "relax.logical_not", topi.logical_not)

BitwiseNot, bitwise_not = variant(BitwiseUnary, "relax.bitwise_not", topi.bitwise_not)

Exp, exp = variant(FloatUnary, "relax.exp", topi.exp)
Log, log = variant(FloatUnary, "relax.log", topi.log)
Sqrt, sqrt = variant(FloatUnary, "relax.sqrt", topi.sqrt)
Rsqrt, rsqrt = variant(FloatUnary, "relax.rsqrt", topi.rsqrt)
Erf, erf = variant(FloatUnary, "relax.erf", topi.erf)
Sigmoid, sigmoid = variant(FloatUnary, "relax.sigmoid", topi.sigmoid)
Sin, sin = variant(FloatUnary, "relax.sin", topi.sin)
Cos, cos = variant(FloatUnary, "relax.cos", topi.cos)
Tan, tan = variant(FloatUnary, "relax.tan", topi.tan)
Asin, asin = variant(FloatUnary, "relax.asin", topi.asin)
Acos, acos = variant(FloatUnary, "relax.acos", topi.acos)
Atan, atan = variant(FloatUnary, "relax.atan", topi.atan)
Sinh, sinh = variant(FloatUnary, "relax.sinh", topi.sinh)
Cosh, cosh = variant(FloatUnary, "relax.cosh", topi.cosh)
Tanh, tanh = variant(FloatUnary, "relax.tanh", topi.tanh)
Asinh, asinh = variant(FloatUnary, "relax.asinh", topi.asinh)
Acosh, acosh = variant(FloatUnary, "relax.acosh", topi.acosh)
Atanh, atanh = variant(FloatUnary, "relax.atanh", topi.atanh)

Isnan, isnan = variant(Predicate, "relax.isnan", topi.isnan)
Isinf, isinf = variant(Predicate, "relax.isinf", topi.isinf)
Isfinite, isfinite = variant(Predicate, "relax.isfinite", topi.isfinite)


@node("relax.astype")
class Astype(Unary):
    """Convert each element. A float becomes an integer by truncation."""

    dtype: DataType

    def infer(self, x: TensorStructInfo) -> StructInfo:
        if self.dtype.is_void:
            raise BadValueError("`dtype` must be known")
        return x.replace(dtype=self.dtype)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return topi.cast(x, self.dtype)


@node("relax.wrap_param")
class WrapParam(Operator):
    """A parameter that is stored in one dtype and used in another."""

    dtype: DataType = FLOAT32

    fusion = OpPatternKind.ELEMWISE

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return data.replace(dtype=self.dtype)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.cast(data, self.dtype)


@node("relax.clip")
class Clip(Operator):
    """Limit each element to the range from `min` to `max`."""

    fusion = OpPatternKind.ELEMWISE

    def infer(self, x: TensorStructInfo, min: PrimStructInfo, max: PrimStructInfo) -> StructInfo:
        return x

    def lower(self, x: te.Tensor, min: tir.PrimExpr, max: tir.PrimExpr) -> te.Tensor:
        return topi.clip(x, min, max)


astype = define(Astype)
wrap_param = define(WrapParam)
clip = define(Clip)
