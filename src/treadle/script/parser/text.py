"""Parsing a script that is given as text."""

from __future__ import annotations

import ast
from collections import ChainMap
from typing import Any

from treadle.errors import BadTypeError, BadValueError
from treadle.script.parser.decorators import decorator_of
from treadle.script.parser.evaluator import Evaluator
from treadle.script.parser.source import Definition, Source


def parse_text(
    text: str | bytes, filename: str, names: dict[str, Any], check_well_formed: bool
) -> Any:
    """Run a text in which `names` are defined, and return its last script or expression.

    A script is parsed without being compiled, since Python's compiler refuses deep loop nests.
    The other statements are Python's.
    """
    if not isinstance(text, str | bytes):
        raise BadTypeError(f"a script is given as text, not as {type(text).__name__}")
    source, result = Source(text, filename), None
    evaluator = Evaluator(source, ChainMap(names))
    for stmt in source.statements:
        if isinstance(stmt, Definition) and (decorator := decorator_of(stmt, evaluator)):
            if not check_well_formed and "check_well_formed" in decorator.options:
                decorator = decorator(check_well_formed=False)
            result = names[stmt.name] = decorator.parse(stmt, source, evaluator.scope)
        elif isinstance(stmt, ast.Expr):
            value = evaluator.evaluate(stmt.value)
            result = result if value is None or isinstance(value, str) else value
        else:
            with source.blaming(stmt):
                exec(compile(ast.Module([stmt], []), filename, "exec"), names)
    if result is None:
        raise BadValueError(f"{filename} has no I.ir_module, T.prim_func or R.function")
    return result
