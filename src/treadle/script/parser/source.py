"""The text of a script: finding it, reading it as Python would, and pointing into it."""

from __future__ import annotations

import ast
import functools
import importlib.util
import linecache
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from treadle.errors import BadValueError, DiagnosticError
from treadle.ir.diagnostics import Diagnostic, report
from treadle.ir.span import SourceName, Span

Definition: TypeAlias = ast.FunctionDef | ast.ClassDef
Located: TypeAlias = ast.stmt | ast.expr | ast.arg

_TOO_DEEP = "nested too deep for Python"


class Source:
    """A whole file, or a string that may be indented as a whole."""

    def __init__(self, text: str | bytes, filename: str) -> None:
        self.name = SourceName(filename)
        self.lines: list[str] = []
        try:
            text = text if isinstance(text, str) else importlib.util.decode_source(text)
            self.lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
            self.statements = self._parse()
        except SyntaxError as error:
            line, column = error.lineno or 1, error.offset or 1
            span = Span(self.name, line, error.end_lineno or line, column, error.end_offset or 0)
            raise self.error_at(span, error.msg) from None
        except ValueError as error:
            raise self.error_at(Span(self.name, 1, 1, 1, 1), f"not Python text: {error}") from None
        except (RecursionError, MemoryError):
            raise self.error_at(Span(self.name, 1, 1, 1, 1), _TOO_DEEP) from None

    def _parse(self) -> list[ast.stmt]:
        first = next((line for line in self.lines if line.strip()[:1] not in ("", "#")), "")
        if not first.startswith((" ", "\t")):
            return ast.parse("\n".join(self.lines), self.name.name).body
        try:
            tree = ast.parse("\n".join(["if True:", *self.lines]), self.name.name)
        except SyntaxError as error:
            error.lineno, error.end_lineno = (error.lineno or 2) - 1, None
            raise
        indented, *rest = ast.increment_lineno(tree, -1).body
        assert isinstance(indented, ast.If)
        return [*indented.body, *rest]

    @functools.cached_property
    def definitions(self) -> dict[str, list[Definition]]:
        """The functions and classes, however deep, by name and in order."""
        found: dict[str, list[Definition]] = {}
        stack: list[ast.AST] = list(reversed(self.statements))
        while stack:
            node = stack.pop()
            if isinstance(node, Definition):
                found.setdefault(node.name, []).append(node)
            for suite in ("finalbody", "orelse", "handlers", "cases", "body"):
                stack += reversed(getattr(node, suite, ()))
        return found

    def definition(self, kind: type[Definition], name: str, line: int) -> Any:
        """The last function or class of a name that starts on or before a line."""
        for node in reversed(self.definitions.get(name, ())):
            if isinstance(node, kind) and (*node.decorator_list, node)[0].lineno <= line:
                return node
        raise BadValueError(f"{self.name.name} has no definition of {name}: has the file changed?")

    def span(self, node: Located) -> Span:
        last = node.end_lineno or node.lineno
        start = self._column(node.lineno, node.col_offset)
        return Span(
            self.name, node.lineno, last, start, self._column(last, node.end_col_offset or 0)
        )

    def _column(self, line: int, offset: int) -> int:
        """Python's syntax tree counts bytes, and a span counts characters."""
        text = self.lines[line - 1]
        return 1 + (offset if text.isascii() else len(text.encode()[:offset].decode()))

    def error(self, node: Located, reason: str | Exception) -> DiagnosticError:
        """The error to raise for a node. One that already points at a place stays as it is."""
        if isinstance(reason, DiagnosticError):
            return reason
        message = _TOO_DEEP if isinstance(reason, RecursionError) else str(reason)
        error = self.error_at(self.span(node), message or type(reason).__name__)
        error.__cause__ = reason if isinstance(reason, Exception) else None
        return error

    @contextmanager
    def blaming(self, node: Located) -> Iterator[None]:
        """Report at a node whatever goes wrong."""
        try:
            yield
        except Exception as error:
            raise self.error(node, error)  # noqa: B904 (it sets the cause)

    def error_at(self, span: Span, message: str) -> DiagnosticError:
        return report(Diagnostic(span, message, "".join(self.lines[span.line - 1 : span.line])))


_cached_source = functools.lru_cache(maxsize=4)(Source)


def file_source(filename: str, module_globals: Mapping[str, Any]) -> Source:
    """The source of a file or of a notebook's cell. It is parsed once for all its scripts."""
    linecache.checkcache(filename)
    lines = linecache.getlines(filename, module_globals)  # type: ignore[arg-type]
    if not lines:
        raise BadValueError(
            f"TVMScript is read from its source, and Python has not kept that of {filename}: "
            "put it in a file, or pass its text to from_source"
        )
    return _cached_source("".join(lines), filename)
