"""The instructions for each operation on values. This is where the numeric contract is kept.

Float sums and products may fuse into FMAs and do nothing else that changes a value. No integer
operation traps or is undefined: they wrap, and a division by zero gives the quotient zero.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.codegen.llvm.builder import FunctionBuilder, Value
from treadle.codegen.llvm.conversions import rounded
from treadle.codegen.llvm.types import constant, mangled, register_type
from treadle.dtype import BOOL, DataType
from treadle.errors import BadTypeError

_PLAIN: dict[type, str] = {
    tir.Add: "add",
    tir.Sub: "sub",
    tir.Mul: "mul",
    tir.And: "and",
    tir.Or: "or",
}


def binary(
    out: FunctionBuilder, kind: type, dtype: DataType, a: Value, b: Value, naturals: Sequence[bool]
) -> Value:
    """The operation of a node class, on operands of type `dtype`.

    For a division, `naturals` says of each operand whether it is known not to be negative.
    """
    if dtype.is_int and kind in _PLAIN:
        return out.plain(_PLAIN[kind], dtype, a, b)
    if issubclass(kind, tir.CmpExpr):
        return out.compare(kind.__name__.lower(), dtype, a, b)
    if dtype.is_handle:
        raise BadTypeError(f"{kind.__name__} takes numbers; use handle_add_byte_offset on a handle")
    if dtype.is_float:
        return rounded(out, _real(out, kind, dtype, a, b), dtype)
    if kind in _PLAIN:  # on bools
        return out.plain("or" if kind is tir.Add else _PLAIN[kind], dtype, a, b)
    if kind in (tir.Min, tir.Max):
        return out.intrinsic(
            f"{'s' if dtype.is_signed else 'u'}{kind.__name__.lower()}", dtype, a, b
        )
    if kind is tir.FloorMod and isinstance(b, int) and b > 0 and b.bit_count() == 1:
        return a % b if isinstance(a, int) else out.plain("and", dtype, a, b - 1)
    quotient = _quotient(out, dtype, a, b, kind in (tir.FloorDiv, tir.FloorMod), naturals)
    if kind in (tir.Div, tir.FloorDiv):
        return quotient
    return out.plain("sub", dtype, a, out.plain("mul", dtype, quotient, b))


def _real(out: FunctionBuilder, kind: type, dtype: DataType, a: Value, b: Value) -> Value:
    if kind in _PLAIN:
        return out.plain(f"f{_PLAIN[kind]} contract", dtype, a, b)
    if kind in (tir.Min, tir.Max):
        if _is_literal(a):
            a, b = b, a
        if not _is_literal(b):  # LLVM tests the first operand for NaN, and `a` may be a total
            held = register_type(dtype)
            name = f"@llvm.{kind.__name__.lower()}imum.{mangled(held)}"
            out.module.declare(name, held, [held, held])
            return out.invoke(name, f"nsz {held}", [(held, b), (held, a)], pure=True)
        # This is one instruction on x86, and gives `a` if either is NaN.
        beats = out.compare("lt" if kind is tir.Min else "gt", dtype, b, a)
        best = out.select(beats, dtype, b, a)
        return out.select(out.plain("fcmp uno", dtype, b, b), dtype, b, best)
    if kind in (tir.Div, tir.FloorDiv):
        quotient = out.plain("fdiv", dtype, a, b)
        if kind is tir.Div:
            return quotient
        return out.intrinsic("floor", dtype, rounded(out, quotient, dtype))
    remainder = out.plain("frem", dtype, a, b)
    if kind is tir.Mod:
        return remainder
    wrong_sign = _opposes(out, dtype, remainder, b)
    return out.select(wrong_sign, dtype, out.plain("fadd", dtype, remainder, b), remainder)


def _opposes(out: FunctionBuilder, dtype: DataType, remainder: Value, divisor: Value) -> Value:
    """Whether a remainder is not zero, and differs in sign from the divisor."""
    zero, test = constant(0, dtype), BOOL.with_lanes(dtype.lanes)
    signs = [out.compare("lt", dtype, x, zero) for x in (remainder, divisor)]
    nonzero = out.compare("ne", dtype, remainder, zero)
    return out.plain("and", test, out.plain("xor", test, *signs), nonzero)


def _quotient(
    out: FunctionBuilder,
    dtype: DataType,
    a: Value,
    b: Value,
    floors: bool,
    naturals: Sequence[bool],
) -> Value:
    """It divides magnitudes, which cannot overflow, so that LLVM may hoist it out of a loop."""
    zero, one = constant(0, dtype), constant(1, dtype)
    is_positive = isinstance(b, int) and b > 0
    if isinstance(b, int) and b > 0:
        if isinstance(a, int) and a >= 0:
            return a // b
        if dtype.is_signed and not floors:
            return out.plain("sdiv", dtype, a, b)
        if b.bit_count() == 1:
            return out.plain("ashr" if dtype.is_signed else "lshr", dtype, a, b.bit_length() - 1)

    def divided(a: Value, b: Value) -> Value:
        return out.plain(
            "udiv", dtype, a, b if is_positive else out.intrinsic("umax", dtype, b, one)
        )

    def sign(x: Value) -> Value:
        """All ones if it is negative."""
        return out.plain("ashr", dtype, x, constant(dtype.bits - 1, dtype))

    def flipped(x: Value, mask: Value) -> Value:
        return out.plain("xor", dtype, x, mask)

    if not dtype.is_signed or all(naturals):
        quotient = divided(a, b)
    elif floors and (is_positive or naturals[1]):  # a // b is ~(~a / b) for a < 0
        quotient = flipped(divided(flipped(a, sign(a)), b), sign(a))
    else:
        sizes = [out.plain("sub", dtype, flipped(x, sign(x)), sign(x)) for x in (a, b)]
        negative = flipped(sign(a), sign(b))
        if floors:  # a negative quotient is ~((|a| - 1) / |b|)
            negative = out.select(out.compare("eq", dtype, a, zero), dtype, zero, negative)
            less = out.plain("add", dtype, sizes[0], negative)
            quotient = flipped(divided(less, sizes[1]), negative)
        else:
            quotient = out.plain("sub", dtype, flipped(divided(*sizes), negative), negative)
    if is_positive:
        return quotient
    return out.select(out.compare("eq", dtype, b, zero), dtype, zero, quotient)


def _is_literal(value: Value) -> bool:
    return not str(value).startswith("%")
