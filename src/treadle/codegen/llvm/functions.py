"""The lanewise intrinsics of TensorIR: one of LLVM's, a few instructions, or the C library's."""

from __future__ import annotations

from collections.abc import Callable

from treadle.codegen.llvm.arithmetic import Arithmetic
from treadle.codegen.llvm.builder import Value
from treadle.codegen.llvm.types import constant, mangled, register_type
from treadle.dtype import DataType
from treadle.errors import UnsupportedError

_Emitter = Callable[..., Value]
"""Takes the builder, the operands' dtype, and the operands."""


def _llvm(name: str) -> _Emitter:
    return lambda out, dtype, *operands: out.intrinsic(name, dtype, *operands)


def _instruction(opcode: str) -> _Emitter:
    return lambda out, dtype, a, b: out.plain(opcode, dtype, a, b)


def _libm(name: str) -> _Emitter:
    def emit(out: Arithmetic, dtype: DataType, *operands: Value) -> Value:
        kind = register_type(dtype.scalar)
        symbol = f"@{name}{'f' if kind == 'float' else ''}"
        lanes: list[Value] = [
            out.call(symbol, kind, [(kind, out.lane(x, dtype, lane)) for x in operands], pure=True)
            for lane in range(dtype.lanes)
        ]
        return out.from_lanes(lanes, dtype)

    return emit


def _shift(left: bool) -> _Emitter:
    """A shift by the width or more moves every bit out, where LLVM's would be undefined."""

    def emit(out: Arithmetic, dtype: DataType, a: Value, b: Value) -> Value:
        widest = constant(dtype.bits - 1, dtype)
        if dtype.is_signed and not left:
            return out.plain("ashr", dtype, a, out.intrinsic("umin", dtype, b, widest))
        shifted = out.plain("shl" if left else "lshr", dtype, a, b)
        return out.select(
            out.plain("icmp ule", dtype, b, widest), dtype, shifted, constant(0, dtype)
        )

    return emit


def _reciprocal(out: Arithmetic, dtype: DataType, x: Value) -> Value:
    return out.plain("fdiv", dtype, constant(1, dtype), x)


def _sigmoid(out: Arithmetic, dtype: DataType, x: Value) -> Value:
    exponential = _libm("exp")(out, dtype, out.plain("fsub", dtype, constant(0, dtype), x))
    return _reciprocal(out, dtype, out.plain("fadd", dtype, exponential, constant(1, dtype)))


def _leading_zeros(out: Arithmetic, dtype: DataType, x: Value) -> Value:
    kind = register_type(dtype)
    return out.call(f"@llvm.ctlz.{mangled(kind)}", kind, [(kind, x), ("i1", "false")], pure=True)


_FROM_LLVM = "sqrt fabs floor ceil trunc round copysign pow"
_FROM_LIBM = """exp exp2 exp10 log log2 log10 log1p erf sin cos tan asin acos atan atan2 sinh cosh
    tanh asinh acosh atanh hypot nextafter"""

_EMITTERS: dict[str, _Emitter] = {
    **{name: _llvm(name) for name in _FROM_LLVM.split()},
    **{name: _libm(name) for name in _FROM_LIBM.split()},
    "nearbyint": _llvm("nearbyint"),
    "fmod": _instruction("frem"),
    "rsqrt": lambda out, dtype, x: _reciprocal(out, dtype, out.intrinsic("sqrt", dtype, x)),
    "sigmoid": _sigmoid,
    "isnan": lambda out, dtype, x: out.plain("fcmp uno", dtype, x, x),
    "popcount": _llvm("ctpop"),
    "clz": _leading_zeros,
    "bitwise_and": _instruction("and"),
    "bitwise_or": _instruction("or"),
    "bitwise_xor": _instruction("xor"),
    "bitwise_not": lambda out, dtype, x: out.plain("xor", dtype, x, constant(-1, dtype)),
    "shift_left": _shift(left=True),
    "shift_right": _shift(left=False),
}


def emit_function(out: Arithmetic, name: str, dtype: DataType, operands: list[Value]) -> Value:
    emit = _EMITTERS.get(name.removeprefix("tir."))
    if emit is None:
        raise UnsupportedError(f"Treadle cannot generate CPU code for the intrinsic {name}")
    return emit(out, dtype, *operands)
