"""TVMScript's printer: any IR as Python text that parses back to an equal program."""

from __future__ import annotations

import dataclasses
from typing import Any

from treadle.errors import BadTypeError
from treadle.ir.expr import BaseFunc
from treadle.ir.module import IRModule
from treadle.ir.node import Node
from treadle.ir.serialization import save_json
from treadle.relax.expr import Constant, ExternFunc
from treadle.script.printer import expressions, modules, relax_expressions
from treadle.script.printer.page import Options, Page, with_underlines
from treadle.script.printer.text import call, write

__all__ = ["Options", "expressions", "modules", "relax_expressions", "script", "show"]

_OPTIONS = [option.name for option in dataclasses.fields(Options)]
_OMITTED = "# Metadata omitted. Use show_meta=True in script() method to show it."


def script(node: Node, **options: Any) -> str:
    """The TVMScript of a node. `Options` lists the keywords."""
    if unknown := options.keys() - _OPTIONS:
        raise BadTypeError(f"script() has no option {min(unknown)!r}; it has {_OPTIONS}")
    page = Page(node, Options(**options))
    write(node, page)
    has_no_syntax = any(node is value for values in page.metadata.values() for value in values)
    if has_no_syntax and not isinstance(node, Constant):
        return Node.__repr__(node)
    lines = page.scopes[0].lines
    while not lines[-1]:
        lines.pop()
    if page.metadata and page.options.show_meta:
        stored = call(page.ir("load_json"), repr(save_json(page.metadata)))
        lines.insert(0, f"metadata = {stored}")
    elif page.metadata and page.declares:
        lines += ["", _OMITTED]
    if isinstance(node, IRModule | BaseFunc) and not isinstance(node, ExternFunc):
        lines[:0] = [*_imports(page), ""]
    return "\n".join(with_underlines(lines, page.options.print_line_numbers))


def _imports(page: Page) -> list[str]:
    return [
        f"# from tvm.script import {dialect} as {getattr(page.options, f'{dialect}_prefix')}"
        for dialect in ("ir", "tir", "relax")
        if dialect in page.dialects
    ]


def show(
    node: Node | str, style: str | None = None, black_format: bool = False, **options: Any
) -> None:
    """Print a text, or the TVMScript of a node, in colour on a terminal or in a notebook.

    `style` is "light", "dark", "ansi" or the name of a Pygments style. Lines are never re-wrapped,
    whatever `black_format` says.
    """
    from rich.console import Console
    from rich.syntax import Syntax

    source, console = node if isinstance(node, str) else script(node, **options), Console()
    style = style or ("light" if console.is_jupyter else "ansi")
    theme = {"light": "default", "dark": "monokai", "ansi": "ansi_dark"}.get(style, style)
    coloured = Syntax(source, "python", theme=theme, background_color="default").highlight(source)
    coloured.rstrip()
    console.print(coloured, soft_wrap=True)
