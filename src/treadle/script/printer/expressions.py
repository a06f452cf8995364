"""TensorIR's expressions, types and buffers as text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from treadle import tir
from treadle.dtype import FLOAT32, INT32, INT64
from treadle.ir.expr import GlobalVar
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import postorder
from treadle.ir.type import PointerType, PrimType, TupleType, Type
from treadle.script.builder.intrinsics import INTRINSICS, call_function
from treadle.script.printer.page import Page, Scope, quoted
from treadle.script.printer.text import call, listed, non_finite, rebuilds, text, tupled, write
from treadle.script.syntax import INFIXES, ITER_TYPE_NAMES, Precedence
from treadle.tir.buffer import AUTO_BROADCAST, point
from treadle.tir.op import add

_INFIX = {infix.kind: infix for infix in INFIXES}
_NAMED = {tir.Min: "min", tir.Max: "max", tir.Mod: "truncmod"}

_MAX_DEPTH, _MAX_LENGTH = 48, 8000
"""A larger expression is cut into named parts: Python's own parser refuses deep nesting."""


class _Term(NamedTuple):
    text: str
    precedence: Precedence = Precedence.ATOM
    depth: int = 0


def expr(root: tir.PrimExpr, page: Page) -> str:
    """An expression in a place that converts Python's numbers and strings to constants."""
    return _Writer(page).term(root).text


def exprs(roots: Sequence[tir.PrimExpr], page: Page) -> list[str]:
    return [expr(root, page) for root in roots]


