"""Operators on the elements of several tensors, which broadcast as in NumPy."""

from __future__ import annotations

from treadle import te
from treadle.dtype import BOOL, DataType
from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.arrangement import elementwise
from treadle.relax.op.create import full_like
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define, variant
from treadle.relax.op.factors import broadcasting
from treadle.relax.op.inference import (
    Operand,
    broadcast,
    common_dtype,
    require_float,
    require_integer,
    require_rank,
    tensor,
)
from treadle.relax.op.term import Partials, Term, no_gradient
from treadle.relax.struct_info import PrimStructInfo, StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi import shapes


@node()
class Binary(Operator):
    """A function of two elements of one dtype."""

    fusion = OpPatternKind.BROADCAST
    precision = Precision.FOLLOW
    rearranged = elementwise
    factors = broadcasting

    def result_dtype(self, x1: Operand, x2: Operand) -> DataType:
        return common_dtype(x1=x1, x2=x2)

    def infer(self, x1: Operand, x2: Operand) -> StructInfo:
        dtype = self.result_dtype(x1, x2)
        if isinstance(x1, PrimStructInfo) and isinstance(x2, PrimStructInfo):
            return PrimStructInfo(dtype)
        return broadcast(dtype, x1, x2)


@node()
class Commutative(Binary):
    """A function of two elements, in either order."""

    is_commutative = True


@node()
class FloatBinary(Binary):
    """A function of two floats."""

    def result_dtype(self, x1: Operand, x2: Operand) -> DataType:
        require_float(x1, "x1")
        return common_dtype(x1=x1, x2=x2)


@node()
class Bitwise(Binary):
    """A function of the bits of two integers or bools."""

    def result_dtype(self, x1: Operand, x2: Operand) -> DataType:
        if x1.dtype.is_float:
            raise BadTypeError(f"`x1` must hold integers or bools, not {x1.dtype}")
        return common_dtype(x1=x1, x2=x2)


@node()
class Shift(Binary):
    """The bits of an integer, moved. Those that leave are lost, however far they move."""

    def result_dtype(self, x1: Operand, x2: Operand) -> DataType:
        require_integer(x1, "x1")
        return common_dtype(x1=x1, x2=x2)


@node()
class Comparison(Binary):
    """A comparison of two elements, in the wider of their dtypes."""

    gradient = staticmethod(no_gradient)

    def result_dtype(self, x1: Operand, x2: Operand) -> DataType:
        return BOOL


def _mod_gradient(g: Term, y: Term, a: Term, b: Term) -> Partials:
    return [g, g * ((y - a) / b).round()]


def _power_gradient(g: Term, y: Term, a: Term, b: Term) -> Partials:
    """A power with the exponent 0 is flat, and so is one with the base 0."""
    for_base = g * b * a ** (b - 1)
    for_exponent = (g * y * a.log()).where(a.not_equal(0).logical_or(b < 0))
    return [for_base if b.is_never_zero else for_base.where(b.not_equal(0)), for_exponent]


def _extreme_gradient(g: Term, y: Term, a: Term, b: Term) -> Partials:
    """Equal operands get half each."""
    share = (g / 2).where(a.equal(b), g)
    return [share.where(y.equal(x).logical_or(y.isnan())) for x in (a, b)]


def _log_add_exp_gradient(g: Term, y: Term, a: Term, b: Term) -> Partials:
    return [g * (a - b).sigmoid(), g * (b - a).sigmoid()]


Add, add = variant(Commutative, "relax.add", topi.add, lambda g, y, a, b: [g, g])
Subtract, subtract = variant(Binary, "relax.subtract", topi.subtract, lambda g, y, a, b: [g, -g])
Multiply, multiply = variant(
    Commutative, "relax.multiply", topi.multiply, lambda g, y, a, b: [g * b, g * a]
)
Divide, divide = variant(
    Binary, "relax.divide", topi.divide, lambda g, y, a, b: [g / b, -g * y / b]
)
FloorDivide, floor_divide = variant(Binary, "relax.floor_divide", topi.floor_divide, no_gradient)
Mod, mod = variant(Binary, "relax.mod", topi.mod, _mod_gradient)
FloorMod, floor_mod = variant(Binary, "relax.floor_mod", topi.floor_mod, _mod_gradient)
Power, power = variant(Binary, "relax.power", topi.power, _power_gradient)
Maximum, maximum = variant(Binary, "relax.maximum", topi.maximum, _extreme_gradient)
Minimum, minimum = variant(Binary, "relax.minimum", topi.minimum, _extreme_gradient)
LogicalAnd, logical_and = variant(Binary, "relax.logical_and", topi.logical_and)
LogicalOr, logical_or = variant(Binary, "relax.logical_or", topi.logical_or)
LogicalXor, logical_xor = variant(Binary, "relax.logical_xor", topi.logical_xor)

