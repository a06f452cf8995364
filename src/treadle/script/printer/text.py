"""The two things that can be done with a value, and how they are done for Python's own values.

`text` gives a value as an expression, and `write` puts it on the page as statements. The modules
beside this one register the nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import singledispatch
from typing import Any

import numpy as np

from treadle.dtype import DataType
from treadle.ir.attrs import DictAttrs
from treadle.ir.expr import GlobalVar, Op
from treadle.ir.structural import structural_equal
from treadle.script.printer.page import Page, identifier, quoted
from treadle.target import Target


@singledispatch
def text(value: Any, page: Page) -> str:
    """An expression that evaluates to exactly `value`."""
    match value:
        case DataType():
            return quoted(value or "void")
        case str():
            return quoted(value)
        case None | bool():
            return repr(value)
        case int():
            return repr(int(value))
        case float():
            return repr(float(value)) if math.isfinite(value) else f"float({non_finite(value)})"
        case np.generic():
            return text(value.item(), page)
        case list() | tuple():
            return listed(text(item, page) for item in value)
        case Mapping() | DictAttrs():
            entries = (f"{text(key, page)}: {text(item, page)}" for key, item in value.items())
            return "{" + ", ".join(sorted(entries)) + "}"
        case Target():
            return call(page.tir("target"), text(value.export(), page))
        case Op():
            return call(f"{page.ir('Op')}.get", quoted(value.name))
        case GlobalVar():
            if value.name_hint in page.function_names:
                return f"{page.module_name}.{page.function_names[value.name_hint]}"
            if not page.options.show_meta:
                return identifier(value.name_hint)
    return page.stored(value)


@singledispatch
def write(value: Any, page: Page) -> None:
    """Put a value on the page. This is for those that are expressions."""
    page.declares = page.options.verbose_expr
    page.line(text(value, page))


def non_finite(value: float) -> str:
    return f'"{"-" if math.copysign(1, value) < 0 else ""}{abs(value)}"'


def call(function: str, /, *args: str, **keywords: str | None) -> str:
    """The text of a call. A keyword whose text is None is left out."""
    named = (f"{key}={value}" for key, value in keywords.items() if value is not None)
    return f"{function}({', '.join([*args, *named])})"


def listed(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def tupled(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


def rebuilds(
    node: Any, build: Callable[[], Any], same: Callable[[Any, Any], bool] | None = None
) -> bool:
    """Whether a short spelling of a node is faithful, found out by doing what the parser would."""
    try:
        return (same or structural_equal)(build(), node)
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError):
        return False  # the function does not take these arguments
