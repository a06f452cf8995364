"""What the functions of both languages share: a decorator, a name and attributes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.ir.expr import BaseFunc
from treadle.script.printer.page import Page, identifier, quoted
from treadle.script.printer.text import call, text


def definition(
    func: BaseFunc, name: str | None, page: Page, decorator: str, **keywords: str | None
) -> tuple[str, dict[str, Any]]:
    """A function's header up to its parameters, and the attributes that this does not imply.

    `name` is the function's name in its module, if it is in one.
    """
    attrs = dict(func.attrs.items())
    symbol = attrs.get("global_symbol")
    if name is None:
        name = written = page.options.name or identifier(str(symbol or "main"))
    else:
        written = page.function_names[name]
    if symbol is None:
        keywords = {"private": "True", **keywords}
    elif isinstance(symbol, str) and symbol == name:
        del attrs["global_symbol"]
    if written != name:
        keywords["name"] = quoted(name)
    return f"@{call(decorator, **keywords).removesuffix('()')}\ndef {written}", attrs


def write_attributes(attrs: Mapping[str, Any], function: str, page: Page) -> None:
    if attrs:
        page.line(call(function, text(attrs, page)))
