"""Puts a barrier wherever one thread of a block may touch what another has, and one of them writes.

The iterations of a bound loop are independent by declaration. So in global memory, only accesses
under different runs of bound loops can conflict. In shared memory any two can. Two that use one
index, which differs from thread to thread, never do. Blocks cannot wait for each other, so a
conflict between them is an error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile

from treadle import tir
from treadle.arith import AffineMap, Facts
from treadle.arith.facts import reads_state
from treadle.errors import BadValueError
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import Steps, find, trampoline, walk
from treadle.lowering.gpu.intrinsics import WARP_PRODUCT, barrier, is_barrier
from treadle.lowering.gpu.threads import (
    BLOCK,
    LOCAL,
    PER_BLOCK,
    SHARED,
    THREAD,
    VIRTUAL,
    rewrite_launches,
    scope_of,
    tag_of,
)
from treadle.lowering.statements import walk_statements
from treadle.tir import For, IntImm, PrimExpr, Stmt, Var, builtin


@dataclass(frozen=True, eq=False)
class _Touch:
    pointer: Var
    indices: Sequence[PrimExpr] | None
    """None if it is not known which elements."""
    writes: bool
    loops: Sequence[For]

    @cached_property
    def threads(self) -> list[Var]:
        real = {tag_of(x): x.loop_var for x in self.loops if tag_of(x).startswith(THREAD)}
        return [*real.values(), *(x.loop_var for x in self.loops if VIRTUAL in tag_of(x))]

    @cached_property
    def blocks(self) -> set[Var]:
        bound = (x for x in self.loops if tag_of(x).startswith(BLOCK))
        return {
            x.loop_var for x in bound if not (isinstance(x.extent, IntImm) and x.extent.value < 2)
        }

    @cached_property
    def _mapping(self) -> AffineMap:
        scalars = [index for index in self.indices or () if index.dtype.lanes == 1]
        return AffineMap(scalars, {loop.loop_var: loop.domain for loop in self.loops})

    def repeats(self, owners: Iterable[Var]) -> bool:
        """Whether the loop of one of these runs many times in a launch."""
        inner = dropwhile(tag_of, self.loops)
        return not set(owners).isdisjoint(loop.loop_var for loop in inner)

    def has_one_owner(self, other: _Touch, owners: Iterable[Var]) -> bool:
        """Whether an element that both touch is always met with the same values of these."""
        is_alike = self.indices is not None and structural_equal(self.indices, other.indices)
        return is_alike and all(map(self._mapping.determines, owners))

    def conflicts_with(self, other: _Touch) -> bool:
        if self.pointer is not other.pointer or not (self.writes or other.writes):
            return False
        if self.threads != other.threads:
            return True
        is_shared = scope_of(self.pointer) in (SHARED, PER_BLOCK) and self is not other
        may_meet = is_shared or self.repeats(self.threads)
        return may_meet and not self.has_one_owner(other, self.threads)

    def misses_threads(self, other: _Touch, everywhere: Sequence[For]) -> bool:
        """Whether more threads may touch their local memory than make this store to it.

        Outside the loops of an axis, as many do as the longest of them `everywhere` has.
        """
        for loop in (x for x in self.loops if tag_of(x).startswith(THREAD)):
            theirs, all_ = (
                [x for x in loops if tag_of(x) == tag_of(loop)]
                for loops in (other.loops, everywhere)
            )
            if not all(Facts().prove(x.extent <= loop.extent) for x in theirs or all_):
                return True
        return False

    def crosses_blocks(self, other: _Touch) -> bool:
        """Whether this store may be another block's than a touch of the same element."""
        if scope_of(self.pointer) in (LOCAL, SHARED, PER_BLOCK):  # each block has its own copy
            return not self.blocks <= other.blocks
        if self.blocks != other.blocks:
            return True
        return self.repeats(self.blocks) and not self.has_one_owner(other, self.blocks)


@dataclass(frozen=True)
class _Exposure:
    """What a statement touches before its first barrier, and after its last."""

    first: Sequence[_Touch] = ()
    last: Sequence[_Touch] = ()
    always_waits: bool = False

    def then(self, later: _Exposure) -> _Exposure:
        return _Exposure(
            self.first if self.always_waits else [*self.first, *later.first],
            later.last if later.always_waits else [*self.last, *later.last],
            self.always_waits or later.always_waits,
        )

    def races_with(self, later: _Exposure) -> bool:
        return any(a.conflicts_with(b) for a in self.last for b in later.first)


_WAIT = _Exposure(always_waits=True)


def insert_barriers(body: Stmt) -> Stmt:
    return rewrite_launches(body, _with_barriers)


