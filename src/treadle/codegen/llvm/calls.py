"""Code for calls of other kernels, of C, of Python, and of LLVM's own intrinsics."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.codegen.llvm.builder import FunctionBuilder, Typed, Value
from treadle.codegen.llvm.conversions import cast, loaded
from treadle.codegen.llvm.failures import Failures
from treadle.codegen.llvm.types import (
    is_narrow_float,
    memory_type,
    quoted,
    register_type,
    vector_of,
)
from treadle.dtype import INT32, INT64, DataType
from treadle.errors import BadTypeError, UnsupportedError
from treadle.runtime.callbacks import CALL_PYTHON

_VARIADIC = {"printf": 1, "dprintf": 2, "fprintf": 2, "sprintf": 2, "snprintf": 3}
"""The C library's functions with a `...`, and how many parameters come before that."""


def call_kernel(
    out: FunctionBuilder, failures: Failures, name: str, call: tir.Call, operands: Sequence[Value]
) -> Value:
    """A kernel that returns a value stores it through one more pointer."""
    arguments = [("ptr", "%fault"), *_typed(call.args, operands)]
    if not call.dtype.is_void:
        arguments.append(("ptr", out.slot(memory_type(call.dtype))))
    failures.check_status(out.call(out.module.kernel_symbol(name), "i32", arguments))
    if call.dtype.is_void:
        return 0
    result = out.value(f"load {memory_type(call.dtype)}, ptr {arguments[-1][1]}, align 1")
    return loaded(out, result, call.dtype)


def call_c(out: FunctionBuilder, call: tir.Call, operands: Sequence[Value]) -> Value:
    name = _callee(call)
    if name.startswith("llvm."):
        return call_llvm(out, call, operands)
    for dtype in filter(is_narrow_float, [call.dtype, *(arg.dtype for arg in call.args)]):
        raise UnsupportedError(f"C has no {dtype}: cast it to float32 to call {name}")
    fixed, arguments = _VARIADIC.get(name, len(operands)), []
    for position, (arg, value) in enumerate(zip(call.args[1:], operands[1:], strict=True)):
        passed = _promoted(arg.dtype, is_variadic=position >= fixed)
        value = value if passed is arg.dtype else cast(out, value, arg.dtype, passed)
        arguments.append((register_type(passed), value))
    result = "void" if call.dtype.is_void else register_type(call.dtype)
    if name not in _VARIADIC:
        return out.call(_symbol(name), result, arguments)
    parameters = [*(kind for kind, _ in arguments[:fixed]), "..."]
    out.module.declare(_symbol(name), "i32", parameters)
    return out.invoke(_symbol(name), f"i32 ({', '.join(parameters)})", arguments)


def call_llvm(out: FunctionBuilder, call: tir.Call, operands: Sequence[Value]) -> Value:
    """It goes undeclared: LLVM then finds the overload, and refuses a name that it lacks."""
    if not (name := _callee(call)).startswith("llvm."):
        raise BadTypeError(f"the name of an intrinsic of LLVM starts with 'llvm.', not {name!r}")
    out.module.is_foreign = True
    pairs = zip(call.args[1:], operands[1:], strict=True)
    arguments = [(_own_type(arg.dtype), _exported(out, x, arg.dtype)) for arg, x in pairs]
    if call.dtype.is_void:
        return out.invoke(_symbol(name), "void", arguments)
    kind = _own_type(call.dtype)
    result = out.invoke(_symbol(name), kind, arguments)
    return out.convert("fpext", result, kind, register_type(call.dtype))


def _exported(out: FunctionBuilder, value: Value, dtype: DataType) -> Value:
    return out.convert("fptrunc", value, register_type(dtype), _own_type(dtype))


def call_python(out: FunctionBuilder, failures: Failures, operands: Sequence[Value]) -> Value:
    """The operands are a signature and words, as `runtime/callbacks.py` takes them."""
    words = out.slot(f"[{len(operands)} x i64]")
    for position, word in enumerate(operands[1:], 1):
        out.do(f"store i64 {word}, ptr {out.advanced(words, INT64, position)}")
    arguments = [("ptr", "%fault"), ("ptr", operands[0]), ("ptr", words)]
    failures.check_status(out.call(f"@{CALL_PYTHON}", "i32", arguments))
    return out.value(f"load i64, ptr {words}")


def _typed(args: Sequence[tir.PrimExpr], operands: Sequence[Value]) -> list[Typed]:
    return [(register_type(arg.dtype), x) for arg, x in zip(args, operands, strict=True)]


def _callee(call: tir.Call) -> str:
    if not (call.args and isinstance(call.args[0], tir.StringImm)):
        raise BadTypeError(f"{call.op} takes the name of a function first")
    return call.args[0].value


def _symbol(name: str) -> str:
    return f"@{name}" if name.isascii() and name.isidentifier() else f'@"{quoted(name)}"'


def _promoted(dtype: DataType, is_variadic: bool) -> DataType:
    """The type in which C's calling convention passes an argument."""
    if dtype.lanes == 1 and not dtype.is_float and dtype.bits < 32:
        return INT32
    return DataType("float64") if is_variadic and dtype == "float32" else dtype


def _own_type(dtype: DataType) -> str:
    """LLVM's type for exactly these values. It differs from a register's for 16-bit floats."""
    element = {"float16": "half", "bfloat16": "bfloat"}.get(dtype.scalar)
    return register_type(dtype) if element is None else vector_of(element, dtype.lanes)
