"""Diagnostics: errors that point at a place in a script."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from treadle.errors import DiagnosticError
from treadle.ir.span import Span


class Problem(str):
    """What a check found wrong, with the place in the source if the IR remembers one."""

    span: Span | None

    def __new__(cls, message: str, span: Span | None = None) -> Problem:
        problem = super().__new__(cls, message)
        problem.span = span
        return problem


@dataclass(frozen=True)
class Diagnostic:
    """`span` counts lines and characters from 1, and `source_line` is the line where it starts."""

    span: Span
    message: str
    source_line: str = ""

    def __str__(self) -> str:
        span, line = self.span, self.source_line.rstrip()
        end = span.end_column - 1 if span.end_line == span.line else len(line)
        before, marked = line[: span.column - 1], line[span.column - 1 : end]
        carets = _blanked(before) + (_blanked(marked).replace(" ", "^") or "^")
        name = span.source_name.name if span.source_name else "<unknown>"
        margin = " " * len(str(span.line))
        return (
            f"{self.message}\n{margin}--> {name}:{span.line}:{span.column}\n"
            f"{margin} |\n{span.line} | {line}\n{margin} | {carets}"
        )


def _blanked(text: str) -> str:
    """White space that is as wide on a terminal as `text`."""
    return "".join(
        c if c == "\t" else "  " if unicodedata.east_asian_width(c) in "WF" else " "
        for c in text
        if not unicodedata.combining(c)
    )


@dataclass(frozen=True)
class DiagnosticContext:
    """What a renderer is given."""

    diagnostics: Sequence[Diagnostic]

    renderer: ClassVar[Callable[[DiagnosticContext], object] | None] = None


def override_renderer(render_func: Callable[[DiagnosticContext], object] | None) -> None:
    """Have a function see each diagnostic before it is raised. None takes the function away."""
    DiagnosticContext.renderer = render_func


def report(diagnostic: Diagnostic) -> DiagnosticError:
    """Show a diagnostic to the renderer, if there is one, and return the error to raise."""
    if DiagnosticContext.renderer is not None:
        DiagnosticContext.renderer(DiagnosticContext([diagnostic]))
    return DiagnosticError(str(diagnostic))
