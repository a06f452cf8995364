"""Rewrites pointers, hints, calls of Python and guarding connectives as plainer intrinsics."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from treadle import tir
from treadle.dtype import BOOL, INT64, DataType
from treadle.errors import BadTypeError
from treadle.ir.expr import Op
from treadle.ir.node import Node
from treadle.ir.transform import PassContext
from treadle.ir.traversal import find, rewrite, walk
from treadle.tir import Call, PrimExpr, Stmt, builtin, op
from treadle.tir.stmt import no_op

_drops_asserts = PassContext.declare_option("tir.disable_assert", False)
_UNDEF, _MAKE_ARRAY, _MAKE_SHAPE = (
    Op.get(f"tir.{name}") for name in ("undef", "tvm_stack_make_array", "tvm_stack_make_shape")
)


def lower_builtins(body: Stmt) -> Stmt:
    def lowered(node: Node) -> Node | None:
        if isinstance(node, Call) and node.op in _RULES:
            return _RULES[node.op](node)
        if isinstance(node, tir.And | tir.Or) and node.dtype is BOOL and _guards(node.a, node.b):
            choices = (node.b, False) if isinstance(node, tir.And) else (True, node.b)
            return op.if_then_else(node.a, *choices)
        return node.body if isinstance(node, tir.AssertStmt) and _drops_asserts() else None

    def unwritten(node: Node) -> Node | None:
        is_store = isinstance(node, tir.BufferStore)
        return no_op() if is_store and builtin.is_call(node.value, _UNDEF) else None  # type: ignore[attr-defined]

    return rewrite(body, lowered, before=unwritten)  # type: ignore[no-any-return]


def _guards(first: PrimExpr, second: PrimExpr) -> bool:
    """Whether `first` tests something that `second` indexes with, as in `i < n and A[i] > 0`.

    Then `second` runs only if it has to. Any other pair is cheaper with no branch or mask.
    """
    indexing = {
        part.buffer if isinstance(part, tir.BufferLoad) else part
        for load in find(tir.BufferLoad, second)
        for part in walk(*load.indices)
    }
    return bool(indexing) and any(
        (part.buffer if isinstance(part, tir.BufferLoad) else part) in indexing
        for part in walk(first, enter=lambda node: not isinstance(node, tir.BufferLoad))
        if isinstance(part, tir.BufferLoad | tir.Var)
    )


def _advanced(pointer: PrimExpr, count: PrimExpr, element: DataType) -> PrimExpr:
    distance = count.astype(INT64) * element.itemsize
    return builtin.call_intrin("handle", builtin.ADD_BYTES, pointer, distance)


def _call_python(call: Call) -> PrimExpr:
    """`runtime/callbacks.py` reads the signature and the words."""
    if not (call.args and isinstance(name := call.args[0], tir.StringImm)):
        raise BadTypeError("call_packed takes the name of a registered function first")
    passed = list(map(_passed, call.args[1:]))
    signature = json.dumps([name.value, call.dtype, [spec for spec, _ in passed]])
    words = [_word(value) for _, values in passed for value in values]
    answer = builtin.call_intrin(INT64, builtin.CALL_PYTHON, signature, *words)
    if call.dtype.is_float or call.dtype.is_handle:
        answer = builtin.reinterpret("float64" if call.dtype.is_float else "handle", answer)
    return answer if call.dtype.is_void else answer.astype(call.dtype)


def _passed(value: PrimExpr) -> tuple[dict[str, Any], Sequence[PrimExpr]]:
    """How an argument is described, and the scalars that make it up."""
    match value:
        case tir.StringImm():
            return {"dtype": "string"}, [value]
        case Call(args=[data, Call() as shape, strides, _, element, offset]) if (
            value.op is _MAKE_ARRAY
        ):
            steps = strides.args if isinstance(strides, Call) and strides.op is _MAKE_SHAPE else ()
            spec = {"dtype": element.dtype, "rank": len(shape.args), "strided": bool(steps)}
            return spec, [_advanced(data, offset, element.dtype), *shape.args, *steps]
    if value.dtype.lanes != 1:
        raise BadTypeError(f"call_packed passes scalars, strings and buffers, not {value.dtype}")
    return {"dtype": value.dtype}, [value]


def _word(value: PrimExpr) -> PrimExpr:
    if value.dtype.is_float:
        return builtin.reinterpret(INT64, value.astype("float64"))
    return builtin.reinterpret(INT64, value) if value.dtype.is_handle else value.astype(INT64)


def _access_ptr(call: Call) -> PrimExpr:
    element, data, offset, *_ = call.args
    return _advanced(data, offset, element.dtype)


_RULES: dict[object, Callable[[Call], PrimExpr]] = {
    builtin.LIKELY: lambda call: call.args[0],
    Op.get("tir.tvm_thread_invariant"): lambda call: call.args[0],
    Op.get("tir.assume"): lambda call: tir.const(True),
    _UNDEF: lambda call: tir.const(0, call.dtype),
    Op.get("tir.isnullptr"): lambda call: op.equal(_word(call.args[0]), 0),
    Op.get("tir.tvm_access_ptr"): _access_ptr,
    Op.get("tir.tvm_call_packed"): _call_python,
}
