"""Gathers the LLVM IR that a function brings with it, for its calls of `call_extern`."""

from __future__ import annotations

from pathlib import Path

from treadle import tir
from treadle.errors import BadValueError
from treadle.lowering.statements import rewrite_statements
from treadle.tir import Stmt

IMPORT_LLVM = "pragma_import_llvm"
"""On a loop, a block or an attribute: the text of a module, or the path of a `.ll` file."""


def hoist_imports(body: Stmt) -> Stmt:
    """Each becomes an attribute around the whole body, which outlives the loop or block."""
    sources: list[str] = []

    def taken(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, tir.AttrStmt) and stmt.attr_key == IMPORT_LLVM:
            sources.append(_text(stmt.value))
            return stmt.body
        if isinstance(stmt, tir.For | tir.Block) and IMPORT_LLVM in stmt.annotations:
            annotations = dict(stmt.annotations)
            sources.append(_text(annotations.pop(IMPORT_LLVM)))
            return stmt.replace(annotations=annotations)
        return None

    body = rewrite_statements(body, taken)
    for source in dict.fromkeys(sources):
        body = tir.AttrStmt(0, IMPORT_LLVM, tir.StringImm(source), body)
    return body


def _text(given: object) -> str:
    source = given.value if isinstance(given, tir.StringImm) else str(given)
    if "\n" in source or not source.endswith(".ll"):
        return source
    try:
        return Path(source).read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise BadValueError(f"cannot import {source}: {error}") from None
