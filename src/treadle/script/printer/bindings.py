"""Relax's bindings, blocks and functions, written on the page."""

from __future__ import annotations

from treadle.ir.expr import GlobalVar
from treadle.ir.node import Node
from treadle.ir.traversal import find, walk
from treadle.relax.conversion import return_struct_info
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    DataflowVar,
    Expr,
    ExternFunc,
    Function,
    If,
    MatchCast,
    SeqExpr,
    Var,
)
from treadle.relax.normalizer import Normalizer
from treadle.relax.op.core import DestinationPassing
from treadle.relax.op.definition import operator_of
from treadle.relax.struct_info import TupleStructInfo
from treadle.script.printer.definitions import definition, write_attributes
from treadle.script.printer.page import Page
from treadle.script.printer.struct_info import signature
from treadle.script.printer.text import call, rebuilds, text, write

_UNIT = TupleStructInfo([])


def _define(var: Var, page: Page) -> str:
    return page.define(var, var.name_hint or "v")


@write.register
def _binding(binding: Binding, page: Page) -> None:
    var, value = binding.var, binding.value
    if isinstance(value, Function | If | SeqExpr) and not isinstance(binding, MatchCast):
        _compound(value, _define(var, page), page)
        return
    info, written = var.struct_info_, text(value, page)
    if isinstance(binding, MatchCast):
        written = call(page.relax("match_cast"), written, text(binding.struct_info, page))
    elif isinstance(value, Call):
        if info == _UNIT and type(var) is _kind_bound_here(page) and not _is_used(var, page):
            page.line(written, binding)
            return
    elif info and value.struct_info_ and info != value.struct_info_:
        written, info = call(page.relax("emit_as"), written, text(info, page)), None
    is_stated = isinstance(operator_of(value), DestinationPassing)
    if (is_stated or not page.options.show_all_struct_info) and _is_inferable(binding):
        info = None
    annotation = "" if info is None else f": {_annotation(var, value, page)}"
    page.line(f"{page.marked(_define(var, page), var)}{annotation} = {written}", binding)


def _is_inferable(binding: Binding) -> bool:
    """Whether the parser would find the variable's struct info without an annotation."""
    value = binding.value
    if isinstance(binding, MatchCast) or not isinstance(value, Call):
        return True
    return rebuilds(binding.var.struct_info_, lambda: Normalizer().infer(value))


def _annotation(var: Var, value: Expr, page: Page) -> str:
    is_opaque = isinstance(value, ExternFunc) and getattr(var.struct_info_, "params", ()) is None
    return page.relax("Callable") if is_opaque else text(var.struct_info_, page)


def _kind_bound_here(page: Page) -> type[Var]:
    return DataflowVar if page.scopes[-1].leaks else Var


def _is_used(var: Var, page: Page) -> bool:
    if "uses" not in page.facts:
        page.facts["uses"] = {
            id(child)
            for node in walk(page.root)
            for child in _operands(node)
            if isinstance(child, Var)
        }
    return id(var) in page.facts["uses"]


def _operands(node: Node) -> list[Node]:
    return [node.value] if isinstance(node, Binding) else [] if node.is_atom else node.children()


@write.register
def _block(block: BindingBlock, page: Page) -> None:
    if not isinstance(block, DataflowBlock):
        for binding in block.bindings:
            _binding(binding, page)
        return
    with page.suite(f"with {page.relax('dataflow')}()", block, leaks=True):
        for binding in block.bindings:
            _binding(binding, page)
        outputs = (b.var for b in block.bindings if not isinstance(b.var, DataflowVar))
        page.line(call(page.relax("output"), *(text(var, page) for var in outputs)))


def _sequence(node: SeqExpr, lead: str, page: Page) -> None:
    """Write the blocks, then the result after `lead`."""
    for block in node.blocks:
        _block(block, page)
    page.line(lead + text(node.body, page))


def _compound(node: Function | If | SeqExpr, name: str | None, page: Page) -> None:
    """Write an expression that takes several lines, and bind it to a name."""
    lead = f"{name} = " if name else ""
    if isinstance(node, Function):
        decorator = call(page.relax("function"), **_options(node)).removesuffix("()")
        header = f"@{decorator}\ndef {name}"
        _function(node, header, dict(node.attrs.items()), page)
        page.line("")
    elif isinstance(node, SeqExpr):
        _sequence(node, lead, page)
    else:
        condition = text(node.cond, page)
        with page.unbroken():
            for header, branch in (
                (f"if {condition}", node.true_branch),
                ("else", node.false_branch),
            ):
                with page.suite(header):
                    _sequence(branch, lead, page)


@write.register
def _lone_compound(node: If | SeqExpr, page: Page) -> None:
    _compound(node, None, page)


@text.register
def _nested_compound(node: Function | If | SeqExpr, page: Page) -> str:
    """Only a function that is not normalized has these as operands. They are bound beforehand."""
    name = page.claim("nested")
    _compound(node, name, page)
    return name


@write.register
def write_function(func: Function, page: Page, name: str | None = None) -> None:
    header, attrs = definition(func, name, page, page.relax("function"), **_options(func))
    _function(func, header, attrs, page, wants_alias=name is not None)


def _options(func: Function) -> dict[str, str | None]:
    declared = func.ret_struct_info
    is_kept = return_struct_info(func.params, func.body, declared) == declared
    return {"pure": None if func.is_pure else "False", "exact_result": None if is_kept else "True"}


def _function(
    func: Function, header: str, attrs: dict[str, object], page: Page, wants_alias: bool = False
) -> None:
    module_name = page.module_name
    with page.function_suite(func) as suite:
        with signature(page):
            params = [f"{_define(p, page)}: {text(p.struct_info_, page)}" for p in func.params]
            suite.header = f"{header}({', '.join(params)}) -> {text(func.ret_struct_info, page)}"
        write_attributes(attrs, page.relax("func_attr"), page)
        if wants_alias and page.options.module_alias and _refers_to_module(func, page):
            page.module_name = page.claim(page.options.module_alias)
            page.line(f"{page.module_name} = {module_name}")
        _sequence(func.body, "return ", page)
    page.module_name = module_name


def _refers_to_module(func: Function, page: Page) -> bool:
    return page.module is not None and any(map(page.module.__contains__, find(GlobalVar, func)))
