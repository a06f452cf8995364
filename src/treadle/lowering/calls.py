"""Makes the kernels of a module fit to call each other. Each is then lowered on its own."""

from __future__ import annotations

from collections.abc import Mapping

from treadle import tir
from treadle.dtype import VOID, DataType
from treadle.errors import BadKeyError, BadTypeError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.ir.type import PrimType
from treadle.lowering.signature import size_parameters
from treadle.lowering.statements import rewrite_statements
from treadle.tir import Call, PrimExpr, PrimFunc, Stmt, builtin
from treadle.tir.intrinsics import INTRINSICS

_EXTERNAL = builtin.CALL_EXTERN, builtin.CALL_PURE_EXTERN


def connect_kernels(kernels: Mapping[str, PrimFunc]) -> dict[str, PrimFunc]:
    """Check each call against its callee. A kernel that returns a value gains a last parameter.

    `call_extern` of a kernel's `global_symbol` is a call of that kernel.
    """
    calls = {name: find(Call, func.body) for name, func in kernels.items()}
    results = {name: _result_type(name, func, calls[name]) for name, func in kernels.items()}
    symbols = {
        f.attrs["global_symbol"]: n for n, f in kernels.items() if "global_symbol" in f.attrs
    }

    def connected(call: Node) -> Node | None:
        match call:
            case Call(op=GlobalVar(name_hint=name), args=args):
                if name not in kernels:
                    raise BadKeyError(f"a kernel calls {name}, which is no PrimFunc of the module")
            case Call(args=[tir.StringImm(value=symbol), *args]) if (
                call.op in _EXTERNAL and symbol in symbols
            ):
                name = symbols[symbol]
            case _:
                return None
        direct = Call(results[name], GlobalVar(name), _arguments(name, kernels[name], list(args)))
        return direct if VOID in (call.dtype, direct.dtype) else direct.astype(call.dtype)

    return {
        name: _storing_result(
            func.with_body(rewrite(func.body, connected))
            if any(connected(call) is not None for call in calls[name])
            else func,
            results[name],
        )
        for name, func in kernels.items()
    }


def _result_type(name: str, func: PrimFunc, calls: list[Call]) -> DataType:
    dtypes = {call.args[0].dtype for call in calls if call.op is builtin.RET}
    if dtypes and isinstance(func.ret_type, PrimType):
        return func.ret_type.dtype
    if len(dtypes) > 1:
        raise BadTypeError(f"{name} must return values of one type, not of {sorted(dtypes)}")
    return dtypes.pop() if dtypes else VOID


def _arguments(name: str, callee: PrimFunc, args: list[PrimExpr]) -> list[PrimExpr]:
    if len(args) != len(callee.params):
        raise BadTypeError(f"{name} takes {len(callee.params)} arguments, not {len(args)}")
    for size in size_parameters(callee):
        raise UnsupportedError(
            f"a kernel passes {name} pointers without shapes, so its size {size.name!r} has to be "
            "a parameter"
        )
    for param, arg in zip(callee.params, args, strict=True):
        wanted, given = param.dtype, arg.dtype
        if (wanted.is_handle, wanted.lanes) != (given.is_handle, given.lanes):
            raise BadTypeError(
                f"{param.name} of {name} is {wanted}, but is given {given or 'void'}"
            )
    return [arg.astype(param.dtype) for param, arg in zip(callee.params, args, strict=True)]


def _storing_result(func: PrimFunc, dtype: DataType) -> PrimFunc:
    if dtype.is_void:
        return func
    result = tir.decl_buffer([], dtype, "result")

    def stored(stmt: Stmt) -> Stmt | None:
        match stmt:
            case tir.Evaluate(value=Call(op=builtin.RET, args=[value])):
                leave = tir.Evaluate(INTRINSICS["thread_return"]())
                return tir.SeqStmt([tir.BufferStore(result, value.astype(dtype), []), leave])
        return None

    zeroed = tir.BufferStore(result, tir.const(0).astype(dtype), [])
    body = tir.sequence([zeroed, rewrite_statements(func.body, stored)])
    return PrimFunc([*func.params, result], body, None, func.buffer_map, func.attrs)
