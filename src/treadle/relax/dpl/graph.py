"""Patterns over a dataflow block: expression patterns, linked by which uses which.

with PatternContext() as ctx:
    matmul >> relu        # used only by
    x ^ matmul            # used by
found = ctx.match_dfb(block)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from treadle.errors import BadValueError
from treadle.relax.expr import BindingBlock, Call, Expr, Tuple, Var, VarBinding
from treadle.relax.op.core import DestinationPassing
from treadle.relax.op.definition import operator_of
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.subtyping import is_base_of
from treadle.relax.usage import free_vars, uses

if TYPE_CHECKING:
    from treadle.relax.dpl.pattern import DFPattern

ANY_OPERAND = -1

_open: ContextVar[tuple[PatternContext, ...]] = ContextVar("pattern_contexts", default=())


@dataclass(frozen=True)
class Link:
    """`user` has `source` as operand `index`. If the link is exclusive, nothing else uses it."""

    source: DFPattern
    user: DFPattern
    index: int
    is_exclusive: bool


class Linkable:
    """A pattern or a chain of them, with the operators that link it in the current context."""

    @property
    def patterns(self) -> Sequence[Any]:
        return [self]

    def used_by(self, other: Linkable, index: int = ANY_OPERAND) -> PatternSeq:
        return self._link(other, index, False)

    def only_used_by(self, other: Linkable, index: int = ANY_OPERAND) -> PatternSeq:
        return self._link(other, index, True)

    __xor__, __rshift__ = used_by, only_used_by

    def fork_to(self, *users: Linkable) -> None:
        for user in users:
            self.used_by(user)

    def _link(self, other: Linkable, index: int, is_exclusive: bool) -> PatternSeq:
        link = Link(self.patterns[-1], other.patterns[0], index, is_exclusive)
        PatternContext.current().links.append(link)
        return PatternSeq([*self.patterns, *other.patterns])


class PatternSeq(Linkable):
    """Patterns that are each linked to the next."""

    def __init__(self, patterns: Sequence[DFPattern]) -> None:
        self._patterns = list(patterns)

    @property
    def patterns(self) -> Sequence[DFPattern]:
        return self._patterns

    def __getitem__(self, index: int) -> DFPattern:
        return self._patterns[index]

    def dup(self) -> PatternSeq:
        """An equal chain, with equal links, that may stand for other variables."""
        copies = {pattern: pattern.dup() for pattern in self._patterns}
        links = PatternContext.current().links
        links += [
            replace(link, source=copies[link.source], user=copies[link.user])
            for link in links
            if link.source in copies and link.user in copies
        ]
        return PatternSeq(list(copies.values()))


class PatternContext:
    """Collects links. An `incremental` context starts with those of the one around it."""

    def __init__(self, incremental: bool = False) -> None:
        outer = self.current() if incremental else None
        self.links: list[Link] = list(outer.links) if outer else []
        self.same_shapes: list[Sequence[DFPattern]] = list(outer.same_shapes) if outer else []

    @staticmethod
    def is_open() -> bool:
        return bool(_open.get())

    @staticmethod
    def current() -> PatternContext:
        if not _open.get():
            raise BadValueError("patterns are linked inside `with PatternContext()`")
        return _open.get()[-1]

    def __enter__(self) -> Self:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _open.set(_open.get()[:-1])

    def find(self, block: BindingBlock) -> Iterator[dict[DFPattern, Var]]:
        """Each way to give the linked patterns distinct variables of the block."""
        linked = {pattern for link in self.links for pattern in (link.source, link.user)}
        if not all(map(linked.issuperset, self.same_shapes)):
            raise BadValueError("same_shape_as takes patterns that are linked to others")
        if self.links:
            yield from filter(self._has_same_shapes, _Search(self.links, block).extend({}))

    def match_dfb(self, dfb: BindingBlock) -> dict[DFPattern, Var] | None:
        return next(self.find(dfb), None)

    def _has_same_shapes(self, found: dict[DFPattern, Var]) -> bool:
        for group in self.same_shapes:
            first, *others = (found[pattern].struct_info for pattern in group)
            if not isinstance(first, TensorStructInfo) or first.shape is None:
                return False
            if not all(is_base_of(TensorStructInfo(first.shape, None), info) for info in others):
                return False
        return True


def _operands(value: Expr) -> Sequence[Expr]:
    """The operands as links count them: those of a kernel's call are the kernel's inputs."""
    if not isinstance(value, Call):
        return value.fields if isinstance(value, Tuple) else uses(value)
    if isinstance(operator_of(value), DestinationPassing):
        return _operands(value.args[1])
    return value.args


class _Search:
    """Assigns one pattern at a time, where possible next to one that has its variable."""

    def __init__(self, links: Sequence[Link], block: BindingBlock) -> None:
        self._links = links
        self._patterns = list(dict.fromkeys(p for link in links for p in (link.source, link.user)))
        self._variables = [*free_vars(block), *(binding.var for binding in block.bindings)]
        self._values = {b.var: b.value for b in block.bindings if isinstance(b, VarBinding)}
        self._users: defaultdict[Var, dict[Var, None]] = defaultdict(dict)
        for binding in block.bindings:
            for var in uses(binding):
                self._users[var][binding.var] = None

    def extend(self, found: dict[DFPattern, Var]) -> Iterator[dict[DFPattern, Var]]:
        if len(found) == len(self._patterns):
            yield found
            return
        pattern, candidates = self._next(found)
        for var in candidates:
            more = {**found, pattern: var}
            is_linked = all(self._holds(link, more) for link in self._links)
            if is_linked and var not in found.values() and pattern.match(var, self._values):
                yield from self.extend(more)

    def _next(self, found: dict[DFPattern, Var]) -> tuple[DFPattern, Sequence[Var]]:
        for link in self._links:
            if link.source in found and link.user not in found:
                return link.user, list(self._users[found[link.source]])
            if link.user in found and link.source not in found:
                value = self._values.get(found[link.user])
                return link.source, [] if value is None else list(dict.fromkeys(uses(value)))
        return next(p for p in self._patterns if p not in found), self._variables

    def _holds(self, link: Link, found: dict[DFPattern, Var]) -> bool:
        if link.source not in found or link.user not in found:
            return True
        source, user = found[link.source], found[link.user]
        if user not in self._users[source] or (link.is_exclusive and len(self._users[source]) > 1):
            return False
        if link.index == ANY_OPERAND:
            return True
        operands = _operands(self._values.get(user, source))
        return link.index < len(operands) and operands[link.index] is source