class _Writer:
    """Writes one expression. Its parts are written first, so that nothing recurses far."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.done: dict[int, tuple[Node, _Term]] = {}

    def term(self, root: tir.PrimExpr) -> _Term:
        if id(root) not in self.done:
            for node in postorder(root, self._is_pending):
                if self._is_pending(node):
                    self.done[id(node)] = node, self._finished(node)  # type: ignore[arg-type]
        return self.done[id(root)][1]

    def _is_pending(self, node: Node) -> bool:
        return isinstance(node, tir.PrimExpr) and id(node) not in self.done

    def _finished(self, node: tir.PrimExpr) -> _Term:
        parts = () if node.is_atom else node.children()
        depth = 1 + max((self.done[id(p)][1].depth for p in parts if id(p) in self.done), default=0)
        written = self._write(node)
        term = _Term(written) if isinstance(written, str) else written
        is_large = not node.is_atom and (depth > _MAX_DEPTH or len(term.text) > _MAX_LENGTH)
        if is_large and (scope := self.page.scope_before_statement()):
            name = self.page.claim("part", scope)
            self.page.line(f"{name} = {call(self.page.tir('meta_var'), term.text)}", scope=scope)
            return _Term(name)
        return _Term(self.page.marked(term.text, node), term.precedence, depth)

    def __call__(self, node: tir.PrimExpr, at_least: int = 0) -> str:
        term = self.term(node)
        return term.text if term.precedence >= at_least else f"({term.text})"

    def _write(self, node: tir.PrimExpr) -> _Term | str:
        page = self.page
        match node:
            case tir.Var():
                return page.name_of(node) or _declare_variable(node, page)
            case tir.IntImm() if node.dtype is INT32:
                return str(node.value)
            case tir.IntImm() | tir.FloatImm():
                return _typed_constant(node, page)
            case tir.StringImm():
                return quoted(node.value)
            case tir.BinaryOpExpr():
                return self._binary(node)
            case tir.Not() if not isinstance(node.a, tir.IntImm):
                return _Term(f"not {self(node.a, Precedence.NOT)}", Precedence.NOT)
            case tir.Call():
                return self._call(node)
            case tir.BufferLoad():
                return self.access(node)
            case tir.ProducerLoad():
                name = node.producer.name  # type: ignore[attr-defined]
                return f"{name}[{', '.join(map(self, node.indices)) or '()'}]"
            case tir.Let():
                bound = f"{{{self(node.var)}: {self(node.value)}}}"
                return call(page.tir("Let"), self(node.body), where=bound)
        fields = (self._field(getattr(node, name)) for name in node.argument_names)
        return call(page.tir(type(node).__name__), *fields)

    def _field(self, value: Any) -> str:
        if isinstance(value, tuple):
            return listed(map(self._field, value))
        return self(value) if isinstance(value, tir.PrimExpr) else text(value, self.page)

    def _binary(self, node: tir.BinaryOpExpr) -> _Term | str:
        kind, operands = type(node), (node.a, node.b)
        infix = _INFIX.get(kind)
        build = infix.build if infix else INTRINSICS[_NAMED[kind]]
        constant = all(isinstance(x, tir.IntImm | tir.FloatImm | tir.StringImm) for x in operands)
        if constant or not rebuilds(node, partial(build, *operands), _same_parts):
            return call(self.page.tir(kind.__name__), *map(self, operands))
        if infix is None:
            return call(self.page.tir(_NAMED[kind]), *map(self._operand, operands))
        chains = infix.precedence is Precedence.COMPARISON
        left = self._operand(node.a, infix.precedence + chains)
        right = self._operand(node.b, infix.precedence + 1)
        return _Term(f"{left} {infix.symbol} {right}", infix.precedence)

    def _operand(self, node: tir.PrimExpr, at_least: int = 0) -> str:
        """An operand that is promoted to the other's type. Relax's are int64 without saying so."""
        if self.page.in_relax and isinstance(node, tir.IntImm) and node.dtype is INT64:
            return str(node.value)
        return self(node, at_least)

    def _call(self, node: tir.Call) -> str:
        page, args = self.page, list(map(self, node.args))
        dtype = text(node.dtype, page)
        if isinstance(node.op, GlobalVar):
            if call_function(node.op).dtype is node.dtype and _declares_result(node, page):
                return call(text(node.op, page), *args)
            return call(page.tir("Call"), dtype, text(node.op, page), listed(args))
        name = node.op.name.removeprefix("tir.")
        if (build := INTRINSICS.get(name)) is not None:
            given = list(map(_as_parsed, node.args))
            if rebuilds(node, partial(build, *given), _same_parts):
                return call(page.tir(name), *args)
            if rebuilds(node, partial(build, node.dtype, *given), _same_parts):
                return call(page.tir(name), dtype, *args)
            if rebuilds(node, partial(build, *given, dtype=node.dtype), _same_parts):
                return call(page.tir(name), *args, dtype=dtype)
        return call(page.tir("call_intrin"), dtype, quoted(node.op.name), *args)

    def access(self, node: tir.BufferLoad | tir.BufferStore) -> str:
        """A load, or the left side of an unmasked store."""
        name, parts = text(node.buffer, self.page), list(map(self, node.indices))
        if node.predicate is not None:
            return call(f"{name}.vload", listed(parts), predicate=self(node.predicate))
        if node.indices and isinstance(last := node.indices[-1], tir.Ramp) and last.stride == 1:
            ends = bounds(tir.Range.from_min_extent(last.base, last.lanes))
            subscript = ends and (*node.indices[:-1], slice(*ends))
            if ends and rebuilds(node.indices, lambda: node.buffer[subscript].as_expr().indices):
                parts[-1] = ":".join(map(self, ends))
        return f"{name}[{', '.join(parts) or '()'}]"


def store_target(store: tir.BufferStore, page: Page) -> str:
    return _Writer(page).access(store)


def _declares_result(node: tir.Call, page: Page) -> bool:
    """Whether the callee, as the parser will declare it, returns the type of this call."""
    if page.module is None or node.op not in page.module.functions:
        return True
    returned = getattr(page.module.functions[node.op], "ret_type", None)
    return bool(getattr(returned, "dtype", "") == node.dtype)


def _as_parsed(node: tir.PrimExpr) -> Any:
    """What a function receives when it is called with the text of `node`."""
    plain = isinstance(node, tir.StringImm) or (type(node) is tir.IntImm and node.dtype is INT32)
    return node.value if plain else node  # type: ignore[attr-defined]


def _same_parts(built: Any, node: Any) -> bool:
    """Structural equality that takes no time in the size of the operands."""
    if type(built) is not type(node) or built.dtype is not node.dtype:
        return False
    return all(
        a is b or (a.is_atom and structural_equal(a, b))
        for a, b in zip(built.children(), node.children(), strict=True)
    )


def _typed_constant(node: tir.IntImm | tir.FloatImm, page: Page) -> str:
    value = bool(node.value) if node.dtype.is_bool else node.value
    return call(page.tir(node.dtype), repr(value) if math.isfinite(value) else non_finite(value))


@text.register
def _expression(node: tir.PrimExpr, page: Page) -> str:
    if isinstance(node, tir.StringImm):
        return call(page.tir("StringImm"), quoted(node.value))
    return _typed_constant(node, page) if isinstance(node, tir.IntImm) else expr(node, page)


@write.register
def _lone_expression(node: tir.PrimExpr, page: Page) -> None:
    page.declares = page.options.verbose_expr
    page.line(expr(node, page))


@text.register
def _type(node: Type, page: Page) -> str:
    match node:
        case PrimType():
            return page.tir(node.dtype or "void")
        case PointerType(element_type=PrimType(dtype=dtype)):
            return call(page.tir("handle"), text(dtype, page), quoted(node.storage_scope))
        case TupleType():
            return call(page.tir("Tuple"), *(text(field, page) for field in node.fields))
    return page.stored(node)


def annotation(var: tir.Var, page: Page) -> str:
    """What follows the colon where a variable is a parameter, or is bound."""
    return _new_variable(var, page) if type(var) is tir.SizeVar else text(var.type_annotation, page)


def _new_variable(var: tir.Var, page: Page) -> str:
    function, _, arguments = text(var.type_annotation, page).partition("(")
    given = [arguments[:-1]] if arguments else []
    return call(function, *given, is_size_var="True" if type(var) is tir.SizeVar else None)


def define_variable(var: tir.Var, page: Page, scope: Scope | None = None) -> str:
    return page.define(var, var.name or "v", scope)


def _declare_variable(var: tir.Var, page: Page) -> str:
    name = define_variable(var, page, page.function)
    page.declare(f"{name} = {_new_variable(var, page)}", page.function)
    return name


def is_zero(value: tir.PrimExpr) -> bool:
    return isinstance(value, tir.IntImm) and value.value == 0


def bounds(span: tir.Range) -> tuple[tir.PrimExpr, tir.PrimExpr] | None:
    """A start and a stop from which the parser recovers the extent, if there are such."""
    start, extent = span.min, span.extent
    if is_zero(start):
        return start, extent
    if start.dtype is not extent.dtype:
        return None
    constant = isinstance(start, tir.IntImm) and isinstance(extent, tir.IntImm)
    return start, add(start, extent) if constant else tir.Add(start, extent)


def range_text(span: tir.Range, constructor: str, page: Page) -> str:
    ends = bounds(span)
    if ends is not None and rebuilds(span, partial(tir.Range, *ends)):
        return call(constructor, *exprs(ends, page))
    return call(f"{constructor}.from_min_extent", *exprs([span.min, span.extent], page))


@text.register
def _range(node: tir.Range, page: Page) -> str:
    return range_text(node, page.ir("Range"), page)


@text.register
def _iter_var(node: tir.IterVar, page: Page) -> str:
    var = expr(node.var, page)
    domain = "None" if node.dom is None else range_text(node.dom, page.tir("Range"), page)
    kind = quoted(ITER_TYPE_NAMES[node.iter_type])
    return call(page.tir("iter_var"), var, domain, kind, quoted(node.thread_tag))


def _lambda(
    params: Sequence[tir.Var], results: Sequence[tir.PrimExpr], page: Page, bare: bool = False
) -> str:
    """A function that returns a tuple; or with `bare`, its one result as it is."""
    with page.unbroken():
        names = [define_variable(var, page) for var in params]
        values = exprs(results, page)
    return (
        f"lambda {', '.join(names)}: {values[0] if bare and len(values) == 1 else tupled(values)}"
    )


@text.register
def _reducer(node: tir.CommReducer, page: Page) -> str:
    combiner = _lambda([*node.lhs, *node.rhs], node.result, page, bare=True)
    return call(page.tir("comm_reducer"), combiner, listed(exprs(node.identity_element, page)))


@text.register
def _index_map(node: tir.IndexMap, page: Page) -> str:
    dtypes = {var.dtype for var in node.initial_indices} or {INT64}
    if len(dtypes) > 1:
        return page.stored(node)
    mapping = _lambda(node.initial_indices, node.final_indices, page)
    inverse = text(node.inverse_index_map, page) if node.inverse_index_map else None
    dtype = None if INT64 in dtypes else quoted(*dtypes)
    return call(page.tir("index_map"), mapping, inverse_index_map=inverse, index_dtype=dtype)


@text.register
def _region(node: tir.BufferRegion, page: Page) -> str:
    name = text(node.buffer, page)
    items = [_subscript(span) for span in node.region]
    if rebuilds(node.region, lambda: tir.BufferRegion.coerce(node.buffer[items]).region):
        parts = (
            ":".join(exprs([x.start, x.stop], page)) if isinstance(x, slice) else expr(x, page)
            for x in items
        )
        return page.marked(f"{name}[{', '.join(parts) or '()'}]", node)
    spans = (range_text(span, page.tir("Range"), page) for span in node.region)
    return call(page.tir("BufferRegion"), name, listed(spans))


def _subscript(span: tir.Range) -> Any:
    if structural_equal(point(span.min).extent, span.extent):
        return span.min
    ends = bounds(span)
    return ends and slice(*ends)


@text.register
def _buffer(node: tir.Buffer, page: Page) -> str:
    """A buffer's name. One that nothing defines is declared as soon as what it uses is."""
    name = page.name_of(node)
    if name is None:
        scopes = map(page.scope_of, tir.variables(*node.children()))
        scope = max(scopes, key=lambda scope: scope.depth)
        name, declaration = define_buffer(node, page, "Buffer", scope=scope)
        page.declare(f"{name} = {declaration}", scope)
    return page.marked(name, node)


