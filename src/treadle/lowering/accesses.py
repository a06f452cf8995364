"""Where each allocated buffer is read and written, and which box of it that touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.arith.facts import reads_state
from treadle.ir.node import Node
from treadle.ir.traversal import postorder
from treadle.tir import Buffer, For, PrimExpr, Stmt, Var, builtin, op

Span = tuple[Poly, Poly]
"""The first and the last index along one axis."""


@dataclass(frozen=True)
class Place:
    """A position in a function: the loops around it, and the conditions under which it runs."""

    loops: tuple[For, ...]
    facts: tuple[Facts, ...]
    """What the loops tell, outside them all and then inside each."""
    guards: tuple[PrimExpr, ...] = ()
    in_while: bool = False
    branch: tir.IfThenElse | None = None
    """The `if` whose whole body the statement is."""


@dataclass(frozen=True)
class Access:
    node: tir.BufferLoad | tir.BufferStore
    place: Place


@dataclass
class Usage:
    """One buffer's accesses, in program order. `depth` loops lie around its declaration."""

    depth: int
    accesses: list[Access] = field(default_factory=list)
    escapes: bool = False
    """Whether its address is taken, so that the accesses are not all there are."""


class Usages(dict[Buffer, Usage]):
    """The usage of each buffer that a `BufferRealize` declares."""

    def __init__(self, body: Stmt, facts: Facts) -> None:
        self._owners: dict[Var, Buffer] = {}
        self._let_bound: set[Var] = set()
        stack = [(body, Place((), (facts,)))]
        while stack:
            stack += reversed(self._visit(*stack.pop()))

    def _visit(self, stmt: Stmt, place: Place) -> list[tuple[Stmt, Place]]:
        if isinstance(stmt, tir.BufferRealize):
            self[stmt.buffer] = Usage(len(place.loops))
            self._owners[stmt.buffer.data] = stmt.buffer
            return [(stmt.body, place)]
        parts = stmt.children()
        for part in [stmt] if isinstance(stmt, tir.BufferStore) else parts:
            if part is stmt or not isinstance(part, Stmt):
                self._record(part, place)
        place = replace(place, branch=None)
        match stmt:
            case For():
                inside = place.facts[-1].copy().bind(stmt.loop_var, stmt.domain)
                place = replace(place, loops=(*place.loops, stmt), facts=(*place.facts, inside))
            case tir.IfThenElse(else_case=None):
                guards = (*place.guards, *op.conjuncts(stmt.condition))
                place = replace(place, guards=guards, branch=stmt)
            case tir.IfThenElse(else_case=Stmt() as otherwise):
                return [
                    (body, replace(place, guards=(*place.guards, guard)))
                    for body, guard in [
                        (stmt.then_case, stmt.condition),
                        (otherwise, tir.Not(stmt.condition)),
                    ]
                ]
            case tir.While():
                place = replace(place, in_while=True)
            case tir.LetStmt():
                self._let_bound.add(stmt.var)
        return [(part, place) for part in parts if isinstance(part, Stmt)]

    def _record(self, root: Node, place: Place) -> None:
        for node in postorder(root):
            escaping = None
            if isinstance(node, tir.BufferLoad | tir.BufferStore) and node.buffer in self:
                self[node.buffer].accesses.append(Access(node, place))
            elif isinstance(node, Buffer) and node not in self:
                escaping = self._owners.get(node.data)
            elif isinstance(node, Var):
                escaping = self._owners.get(node)
            elif isinstance(node, tir.Call) and node.op is builtin.ADDRESS_OF:
                escaping = getattr(node.args[0], "buffer", None)
            elif isinstance(node, tir.Let):
                self._let_bound.add(node.var)
            if escaping is not None and escaping in self:
                self[escaping].escapes = True

    def box(self, accesses: Sequence[Access], depth: int) -> list[Span | None]:
        """What the accesses may touch in one iteration of the `depth` outer loops, guards aside."""
        facts = accesses[0].place.facts[depth]
        spans = [[self._span(a, i, depth) for i in a.node.indices] for a in accesses]
        return [_hull(along_axis, facts) for along_axis in zip(*spans, strict=True)]

    def _span(self, access: Access, position: PrimExpr, depth: int) -> Span | None:
        facts = access.place.facts[-1]
        if position.dtype.lanes != 1 or reads_state(position):
            return None
        inner = {loop.loop_var: loop.domain for loop in access.place.loops[depth:]}
        if any(reads_state(domain.extent) for domain in inner.values()):
            return None
        span = facts.relaxed(facts.poly(position), inner)
        if span is None or not self._let_bound.isdisjoint(span[0].variables | span[1].variables):
            return None
        return span


def _hull(spans: Sequence[Span | None], facts: Facts) -> Span | None:
    known = [span for span in spans if span is not None]
    if len(known) < len(spans):
        return None
    low, high = known[0]
    for first, last in known[1:]:
        low, high = facts.minimum(low, first), facts.maximum(high, last)
    return low, high
