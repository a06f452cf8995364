"""Arithmetic and logic: each element comes from the elements at the same place."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import pi

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from treadle import relax, te, tir
from treadle.dtype import BOOL, FLOAT32, DataType
from treadle.frontend.building.arithmetic import floor_mod, where
from treadle.frontend.building.builder import Builder, precise_dtype
from treadle.frontend.building.values import Value
from treadle.frontend.torch.numbers import as_tensor, kind_of
from treadle.frontend.torch.registry import Operand, converts
from treadle.frontend.torch.tensors import read_dtype, torch_dtype
from treadle.relax import op
from treadle.te.procedure import Procedure
from treadle.te.topi.shapes import is_constant, size
from treadle.tir import PrimExpr, Select, math

_Build = Callable[..., relax.Expr]
_ON_TRUTHS: dict[_Build, _Build] = {
    **dict.fromkeys([op.add, op.maximum, op.bitwise_or], op.logical_or),
    **dict.fromkeys([op.multiply, op.minimum, op.bitwise_and], op.logical_and),
    op.bitwise_xor: op.logical_xor,
    op.bitwise_not: op.logical_not,
}


def apply(b: Builder, build: _Build, dtype: DataType, *operands: Operand) -> Value:
    """A Relax operator, on operands that are first converted to `dtype`."""
    build = _ON_TRUTHS.get(build, build) if dtype.is_bool else build
    return b.elementwise(build, None, *(as_tensor(b, x, dtype) for x in operands))


def _working(dtype: DataType, *operands: Operand) -> DataType:
    """PyTorch does not round a number to a short float before it computes with it."""
    has_number = any(not isinstance(x, Value) or x.dtype != dtype for x in operands)
    return precise_dtype(dtype) if has_number else dtype


def _operator(names: str, build: _Build) -> None:
    @converts(names)
    def convert(b: Builder, *operands: Operand, dtype: DataType) -> Value:
        return apply(b, build, _working(dtype, *operands), *operands)


def formula(names: str, element: Callable[..., PrimExpr]) -> None:
    """Register an operator by what it does to one element of each operand."""

    @converts(names)
    def convert(b: Builder, *operands: Operand, dtype: DataType) -> Value:
        tensors = (as_tensor(b, x, _working(dtype, *operands)) for x in operands)
        return b.map(names.split()[0].partition(".")[0], element, *tensors)


def _both(*names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


for _name in (
    *("abs", "exp", "log", "sqrt", "rsqrt", "erf", "sigmoid", "square", "bitwise_not"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    "atanh",
):
    _operator(_name, getattr(op, _name))
for _name in ("and", "or", "xor"):
    _operator(_both(f"bitwise_{_name}", f"__{_name}__"), getattr(op, f"bitwise_{_name}"))
    _operator(f"logical_{_name}", getattr(op, f"logical_{_name}"))
_operator("neg", op.negative)
_operator("logical_not", op.logical_not)
_operator(_both("mul"), op.multiply)
_operator("maximum max.other", op.maximum)
_operator("minimum min.other", op.minimum)
_operator(_both("fmod"), op.mod)
_operator("floor_divide floor_divide.Scalar", op.floor_divide)
_operator(f"{_both('__lshift__')} bitwise_left_shift.Tensor", op.left_shift)
_operator(f"{_both('__rshift__')} bitwise_right_shift.Tensor", op.right_shift)

for _name in ("log1p", "log2", "log10", "exp2", "atan2", "hypot", "nextafter"):
    formula(_name, getattr(math, _name))
formula("expm1", math.expm1)
formula(_both("copysign"), math.copysign)
formula("sign sgn", lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))
formula(
    f"{_both('remainder')} remainder.Scalar_Tensor",
    lambda x, y: floor_mod(x, y) if x.dtype.is_float else tir.op.floormod(x, y),
)


@converts("angle")
def angle(b: Builder, x: Value, *, dtype: DataType) -> Value:
    with unset_fake_temporarily():  # the angle of -0.0 is 0 in PyTorch 2.13, and π in 2.16
        takes_sign_bit = bool(torch.tensor(-0.0, device="cpu").angle())

    def element(x: PrimExpr) -> PrimExpr:
        sign = math.copysign(tir.const(1, x.dtype), x) if takes_sign_bit else x
        return Select(math.isnan(x), x, (sign < 0).astype(x.dtype) * pi)

    return b.map("angle", element, b.cast(x, dtype))


@converts("round.decimals")
def round_to(b: Builder, x: Value, *, decimals: int) -> Value:
    """A power of ten is exact where its reciprocal is not."""

    def element(x: PrimExpr) -> PrimExpr:
        scale = tir.const(float(f"1e{abs(decimals)}"), x.dtype)
        if decimals < 0:
            return math.nearbyint(x / scale) * scale
        return math.nearbyint(x * scale) / scale

    return b.map("round", element, x) if x.dtype.is_float else x


def _euclid(x: te.Tensor, y: te.Tensor) -> te.Tensor:
    code = Procedure("gcd")
    result = code.output(x.shape, x.dtype)
    with code.grid(x.shape, 16) as i:
        larger, smaller = code.cell("larger", x(*i)), code.cell("smaller", y(*i))
        with code.while_loop(smaller[0] != 0):
            rest = code.let("rest", tir.op.truncmod(larger[0], smaller[0]))
            larger[0] = smaller[0]
            smaller[0] = rest
        result[i] = math.abs(larger[0]).astype(x.dtype)
    return code.tensors()[0]


@converts("gcd")
def greatest_divisor(b: Builder, x: Value, y: Value, *, dtype: DataType) -> Value:
    shape = b.broadcast([x.shape, y.shape])
    return b.kernel(_euclid, *(b.expand(b.cast(value, dtype), shape) for value in (x, y)))


@converts("lcm")
def least_multiple(b: Builder, x: Value, y: Value, *, dtype: DataType) -> Value:
    share = apply(b, op.divide, dtype, x, greatest_divisor(b, x, y, dtype=dtype))
    return b.call(op.abs, apply(b, op.multiply, dtype, share, y))


def _rounding(name: str) -> None:
    converts(name)(lambda b, x: b.call(getattr(op, name), x) if x.dtype.is_float else x)


def _test(name: str) -> None:
    converts(name)(lambda b, x: b.call(getattr(op, name), x if x.dtype.is_float else _real(b, x)))


def _real(b: Builder, x: Value) -> Value:
    return b.cast(x, FLOAT32)


for _name in ("ceil", "floor", "round", "trunc"):
    _rounding(_name)
for _name in ("isnan", "isinf", "isfinite"):
    _test(_name)


def _sum(names: str, build: _Build, is_swapped: bool = False) -> None:
    @converts(names)
    def convert(
        b: Builder, x: Operand, y: Operand, alpha: Operand = 1, *, dtype: DataType
    ) -> Value:
        x, y = (y, x) if is_swapped else (x, y)
        dtype = _working(dtype, x, y) if _is_one(alpha) else precise_dtype(dtype)
        return apply(b, build, dtype, x, scaled(b, y, alpha, dtype))


def _is_one(factor: Operand) -> bool:
    return isinstance(factor, int | float) and factor == 1


def scaled(b: Builder, x: Operand, factor: Operand, dtype: DataType) -> Operand:
    return x if _is_one(factor) else apply(b, op.multiply, dtype, x, factor)


_sum(_both("add"), op.add)
_sum(_both("sub"), op.subtract)
_sum(_both("rsub"), op.subtract, is_swapped=True)


@converts(f"{_both('div', 'true_divide')} div.Tensor_mode div.Scalar_mode")
def divide(
    b: Builder, x: Operand, y: Operand, *, rounding_mode: str | None = None, dtype: DataType
) -> Value:
    """PyTorch divides short floats by a lone element in float32, and rounds only at the end."""
    build = op.floor_divide if rounding_mode == "floor" else op.divide
    is_lone = isinstance(y, Value) and is_constant(size(y.shape), 1)
    result = apply(b, build, precise_dtype(dtype) if is_lone else _working(dtype, x, y), x, y)
    return b.call(op.trunc, result) if rounding_mode == "trunc" and dtype.is_float else result


@converts("reciprocal")
def reciprocal(b: Builder, x: Value, *, dtype: DataType) -> Value:
    return apply(b, op.divide, dtype, 1, x)


@converts("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(b: Builder, base: Operand, exponent: Operand, *, dtype: DataType) -> Value:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return apply(b, op.sqrt if exponent > 0 else op.rsqrt, dtype, base)
    return apply(b, op.power, _working(dtype, base, exponent), base, exponent)


def promoted(x: Operand, y: Operand) -> DataType:
    """PyTorch's rule, in which numbers count for less than tensors, and scalars than arrays."""

    def specimen(operand: Operand) -> object:
        dtype = torch_dtype(kind_of(operand))
        if isinstance(operand, Value):
            return torch.zeros([1] * min(operand.rank, 1), dtype=dtype, device="meta")
        return 1.0 if dtype.is_floating_point else True if dtype == torch.bool else 1

    return read_dtype(torch.result_type(specimen(x), specimen(y)))