def define_buffer(
    buffer: tir.Buffer,
    page: Page,
    function: str,
    *leading: str,
    scope: Scope | None = None,
    owns_data: bool = True,
) -> tuple[str, str]:
    """Name a buffer. Return the name, and the call of `T.<function>` that makes the buffer."""
    plain = tir.decl_buffer(buffer.shape, buffer.dtype, scope=buffer.scope())
    arguments = [*leading, tupled(exprs(buffer.shape, page))]
    if buffer.dtype is not FLOAT32:
        arguments.append(text(buffer.dtype, page))
    name = page.define(buffer, buffer.name or "buffer", scope)
    offset = buffer.elem_offset
    keywords: dict[str, str | None] = {}

    def is_implied(var: tir.PrimExpr, kind: Type) -> bool:
        return type(var) is tir.Var and not page.name_of(var) and var.type_annotation == kind

    if owns_data and is_implied(buffer.data, plain.data.type_annotation):
        page.alias(buffer.data, f"{name}.data", scope)
    else:
        keywords["data"] = expr(buffer.data, page)
    if buffer.strides:
        keywords["strides"] = tupled(exprs(buffer.strides, page))
    if owns_offset := is_implied(offset, PrimType(plain.elem_offset.dtype)):
        page.alias(offset, f"{name}.elem_offset", scope)
    elif buffer.offset_factor != 1 or not structural_equal(offset, plain.elem_offset):
        keywords["elem_offset"] = expr(offset, page)
    if buffer.scope() != "global":
        keywords["scope"] = quoted(buffer.scope())
    if buffer.data_alignment != plain.data_alignment:
        keywords["align"] = str(buffer.data_alignment)
    if owns_offset or buffer.offset_factor != 1:
        keywords["offset_factor"] = str(buffer.offset_factor)
    if buffer.buffer_type == AUTO_BROADCAST:
        keywords["buffer_type"] = '"auto"'
    if buffer.axis_separators:
        keywords["axis_separators"] = text(buffer.axis_separators, page)
    return name, call(page.tir(function), *arguments, **keywords)
