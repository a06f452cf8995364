"""TensorIR's statements and functions, written on the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from treadle import tir
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import find
from treadle.ir.type import PointerType, PrimType, TupleType
from treadle.script.printer.definitions import definition, write_attributes
from treadle.script.printer.expressions import (
    annotation,
    bounds,
    define_buffer,
    define_variable,
    expr,
    exprs,
    is_zero,
    range_text,
    store_target,
)
from treadle.script.printer.page import Page, quoted
from treadle.script.printer.text import call, listed, text, tupled, write
from treadle.script.syntax import AXIS_LETTERS, AXIS_NAMES, LOOP_NAMES, launch_key, needs_root
from treadle.tir.builtin import RET, is_call


@write.register
def _lone_statement(stmt: tir.Stmt, page: Page) -> None:
    _body(stmt, page, concise=False)


def _body(stmt: tir.Stmt, page: Page, concise: bool = True) -> None:
    """Write a suite. A last statement that only opens a scope does so without indenting."""
    rest: tir.Stmt | None = stmt
    while rest is not None:
        *others, last = tir.statements(rest)
        for other in others:
            _statement(other, page, concise=False)
        rest = _statement(last, page, concise and not page.is_marked(last))


def _statement(stmt: tir.Stmt, page: Page, concise: bool) -> tir.Stmt | None:
    """Write a statement. If it is written concisely, its body is returned, to follow it."""
    match stmt:
        case tir.BufferStore(predicate=None):
            page.line(f"{store_target(stmt, page)} = {expr(stmt.value, page)}", stmt)
        case tir.BufferStore(predicate=tir.PrimExpr() as mask):
            operands = listed(exprs(stmt.indices, page)), expr(stmt.value, page)
            method = f"{text(stmt.buffer, page)}.vstore"
            page.line(call(method, *operands, predicate=expr(mask, page)), stmt)
        case tir.Evaluate():
            page.line(_evaluation(stmt.value, page), stmt)
        case tir.For():
            _loop(stmt, page)
        case tir.While():
            with page.suite(f"while {expr(stmt.condition, page)}", stmt):
                _body(stmt.body, page)
        case tir.IfThenElse():
            _conditional(stmt, page)
        case tir.BlockRealize():
            _block(stmt.block, stmt, page)
        case tir.Block():
            _block(stmt, None, page)
        case tir.AssertStmt() if concise:
            page.line(f"assert {expr(stmt.condition, page)}, {expr(stmt.message, page)}")
            return stmt.body
        case tir.LetStmt() if concise and not page.name_of(stmt.var):
            value = expr(stmt.value, page)
            page.line(f"{define_variable(stmt.var, page)}: {annotation(stmt.var, page)} = {value}")
            return stmt.body
        case _ if concise:
            name, opening, body = _opening(stmt, page)
            page.line(f"{name} = {opening}" if name else opening)
            return body
        case _:
            with page.suite("", stmt) as suite:
                name, opening, body = _opening(stmt, page)
                suite.header = f"with {opening} as {name}" if name else f"with {opening}"
                _body(body, page)
    return None


def _evaluation(value: tir.PrimExpr, page: Page) -> str:
    if not isinstance(value, tir.Call):
        return call(page.tir("evaluate"), expr(value, page))
    if is_call(value, RET) and [arg.dtype for arg in value.args] == [value.dtype]:
        return f"return {expr(value.args[0], page)}"
    return expr(value, page)


def _condition(condition: tir.PrimExpr, page: Page) -> str | None:
    """The text of a condition that is true by default."""
    return None if structural_equal(condition, tir.const(True)) else expr(condition, page)


def _annotations(stmt: Any, page: Page) -> str | None:
    return text(stmt.annotations, page) if stmt.annotations else None


def _opening(stmt: tir.Stmt, page: Page) -> tuple[str | None, str, tir.Stmt]:
    """For a statement that opens a scope: the name that it binds, its call, and its body."""
    match stmt:
        case tir.AssertStmt():
            operands = exprs([stmt.condition, stmt.message], page)
            return None, call(page.tir("Assert"), *operands), stmt.body
        case tir.LetStmt():
            return *_let(stmt, page), stmt.body
        case tir.DeclBuffer():
            return *define_buffer(stmt.buffer, page, "decl_buffer", owns_data=False), stmt.body
        case tir.Allocate(body=tir.DeclBuffer() as declaration) if _only_backs(stmt, declaration):
            return *define_buffer(declaration.buffer, page, "decl_buffer"), declaration.body
        case tir.Allocate() | tir.AllocateConst():
            return *_allocation(stmt, page), stmt.body
        case tir.AttrStmt(attr_key="realize_scope", body=tir.BufferRealize() as realize) if (
            stmt.node is realize.buffer and isinstance(stmt.value, tir.StringImm)
        ):
            return None, _realize(realize, expr(stmt.value, page), page), realize.body
        case tir.BufferRealize():
            return None, _realize(stmt, "None", page), stmt.body
        case tir.AttrStmt() if _is_only_launch(stmt, page):
            operands = [quoted(stmt.node.thread_tag), expr(stmt.value, page)]
            opening = call(page.tir("launch_thread"), *operands)
            return define_variable(stmt.node.var, page), opening, stmt.body
    assert isinstance(stmt, tir.AttrStmt)
    operands = [text(stmt.node, page), quoted(stmt.attr_key), expr(stmt.value, page)]
    return None, call(page.tir("attr"), *operands), stmt.body


def _let(stmt: tir.LetStmt, page: Page) -> tuple[str | None, str]:
    function, value, var = page.tir("LetStmt"), expr(stmt.value, page), stmt.var
    if page.name_of(var) or type(var) is tir.SizeVar or var.type_annotation != PrimType(var.dtype):
        return None, call(function, value, var=expr(var, page))
    return define_variable(var, page), call(function, value)


def _only_backs(allocation: tir.Allocate, declaration: tir.DeclBuffer) -> bool:
    """Whether an allocation is the one that `T.decl_buffer` makes for a buffer without data."""
    buffer = declaration.buffer
    plain = tir.decl_buffer((), buffer.dtype, scope=buffer.scope())
    expected = [buffer.data, plain.data.type_annotation, buffer.dtype, buffer.shape, {}]
    var = allocation.buffer_var
    found = [var, var.type_annotation, allocation.dtype, allocation.extents, allocation.annotations]
    return structural_equal([*found, allocation.condition], [*expected, tir.const(True)])


def _allocation(stmt: tir.Allocate | tir.AllocateConst, page: Page) -> tuple[str | None, str]:
    var, dtype, extents = stmt.buffer_var, text(stmt.dtype, page), listed(exprs(stmt.extents, page))
    scope = getattr(var.type_annotation, "storage_scope", "global")
    if isinstance(stmt, tir.Allocate):
        function, arguments = "allocate", [extents, dtype, quoted(scope)]
        arguments += filter(None, [_condition(stmt.condition, page)])
    else:
        function, scope = "allocate_const", "global"
        arguments = [text(stmt.data.array.tolist(), page), dtype, extents]
    is_usual = var.type_annotation == PointerType(PrimType(stmt.dtype), scope)
    given = None if is_usual and not page.name_of(var) else expr(var, page)
    opening = call(page.tir(function), *arguments, annotations=_annotations(stmt, page), var=given)
    return None if given else define_variable(var, page), opening


def _realize(stmt: tir.BufferRealize, scope: str, page: Page) -> str:
    region = text(tir.BufferRegion(stmt.buffer, stmt.bounds), page)
    return call(page.tir("realize"), region, scope, condition=_condition(stmt.condition, page))


def _is_only_launch(stmt: tir.AttrStmt, page: Page) -> bool:
    """Whether this launches a thread, in the usual way, that nothing else launches."""
    thread = stmt.node
    if not isinstance(thread, tir.IterVar) or stmt.attr_key != launch_key(thread.thread_tag):
        return False
    if "launches" not in page.facts:
        threads = (attr.node for attr in find(tir.AttrStmt, page.root))
        page.facts["launches"] = Counter(id(t.var) for t in threads if isinstance(t, tir.IterVar))
    return (
        page.facts["launches"][id(thread.var)] == 1
        and not page.name_of(thread.var)
        and thread.iter_type == tir.IterVar.ThreadIndex
        and structural_equal(thread.dom, tir.Range(stmt.value))
    )


def _conditional(stmt: tir.IfThenElse, page: Page) -> None:
    chain = [stmt]
    while isinstance(chain[-1].else_case, tir.IfThenElse):
        chain.append(chain[-1].else_case)
    # What the conditions and the branches declare must precede the whole chain.
    conditions = [text(link.condition, page) for link in chain]
    with page.unbroken():
        for link, condition in zip(chain, conditions, strict=True):
            with page.suite(f"{'if' if link is stmt else 'elif'} {condition}", link):
                _body(link.then_case, page)
        if chain[-1].else_case is not None:
            with page.suite("else"):
                _body(chain[-1].else_case, page)


def _is_plain(loop: tir.For) -> bool:
    unadorned = not loop.annotations and loop.step is None
    return unadorned and loop.kind is tir.ForKind.SERIAL and is_zero(loop.min)


def _grid(loop: tir.For, page: Page) -> list[tir.For]:
    """The loop, and those directly inside it that can share a `T.grid` with it."""
    nest, outer = [loop], {id(loop.loop_var)}
    if page.options.syntax_sugar and _is_plain(loop) and not page.is_marked(loop):
        while isinstance(inner := nest[-1].body, tir.For) and _is_plain(inner):
            if page.is_marked(inner) or outer.intersection(map(id, tir.variables(inner.extent))):
                break
            nest.append(inner)
            outer.add(id(inner.loop_var))
    return nest


def _loop(loop: tir.For, page: Page) -> None:
    nest = _grid(loop, page)
    if len(nest) > 1:
        source = call(page.tir("grid"), *(expr(level.extent, page) for level in nest))
    else:
        ends = bounds(loop.domain)
        assert ends is not None
        is_range = loop.kind is tir.ForKind.SERIAL and not loop.annotations and loop.step is None
        source = call(
            "range" if is_range else page.tir(LOOP_NAMES[loop.kind]),
            *exprs(ends[1:] if is_zero(loop.min) else ends, page),
            thread=None if loop.thread_binding is None else quoted(loop.thread_binding.thread_tag),
            annotations=_annotations(loop, page),
            step=None if loop.step is None else expr(loop.step, page),
        )
    with page.suite("", loop) as suite:
        names = [define_variable(level.loop_var, page) for level in nest]
        suite.header = f"for {', '.join(names)} in {source}"
        page.facts.update({("domain", id(level.loop_var)): level.domain for level in nest})
        _body(nest[-1].body, page)
    for level in nest:
        page.facts.pop(("domain", id(level.loop_var)), None)


def _block(block: tir.Block, realize: tir.BlockRealize | None, page: Page) -> None:
    unrealized = "True" if realize is None else None
    opening = call(page.tir("block"), quoted(block.name_hint), no_realize=unrealized)
    with page.suite(f"with {opening}", *filter(None, [realize, block])):
        _axes(block.iter_vars, realize.iter_values if realize else None, page)
        if realize is not None and (predicate := _condition(realize.predicate, page)):
            page.line(call(page.tir("where"), predicate))
        # The signature may name the block's own buffers, which must then be declared first.
        own = {*block.alloc_buffers, *(match.buffer for match in block.match_buffers)}
        is_early = any(region.buffer in own for region in [*block.reads, *block.writes])
        if is_early:
            _buffers(block, page)
        page.line(call(page.tir("reads"), *(text(region, page) for region in block.reads)))
        page.line(call(page.tir("writes"), *(text(region, page) for region in block.writes)))
        if not is_early:
            _buffers(block, page)
        if block.annotations:
            page.line(call(page.tir("block_attr"), text(block.annotations, page)))
        if block.init is not None:
            with page.suite(f"with {page.tir('init')}()"):
                _body(block.init, page)
        _body(block.body, page)


def _buffers(block: tir.Block, page: Page) -> None:
    for buffer in block.alloc_buffers:
        page.line(" = ".join(define_buffer(buffer, page, "alloc_buffer")), buffer)
    for match in block.match_buffers:
        write(match, page)


@write.register
def _match(node: tir.MatchBufferRegion, page: Page) -> None:
    source = text(node.source, page)
    page.line(" = ".join(define_buffer(node.buffer, page, "match_buffer", source)), node)


def _axes(axes: Sequence[tir.IterVar], values: Sequence[tir.PrimExpr] | None, page: Page) -> None:
    def copies_loop(position: int) -> bool:
        domain = page.facts.get(("domain", id(values[position]))) if values else None
        is_simple = page.options.syntax_sugar and axes[position].iter_type in AXIS_LETTERS
        return is_simple and structural_equal(domain, axes[position].dom)

    for is_remapped, group in groupby(range(len(axes)), copies_loop):
        run = list(group)
        bound = [exprs(values[i : i + 1], page) if values else [] for i in run]
        if is_remapped and len(run) > 1:
            kinds = quoted("".join(AXIS_LETTERS[axes[i].iter_type] for i in run))
            names = ", ".join(define_variable(axes[i].var, page) for i in run)
            loops = listed(value for (value,) in bound)
            page.line(f"{names} = {call(page.tir('axis.remap'), kinds, loops)}")
            continue
        for axis, value in zip((axes[i] for i in run), bound, strict=True):
            function = page.tir(f"axis.{AXIS_NAMES.get(axis.iter_type, 'opaque')}")
            binding = call(function, _axis_domain(axis.domain, page), *value)
            page.line(f"{define_variable(axis.var, page)} = {binding}", axis)


def _axis_domain(domain: tir.Range, page: Page) -> str:
    ends = bounds(domain)
    if ends is None or domain.min.dtype is not domain.extent.dtype:
        return range_text(domain, page.tir("Range"), page)
    return expr(domain.extent, page) if is_zero(domain.min) else tupled(exprs(ends, page))


@write.register
def write_prim_func(func: tir.PrimFunc, page: Page, name: str | None = None) -> None:
    root = _implicit_root(func, page)
    rootless = "False" if root is None and needs_root(func.body, ()) else None
    header, attrs = definition(func, name, page, page.tir("prim_func"), root_block=rootless)
    with page.function_suite(func) as suite:
        inline = _inline_buffers(func) if page.options.syntax_sugar else set()
        params = [_parameter(param, func, param in inline, page) for param in func.params]
        returns = "" if func.ret_type == TupleType([]) else f" -> {text(func.ret_type, page)}"
        suite.header = f"{header}({', '.join(params)}){returns}"
        write_attributes(attrs, page.tir("func_attr"), page)
        for param, buffer in func.buffer_map.items():
            if param not in inline:
                handle = expr(param, page)
                page.line(" = ".join(define_buffer(buffer, page, "match_buffer", handle)))
        if root is not None:
            page.line(f'# with {page.tir("block")}("root"):')
            _buffers(root, page)
        _body(func.body if root is None else root.body, page)


def _implicit_root(func: tir.PrimFunc, page: Page) -> tir.Block | None:
    """The function's root block, if the parser would put it back."""
    if not (page.options.syntax_sugar and isinstance(func.body, tir.BlockRealize)):
        return None
    root = func.body.block
    signature = root.iter_vars, root.reads, root.writes, root.match_buffers, root.annotations
    if any(signature) or root.init is not None or page.is_marked(root):
        return None
    is_unconditional = structural_equal(func.body.predicate, tir.const(True))
    return root if is_unconditional and needs_root(root.body, root.alloc_buffers) else None


