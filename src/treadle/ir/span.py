"""Where a node came from: a place in a script, or a node of an imported model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.ir.node import Node, node

_NAMED_NODES = 6
"""How many of a fused kernel's nodes an error names."""


@node("ir.SourceName")
class SourceName(Node):
    """The name of a file, or of a model's node."""

    name: str

    @classmethod
    def coerce(cls, value: str) -> SourceName:
        return cls(value)


@node("ir.Span")
class Span(Node):
    source_name: SourceName | None
    line: int = 0
    end_line: int = 0
    column: int = 0
    end_column: int = 0


@node("ir.SequentialSpan")
class SequentialSpan(Span):
    """The origins of a node that was made from several."""

    spans: Sequence[Span] = ()

    def __init__(self, spans: Sequence[Span]) -> None:
        self._initialise(None, spans=[leaf for span in spans for leaf in _leaves(span)])


@node("ir.Recomputed")
class Recomputed(SequentialSpan):
    """That of a call which repeats an earlier one, so that the first result need not be kept."""

    if TYPE_CHECKING:

        def __init__(self, spans: Sequence[Span]) -> None: ...


def _leaves(span: Span) -> Sequence[Span]:
    return span.spans if isinstance(span, SequentialSpan) else (span,)


def joined(spans: Sequence[Span | None]) -> Span | None:
    """The span of a node that replaces nodes with these spans."""
    known = list(dict.fromkeys(span for span in spans if span is not None))
    if any(isinstance(span, Recomputed) for span in known):
        return Recomputed(known)
    return SequentialSpan(known) if len(known) > 1 else known[0] if known else None


def source_names(span: Span | None) -> list[str]:
    """The distinct names in a span, in order."""
    leaves = () if span is None else _leaves(span)
    return list(dict.fromkeys(s.source_name.name for s in leaves if s.source_name is not None))


def origin(span: Span | None) -> str:
    """The nodes of the model that something was made from, in words."""
    names = source_names(span)
    more = f" and {len(names) - _NAMED_NODES} more" if len(names) > _NAMED_NODES else ""
    listed = ", ".join(map(repr, names[:_NAMED_NODES]))
    return listed and f"node{'s' * (len(names) > 1)} {listed}{more}"