LogAddExp, log_add_exp = variant(
    FloatBinary, "relax.log_add_exp", topi.log_add_exp, _log_add_exp_gradient
)

BitwiseAnd, bitwise_and = variant(Bitwise, "relax.bitwise_and", topi.bitwise_and)
BitwiseOr, bitwise_or = variant(Bitwise, "relax.bitwise_or", topi.bitwise_or)
BitwiseXor, bitwise_xor = variant(Bitwise, "relax.bitwise_xor", topi.bitwise_xor)
LeftShift, left_shift = variant(Shift, "relax.left_shift", topi.left_shift)
RightShift, right_shift = variant(Shift, "relax.right_shift", topi.right_shift)

Equal, equal = variant(Comparison, "relax.equal", topi.equal)
NotEqual, not_equal = variant(Comparison, "relax.not_equal", topi.not_equal)
Less, less = variant(Comparison, "relax.less", topi.less)
LessEqual, less_equal = variant(Comparison, "relax.less_equal", topi.less_equal)
Greater, greater = variant(Comparison, "relax.greater", topi.greater)
GreaterEqual, greater_equal = variant(Comparison, "relax.greater_equal", topi.greater_equal)


@node("relax.where")
class Where(Operator):
    """The element of `x1` where the condition holds, and that of `x2` elsewhere."""

    fusion = OpPatternKind.BROADCAST
    precision = Precision.FOLLOW
    rearranged = elementwise
    factors = broadcasting

    def infer(
        self, condition: TensorStructInfo, x1: TensorStructInfo, x2: TensorStructInfo
    ) -> StructInfo:
        if condition.dtype is not BOOL:
            raise BadTypeError(f"`condition` must hold bools, but has {condition}")
        return broadcast(common_dtype(x1=x1, x2=x2), condition, x1, x2)

    def lower(self, condition: te.Tensor, x1: te.Tensor, x2: te.Tensor) -> te.Tensor:
        return topi.where(condition, x1, x2)  # type: ignore[no-any-return]

    def gradient(self, g: Term, y: Term, condition: Term, x1: Term, x2: Term) -> Partials:
        return [None, g.where(condition), g.like(0).where(condition, g)]


@node("relax.ewise_fma")
class EwiseFma(Operator):
    """`x1 * x2 + x3`, for tensors of one shape."""

    fusion = OpPatternKind.ELEMWISE
    factors = broadcasting
    precision = Precision.FOLLOW

    def infer(self, x1: TensorStructInfo, x2: TensorStructInfo, x3: TensorStructInfo) -> StructInfo:
        dtype, rank = common_dtype(x1=x1, x2=x2, x3=x3), max(x1.ndim, x2.ndim, x3.ndim)
        for name, x in {"x1": x1, "x2": x2, "x3": x3}.items():
            require_rank(x, rank, name)
            if x.extents is not None and x1.extents is not None:
                shapes.require_shape(x.extents, x1.extents, name)
        agree = all(
            x.shape is x1.shape or (x.extents is not None and x1.extents is not None)
            for x in (x2, x3)
        )
        return tensor(x1.shape if agree and x1.shape is not None else rank, dtype, x1, x2, x3)

    def lower(self, x1: te.Tensor, x2: te.Tensor, x3: te.Tensor) -> te.Tensor:
        return topi.ewise_fma(x1, x2, x3)

    def gradient(self, g: Term, y: Term, x1: Term, x2: Term, x3: Term) -> Partials:
        return [g * x2, g * x1, g]


where = define(Where)
ewise_fma = define(EwiseFma)


def masked_fill(x: Expr, mask: Expr, value: Expr | float) -> Call:
    """`x`, with a scalar in place of the elements where `mask` holds."""
    return where(mask, full_like(x, value), x)