def _inline_buffers(func: tir.PrimFunc) -> set[tir.Var]:
    """The parameters that an annotation `T.Buffer(shape, dtype)` says everything about."""
    buffers = find(tir.Buffer, func.body, *func.buffer_map.values())
    used = set(tir.variables(func.body, func.attrs, *(c for b in buffers for c in b.children())))
    owners = Counter([*func.params, *(buffer.data for buffer in func.buffer_map.values())])
    return {
        param
        for param, buffer in func.buffer_map.items()
        if param not in used
        and param.type_annotation == PrimType(param.dtype)
        and owners[buffer.data] == 1
        and all(isinstance(extent, tir.IntImm) for extent in buffer.shape)
        and structural_equal(
            buffer, tir.decl_buffer(buffer.shape, buffer.dtype), map_free_vars=True
        )
    }


def _parameter(param: tir.Var, func: tir.PrimFunc, is_inline: bool, page: Page) -> str:
    if not is_inline:
        return f"{define_variable(param, page)}: {annotation(param, page)}"
    buffer = func.buffer_map[param]
    name, _ = define_buffer(buffer, page, "Buffer")
    shape = tupled(exprs(buffer.shape, page))
    return f"{name}: {call(page.tir('Buffer'), shape, text(buffer.dtype, page))}"