def _with_barriers(loop: For) -> Stmt:
    launch = _Launch(loop)
    body, _ = trampoline(launch.visit(loop, ()))
    loops = [stmt for stmt in walk_statements(loop) if isinstance(stmt, For)]
    for pointer, touches in launch.touches.items():
        pairs = [(a, b) for a in touches if a.writes for b in touches]
        if scope_of(pointer) == LOCAL and any(a.misses_threads(b, loops) for a, b in pairs):
            raise BadValueError(
                f"{pointer.name} is in local memory, but a thread may read a part of it that "
                "another thread wrote"
            )
        if any(a.crosses_blocks(b) for a, b in pairs):
            raise BadValueError(
                f"one block of a launch may use what another writes to {pointer.name}, and blocks "
                "cannot wait for each other: bind only the outermost loops to blockIdx"
            )
    return body


class _Launch:
    def __init__(self, launch: For) -> None:
        self._named = {s.var for s in walk_statements(launch) if isinstance(s, tir.LetStmt)}
        self._written = {t.pointer for t in self._touches(launch, ()) if t.writes}
        self.touches: defaultdict[Var, list[_Touch]] = defaultdict(list)
        """Those of what the launch writes, as far as it has been visited."""

    def _touches(self, root: Node, loops: Sequence[For]) -> Iterator[_Touch]:
        for node in walk(root):
            if isinstance(node, tir.BufferLoad | tir.BufferStore):
                is_known = self._named.isdisjoint(tir.variables(*node.indices))
                is_known &= not any(map(reads_state, node.indices))
                writes = isinstance(node, tir.BufferStore)
                yield _Touch(node.buffer.data, node.indices if is_known else None, writes, loops)
            elif isinstance(node, tir.Call) and not builtin.is_pure(node):
                for handle in (arg for arg in node.args if arg.dtype.is_handle):
                    elements = (load.buffer.data for load in find(tir.BufferLoad, handle)[:1])
                    for pointer in (*elements, *tir.variables(handle)):
                        yield _Touch(pointer, None, node.op is not WARP_PRODUCT, loops)

    def _own(self, stmt: Stmt, loops: Sequence[For]) -> _Exposure:
        """What a statement touches, apart from the statements in it."""
        is_leaf = isinstance(stmt, tir.BufferStore)
        roots = [stmt] if is_leaf else [x for x in stmt.children() if isinstance(x, PrimExpr)]
        touches = [
            touch
            for root in roots
            for touch in self._touches(root, loops)
            if touch.pointer in self._written
        ]
        for touch in touches:
            self.touches[touch.pointer].append(touch)
        touches = [touch for touch in touches if scope_of(touch.pointer) != LOCAL]
        return _Exposure(touches, touches)

    def visit(self, stmt: Stmt, loops: Sequence[For]) -> Steps[tuple[Stmt, _Exposure]]:
        if is_barrier(stmt):
            return stmt, _WAIT
        own, parts = self._own(stmt, loops), []
        if isinstance(stmt, tir.SeqStmt):
            for part in stmt.seq:
                part, exposure = _after(own, *(yield self.visit(part, loops)))
                parts.append(part)
                own = own.then(exposure)
            return tir.sequence(parts), own
        inside, exposures = [*loops, stmt] if isinstance(stmt, For) else loops, []
        repeats = isinstance(stmt, For | tir.While) and not tag_of(stmt)
        for child in stmt.children():
            if isinstance(child, Stmt):
                child, exposure = _after(own, *(yield self.visit(child, inside)))
                if repeats:
                    child, exposure = _after(exposure, child, exposure)
                if isinstance(stmt, tir.While) and exposure.races_with(own):
                    child, exposure = tir.sequence([child, barrier()]), exposure.then(_WAIT)
                parts.append(child)
                exposures.append(exposure if _runs(stmt) else replace(exposure, always_waits=False))
        for exposure in exposures:
            own = own.then(exposure)
        changed = iter(parts)
        return stmt.map_children(lambda c: next(changed) if isinstance(c, Stmt) else c), own


def _after(earlier: _Exposure, stmt: Stmt, exposure: _Exposure) -> tuple[Stmt, _Exposure]:
    if not earlier.races_with(exposure):
        return stmt, exposure
    return tir.sequence([barrier(), stmt]), _WAIT.then(exposure)


def _runs(stmt: Stmt) -> bool:
    """Whether the statement in this one is sure to be reached."""
    if isinstance(stmt, For):
        return bool(tag_of(stmt)) or (isinstance(stmt.extent, IntImm) and stmt.extent.value > 0)
    return not isinstance(stmt, tir.IfThenElse | tir.While)
