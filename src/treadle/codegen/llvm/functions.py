"""The lanewise intrinsics of TensorIR: one of LLVM's, a few instructions, or the C library's."""

from __future__ import annotations

from collections.abc import Callable

from treadle import tir
from treadle.codegen.llvm.builder import FunctionBuilder, Value
from treadle.codegen.llvm.conversions import cast, rounded
from treadle.codegen.llvm.types import constant, mangled, register_type
from treadle.dtype import BOOL, FLOAT64, INT32, DataType
from treadle.errors import UnsupportedError
from treadle.ir.expr import Op

_Emitter = Callable[..., Value]
"""Takes the builder, the operands' dtype, and the operands."""


def _llvm(name: str) -> _Emitter:
    return lambda out, dtype, *operands: out.intrinsic(name, dtype, *operands)


def _instruction(opcode: str) -> _Emitter:
    return lambda out, dtype, a, b: out.plain(opcode, dtype, a, b)


def _libm(name: str) -> _Emitter:
    def emit(out: FunctionBuilder, dtype: DataType, *operands: Value) -> Value:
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

    def emit(out: FunctionBuilder, dtype: DataType, a: Value, b: Value) -> Value:
        widest = constant(dtype.bits - 1, dtype)
        if dtype.is_signed and not left:
            return out.plain("ashr", dtype, a, out.intrinsic("umin", dtype, b, widest))
        shifted = out.plain("shl" if left else "lshr", dtype, a, b)
        return out.select(
            out.plain("icmp ule", dtype, b, widest), dtype, shifted, constant(0, dtype)
        )

    return emit


def _reciprocal(out: FunctionBuilder, dtype: DataType, x: Value) -> Value:
    return out.plain("fdiv", dtype, constant(1, dtype), x)


def _scaled(out: FunctionBuilder, dtype: DataType, x: Value, exponent: Value) -> Value:
    """`ldexp`, on doubles since Windows has no `ldexpf`. The exponent is an int32 by now."""
    wide, counts = FLOAT64.with_lanes(dtype.lanes), INT32.with_lanes(dtype.lanes)
    x = out.convert("fpext", x, register_type(dtype), register_type(wide))
    pairs = (
        [("double", out.lane(x, wide, lane)), ("i32", out.lane(exponent, counts, lane))]
        for lane in range(dtype.lanes)
    )
    scaled = out.from_lanes([out.call("@ldexp", "double", pair, pure=True) for pair in pairs], wide)
    return out.convert("fptrunc", scaled, register_type(wide), register_type(dtype))


def _leading_zeros(out: FunctionBuilder, dtype: DataType, x: Value) -> Value:
    kind = register_type(dtype)
    return out.call(f"@llvm.ctlz.{mangled(kind)}", kind, [(kind, x), ("i1", "false")], pure=True)


_ROUNDINGS = "floor ceil trunc round nearbyint"
_FROM_LIBM = """exp exp2 log log2 log10 log1p erf sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erfc lgamma expm1"""

_ON_FLOATS: dict[tuple[str, int], _Emitter] = {
    **{(name, 1): _llvm(name) for name in ["sqrt", "fabs", *_ROUNDINGS.split()]},
    **{(name, 1): _libm(name) for name in _FROM_LIBM.split()},
    **{(name, 2): _libm(name) for name in ("atan2", "hypot")},
    **{(name, 2): _llvm(name) for name in ("copysign", "pow")},
    ("rsqrt", 1): lambda out, dtype, x: _reciprocal(out, dtype, out.intrinsic("sqrt", dtype, x)),
    ("exp10", 1): lambda out, dtype, x: out.intrinsic("pow", dtype, constant(10, dtype), x),
    ("isnan", 1): lambda out, dtype, x: out.plain("fcmp uno", dtype, x, x),
    ("fmod", 2): _instruction("frem"),
    ("ldexp", 2): _scaled,
    ("fma", 3): _llvm("fma"),
}
"""By name and number of operands."""
_ON_INTEGERS: dict[tuple[str, int], _Emitter] = {
    ("popcount", 1): _llvm("ctpop"),
    ("clz", 1): _leading_zeros,
    ("bitwise_not", 1): lambda out, dtype, x: out.plain("xor", dtype, x, constant(-1, dtype)),
    **{(f"bitwise_{opcode}", 2): _instruction(opcode) for opcode in ("and", "or", "xor")},
    ("shift_left", 2): _shift(left=True),
    ("shift_right", 2): _shift(left=False),
}


def emit_function(out: FunctionBuilder, call: tir.Call, operands: list[Value]) -> Value:
    assert isinstance(call.op, Op)
    name, types = call.op.name.removeprefix("tir."), [arg.dtype for arg in call.args]
    dtype = types[0] if types else call.dtype
    emit = (_ON_FLOATS if dtype.is_float else _ON_INTEGERS).get((name, len(types)))
    if emit is None or dtype.is_handle or (len(set(types)) > 1 and emit is not _scaled):
        raise UnsupportedError(f"Treadle has no CPU code for {name}({', '.join(types)})")
    result = BOOL.with_lanes(dtype.lanes) if name == "isnan" else dtype
    value = rounded(out, emit(out, dtype, *operands), result)
    return value if result is call.dtype else cast(out, value, result, call.dtype)
