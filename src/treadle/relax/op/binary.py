"""Operators on the elements of several tensors, which broadcast as in NumPy."""

from __future__ import annotations

from treadle import te
from treadle.dtype import BOOL, DataType
from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.create import full_like
from treadle.relax.op.definition import Operator, OpPatternKind, define, variant
from treadle.relax.op.inference import (
    Operand,
    broadcast,
    common_dtype,
    require_float,
    require_integer,
    require_rank,
    tensor,
)
from treadle.relax.struct_info import PrimStructInfo, StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi import shapes


@node()
class Binary(Operator):
    """A function of two elements of one dtype."""

    fusion = OpPatternKind.BROADCAST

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

    def result_dtype(self, x1: Operand, x2: Operand) -> DataType:
        return BOOL


Add, add = variant(Commutative, "relax.add", topi.add)
Subtract, subtract = variant(Binary, "relax.subtract", topi.subtract)
Multiply, multiply = variant(Commutative, "relax.multiply", topi.multiply)
Divide, divide = variant(Binary, "relax.divide", topi.divide)
FloorDivide, floor_divide = variant(Binary, "relax.floor_divide", topi.floor_divide)
Mod, mod = variant(Binary, "relax.mod", topi.mod)
FloorMod, floor_mod = variant(Binary, "relax.floor_mod", topi.floor_mod)
Power, power = variant(Binary, "relax.power", topi.power)
Maximum, maximum = variant(Binary, "relax.maximum", topi.maximum)
Minimum, minimum = variant(Binary, "relax.minimum", topi.minimum)
LogicalAnd, logical_and = variant(Binary, "relax.logical_and", topi.logical_and)
LogicalOr, logical_or = variant(Binary, "relax.logical_or", topi.logical_or)
LogicalXor, logical_xor = variant(Binary, "relax.logical_xor", topi.logical_xor)

LogAddExp, log_add_exp = variant(FloatBinary, "relax.log_add_exp", topi.log_add_exp)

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

    def infer(
        self, condition: TensorStructInfo, x1: TensorStructInfo, x2: TensorStructInfo
    ) -> StructInfo:
        if condition.dtype is not BOOL:
            raise BadTypeError(f"`condition` must hold bools, but has {condition}")
        return broadcast(common_dtype(x1=x1, x2=x2), condition, x1, x2)

    def lower(self, condition: te.Tensor, x1: te.Tensor, x2: te.Tensor) -> te.Tensor:
        return topi.where(condition, x1, x2)  # type: ignore[no-any-return]


@node("relax.ewise_fma")
class EwiseFma(Operator):
    """`x1 * x2 + x3`, for tensors of one shape."""

    fusion = OpPatternKind.ELEMWISE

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


where = define(Where)
ewise_fma = define(EwiseFma)


def masked_fill(x: Expr, mask: Expr, value: Expr | float) -> Call:
    """`x`, with a scalar in place of the elements where `mask` holds."""
    return where(mask, full_like(x, value), x)
