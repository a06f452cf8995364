"""Operators that act on each element of one tensor."""

from __future__ import annotations

import math

from treadle import te, tir
from treadle.dtype import BOOL, FLOAT32, DataType
from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.op.arrangement import elementwise
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define, variant
from treadle.relax.op.factors import broadcasting
from treadle.relax.op.inference import require_float
from treadle.relax.op.term import Partials, Term, no_gradient
from treadle.relax.struct_info import PrimStructInfo, StructInfo, TensorStructInfo
from treadle.te import topi


@node()
class Unary(Operator):
    """A function of each element."""

    fusion = OpPatternKind.ELEMWISE
    precision = Precision.FOLLOW
    rearranged = elementwise
    factors = broadcasting

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return x


@node()
class FloatUnary(Unary):
    """A function of each element, for floats."""

    precision = Precision.FULL  # an exponential soon leaves the range of float16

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


def _erf_gradient(g: Term, y: Term, x: Term) -> Partials:
    return g * (-x * x).exp() * (2 / math.sqrt(math.pi))


Abs, abs = variant(Unary, "relax.abs", topi.abs, lambda g, y, x: g * x.sign())
Negative, negative = variant(Unary, "relax.negative", topi.negative, lambda g, y, x: -g)
Sign, sign = variant(Unary, "relax.sign", topi.sign, no_gradient)
Square, square = variant(Unary, "relax.square", topi.square, lambda g, y, x: g * (2 * x))
Floor, floor = variant(Unary, "relax.floor", topi.floor, no_gradient)
Ceil, ceil = variant(Unary, "relax.ceil", topi.ceil, no_gradient)
Trunc, trunc = variant(Unary, "relax.trunc", topi.trunc, no_gradient)
Round, round = variant(Unary, "relax.round", topi.round, no_gradient)
LogicalNot, logical_not = variant(Unary, "relax.logical_not", topi.logical_not, no_gradient)

BitwiseNot, bitwise_not = variant(BitwiseUnary, "relax.bitwise_not", topi.bitwise_not)

Exp, exp = variant(FloatUnary, "relax.exp", topi.exp, lambda g, y, x: g * y)
Log, log = variant(FloatUnary, "relax.log", topi.log, lambda g, y, x: g / x)
Sqrt, sqrt = variant(FloatUnary, "relax.sqrt", topi.sqrt, lambda g, y, x: g / (2 * y))
Rsqrt, rsqrt = variant(FloatUnary, "relax.rsqrt", topi.rsqrt, lambda g, y, x: g * y * y * y / -2)
Erf, erf = variant(FloatUnary, "relax.erf", topi.erf, _erf_gradient)
Sigmoid, sigmoid = variant(
    FloatUnary, "relax.sigmoid", topi.sigmoid, lambda g, y, x: g * y * (1 - y)
)
Sin, sin = variant(FloatUnary, "relax.sin", topi.sin, lambda g, y, x: g * x.cos())
Cos, cos = variant(FloatUnary, "relax.cos", topi.cos, lambda g, y, x: -g * x.sin())
Tan, tan = variant(FloatUnary, "relax.tan", topi.tan, lambda g, y, x: g * (1 + y * y))
Asin, asin = variant(FloatUnary, "relax.asin", topi.asin, lambda g, y, x: g * (1 - x * x).rsqrt())
Acos, acos = variant(FloatUnary, "relax.acos", topi.acos, lambda g, y, x: -g * (1 - x * x).rsqrt())
Atan, atan = variant(FloatUnary, "relax.atan", topi.atan, lambda g, y, x: g / (1 + x * x))
Sinh, sinh = variant(FloatUnary, "relax.sinh", topi.sinh, lambda g, y, x: g * x.cosh())
Cosh, cosh = variant(FloatUnary, "relax.cosh", topi.cosh, lambda g, y, x: g * x.sinh())
Tanh, tanh = variant(FloatUnary, "relax.tanh", topi.tanh, lambda g, y, x: g * (1 - y * y))
Asinh, asinh = variant(FloatUnary, "relax.asinh", topi.asinh, lambda g, y, x: g / y.cosh())
Acosh, acosh = variant(FloatUnary, "relax.acosh", topi.acosh, lambda g, y, x: g / y.sinh())
Atanh, atanh = variant(FloatUnary, "relax.atanh", topi.atanh, lambda g, y, x: g / (1 - x * x))

Isnan, isnan = variant(Predicate, "relax.isnan", topi.isnan)
Isinf, isinf = variant(Predicate, "relax.isinf", topi.isinf)
Isfinite, isfinite = variant(Predicate, "relax.isfinite", topi.isfinite)


@node("relax.astype")
class Astype(Unary):
    """Convert each element. A float becomes an integer by truncation."""

    dtype: DataType

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return x.replace(dtype=self.dtype)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return topi.cast(x, self.dtype)

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        return g


@node("relax.wrap_param")
class WrapParam(Operator):
    """A parameter that is stored in one dtype and used in another."""

    dtype: DataType = FLOAT32

    fusion = OpPatternKind.ELEMWISE
    factors = broadcasting

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return data.replace(dtype=self.dtype)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.cast(data, self.dtype)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return g


@node("relax.clip")
class Clip(Operator):
    """Limit each element to the range from `min` to `max`."""

    fusion = OpPatternKind.ELEMWISE
    precision = Precision.FOLLOW
    rearranged = elementwise
    factors = broadcasting

    def infer(self, x: TensorStructInfo, min: PrimStructInfo, max: PrimStructInfo) -> StructInfo:
        return x

    def lower(self, x: te.Tensor, min: tir.PrimExpr, max: tir.PrimExpr) -> te.Tensor:
        return topi.clip(x, min, max)

    def gradient(self, g: Term, y: Term, x: Term, min: Term, max: Term) -> Partials:
        return g.where(y.equal(x))


astype = define(Astype)
wrap_param = define(WrapParam)
clip = define(Clip)
