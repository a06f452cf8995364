"""Modules, written on the page as classes."""

from __future__ import annotations

from treadle import tir
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.relax.expr import Function
from treadle.script.printer.bindings import write_function
from treadle.script.printer.definitions import write_attributes
from treadle.script.printer.page import Page, identifier, quoted
from treadle.script.printer.statements import write_prim_func
from treadle.script.printer.text import call, text, write


@write.register
def _module(mod: IRModule, page: Page) -> None:
    page.module, page.module_name = mod, page.claim(page.options.name or "Module")
    page.function_names = _python_names(sorted(mod.global_var_map), page)
    with page.suite(f"@{page.ir('ir_module')}\nclass {page.module_name}", mod):
        write_attributes(dict(mod.attrs.items()), page.ir("module_attrs"), page)
        write_attributes(mod.global_infos, page.ir("module_global_infos"), page)
        named = [(var.name_hint, func) for var, func in mod.functions_items()]
        for name, func in named:
            if not isinstance(func, tir.PrimFunc | Function):
                written, value = page.function_names[name], text(func, page)
                if written != name:
                    value = call(page.ir("def_function"), quoted(name), value)
                page.line(f"{written} = {value}", func)
        for name, func in named:
            if isinstance(func, tir.PrimFunc):
                write_prim_func(func, page, name)
                page.line("")
        for name, func in named:
            if isinstance(func, Function):
                write_function(func, page, name)
                page.line("")


def _python_names(names: list[str], page: Page) -> dict[str, str]:
    """What each function is called in the class. Inside it, a `def` must not hide a prefix."""
    options = page.options
    prefixes = {options.ir_prefix, options.tir_prefix, options.relax_prefix, "metadata", "float"}
    kept = {name for name in names if identifier(name) == name} - prefixes
    supply = NameSupply(kept | prefixes)
    return {name: name if name in kept else supply.fresh_name(identifier(name)) for name in names}