def _comparison(name: str, build: _Build) -> None:
    converts(_both(name))(lambda b, x, y: apply(b, build, promoted(x, y), x, y))


_comparison("eq", op.equal)
_comparison("ne", op.not_equal)
_comparison("lt", op.less)
_comparison("le", op.less_equal)
_comparison("gt", op.greater)
_comparison("ge", op.greater_equal)


@converts("where.self where.Scalar where.ScalarSelf where.ScalarOther")
def choose(b: Builder, condition: Value, x: Operand, y: Operand, *, dtype: DataType) -> Value:
    return where(b, b.cast(condition, BOOL), as_tensor(b, x, dtype), as_tensor(b, y, dtype))


@converts(_both("masked_fill"))
def masked_fill(b: Builder, x: Value, mask: Value, fill: Operand) -> Value:
    return choose(b, mask, fill, x, dtype=x.dtype)


@converts("clamp clamp.Tensor clip clip.Tensor hardtanh clamp_min clamp_min.Tensor")
def clamp(
    b: Builder, x: Value, low: Operand | None, high: Operand | None = None, *, dtype: DataType
) -> Value:
    for bound, build in (low, op.maximum), (high, op.minimum):
        x = x if bound is None else apply(b, build, dtype, x, bound)
    return x


@converts("clamp_max clamp_max.Tensor")
def clamp_above(b: Builder, x: Value, high: Operand, *, dtype: DataType) -> Value:
    return clamp(b, x, None, high, dtype=dtype)


def _skipping_nan(is_better: Callable[..., PrimExpr]) -> Callable[..., PrimExpr]:
    return lambda x, y: Select(tir.op.any(is_better(x, y), tir.op.not_equal(y, y)), x, y)


formula("fmax", _skipping_nan(operator.gt))
formula("fmin", _skipping_nan(operator.lt))
