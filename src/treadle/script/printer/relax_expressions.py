"""Relax's expressions as text. An operator's spelling comes from the function that builds it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from treadle.ir.expr import Op
from treadle.ir.structural import structural_equal
from treadle.relax.conversion import const
from treadle.relax.distributed import DTensorStructInfo
from treadle.relax.expr import (
    Call,
    Constant,
    DataTypeImm,
    ExternFunc,
    PrimValue,
    ShapeExpr,
    StringImm,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.op.definition import Operator
from treadle.relax.struct_info import TupleStructInfo
from treadle.script.builder.calls import dist, operator_function
from treadle.script.printer.page import Page, quoted
from treadle.script.printer.struct_info import extent
from treadle.script.printer.text import call, listed, rebuilds, text, tupled

_Spelling = tuple[str, list[Any], dict[str, Any]]
"""The path of a function under `R`, with its positional and its keyword arguments."""


@text.register
def _variable(var: Var, page: Page) -> str:
    name = page.name_of(var)
    if name is None:
        scope = next(scope for scope in reversed(page.scopes) if not scope.leaks)
        info = var.struct_info_ and text(var.struct_info_, page)
        name = page.define(var, var.name_hint or "v", scope)
        page.declare(f"{name}: {info}" if info else name, scope)
    return page.marked(name, var)


@text.register
def _constant(node: Constant, page: Page) -> str:
    if not node.data.shape:
        value, dtype = node.data.array.item(), node.data.dtype
        if rebuilds(node, lambda: const(value, dtype)):
            return call(page.relax("const"), text(value, page), quoted(dtype))
        if rebuilds(node, lambda: dist.const(value, node.struct_info)):  # type: ignore[arg-type]
            return call(page.relax("dist.const"), text(value, page), text(node.struct_info, page))
    return page.stored(node)


@text.register
def _shape(node: ShapeExpr, page: Page) -> str:
    return call(page.relax("shape"), listed(extent(value, page) for value in node.values))


@text.register
def _prim_value(node: PrimValue, page: Page) -> str:
    return call(page.relax("prim_value"), extent(node.value, page))


@text.register
def _string(node: StringImm, page: Page) -> str:
    return call(page.relax("str"), quoted(node.value))


@text.register
def _dtype(node: DataTypeImm, page: Page) -> str:
    return call(page.relax("dtype"), text(node.value, page))


@text.register
def _tuple(node: Tuple, page: Page) -> str:
    fields = [text(field, page) for field in node.fields]
    return tupled(fields) if fields else call(page.relax("tuple"))


@text.register
def _field(node: TupleGetItem, page: Page) -> str:
    whole = text(node.tuple_value, page)
    if isinstance(node.tuple_value, Tuple) and node is not page.root:
        # Python would pick the field of a tuple display there and then.
        return call(page.relax("TupleGetItem"), whole, str(node.index))
    return f"{whole}[{node.index}]"


def _is_usual(func: ExternFunc) -> bool:
    return rebuilds(func, lambda: ExternFunc(func.global_symbol))


@text.register
def _extern(func: ExternFunc, page: Page) -> str:
    given = [] if _is_usual(func) else [text(func.struct_info_, page)]
    written = call(page.relax("ExternFunc"), quoted(func.global_symbol), *given)
    return call(f"{written}.with_attrs", text(func.attrs, page)) if func.attrs else written


@text.register
def _operator(node: Operator, page: Page) -> str:
    attrs = {key: text(value, page) for key, value in node.items()}
    return call(page.relax("op_attrs"), quoted(node.op.name), **attrs)


@text.register
def _call(node: Call, page: Page) -> str:
    attrs = dict(node.attrs.items()) if node.attrs is not None else {}
    infos = {"sinfo_args": tuple(node.sinfo_args)} if node.sinfo_args else {}
    if isinstance(node.op, Op):
        faithful = (s for s in _spellings(node, attrs) if _rebuilds_call(node, s))
        path, args, keywords = next(
            faithful, ("call_op", [node.op.name, *node.args], infos | attrs)
        )
        function = page.relax(path)
    elif isinstance(node.op, ExternFunc) or attrs or infos:
        function, keywords = page.relax("call_packed"), infos | attrs
        args = [_by_name(node.op), *node.args]
    else:
        function, args, keywords = text(node.op, page), list(node.args), {}
    written = [text(arg, page) for arg in args]
    named = {key: _keyword(key, value, page) for key, value in keywords.items()}
    return page.marked(call(function, *written, **named), node)


def _keyword(key: str, value: Any, page: Page) -> str:
    return tupled(text(x, page) for x in value) if key == "sinfo_args" else text(value, page)


def _by_name(callee: Any) -> Any:
    return callee.global_symbol if isinstance(callee, ExternFunc) and _is_usual(callee) else callee


@functools.cache
def _parameters(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).parameters


def _spellings(node: Call, attrs: dict[str, Any]) -> Iterator[_Spelling]:
    """The ways in which the operator's function may take what a call holds, the best first."""
    assert isinstance(node.op, Op)
    path, args = node.op.name.removeprefix("relax."), list(node.args)
    function = operator_function(path)
    if function is None:
        return
    parameters = _parameters(function)
    if "out_sinfo" in parameters and len(node.sinfo_args) == 1 and len(args) >= 2:
        (result,) = node.sinfo_args
        results = list(result.fields) if isinstance(result, TupleStructInfo) else result
        sizes = {"tir_vars": args[2]} if len(args) > 2 else {}
        for name in (f"dist.{path}", path) if _is_distributed(results) else (path,):
            for out in results, result:
                yield name, [_by_name(args[0]), args[1]], {"out_sinfo": out, **attrs, **sizes}
    if "format" in parameters:
        for position, arg in enumerate(args[:2]):
            yield path, args[:position] + args[position + 1 :], {"format": arg}
    if node.sinfo_args:
        attrs = {"sinfo_args": tuple(node.sinfo_args), **attrs}
    if args and isinstance(args[0], ExternFunc):
        yield path, [_by_name(args[0]), *args[1:]], attrs
    yield path, args, attrs


def _is_distributed(results: Any) -> bool:
    infos = results if isinstance(results, list) else [results]
    return any(isinstance(info, DTensorStructInfo) for info in infos)


def _rebuilds_call(node: Call, spelling: _Spelling) -> bool:
    path, args, keywords = spelling
    function = operator_function(path)
    given = [tuple(arg.fields) if isinstance(arg, Tuple) and arg.fields else arg for arg in args]
    return function is not None and rebuilds(node, lambda: function(*given, **keywords), _same_call)


def _same_call(built: Call, node: Call) -> bool:
    """Structural equality that does not look into the operands that the two share."""
    ours, theirs = ([x.op, x.attrs, x.sinfo_args, *x.args] for x in (built, node))
    return all(a is b or structural_equal(a, b) for a, b in zip(ours, theirs, strict=True))
