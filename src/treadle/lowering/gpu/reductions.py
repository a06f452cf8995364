"""Lowers a reduction whose terms are spread over the threads of a block.

Each thread combines its own terms. The partial results then meet in shared memory, in two rounds:
a few threads each combine a column of them, and every thread combines those few.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.analysis.reducers import NoReductionError, Reduction
from treadle.errors import UnsupportedError
from treadle.ir.traversal import Steps, trampoline
from treadle.lowering.blocks import allocating
from treadle.lowering.gpu.threads import LOCAL, SHARED, THREAD, VIRTUAL, scope_of, tag_of
from treadle.lowering.statements import guarded, walk_statements, with_parts
from treadle.tir import BlockRealize, BufferLoad, For, ForKind, IterVar, PrimExpr, Stmt, Var, op

_ONE_ROUND = 8
"""So few partial results are not worth a second barrier."""


def lower_thread_reductions(body: Stmt) -> Stmt:
    counters = {stmt.loop_var for stmt in walk_statements(body) if isinstance(stmt, For)}

    def visit(stmt: Stmt, around: Sequence[For]) -> Steps[Stmt]:
        nest, inner = [], stmt
        while isinstance(inner, For):
            nest.append(inner)
            inner = inner.body
        loops = [*around, *filter(tag_of, nest)]
        if isinstance(inner, BlockRealize):
            reduced, spatial = (counters & _bound_to(inner, kind) for kind in (True, False))
            if any(loop.loop_var in reduced for loop in loops):
                shared = _nest(nest, sharing := _Sharing(inner, loops, reduced, spatial))
                scratch.extend(sharing.buffers)
                return shared
        lowered: Stmt = yield from with_parts(inner, lambda part: visit(part, loops))
        return stmt if lowered is inner else _around(nest, lowered)

    # Placement moves these inward. Until then, they would hide the init of a sum that is empty.
    scratch: list[tir.Buffer] = []
    body = trampoline(visit(body, []))
    for buffer in scratch:
        body = allocating(buffer, body)
    return body


def _bound_to(realize: BlockRealize, is_reduced: bool) -> set[Var]:
    pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    values = (x for axis, x in pairs if (axis.iter_type == IterVar.CommReduce) == is_reduced)
    return set(tir.variables(*values))


def _around(loops: Sequence[For], body: Stmt) -> Stmt:
    for loop in reversed(loops):
        body = loop.replace(body=body)
    return body


def _nest(nest: Sequence[For], sharing: _Sharing) -> Stmt:
    """The innermost loops that only add terms go inside the threads, which meet after them."""
    start = len(nest)
    while start and (tag_of(nest[start - 1]) or nest[start - 1].loop_var not in sharing.spatial):
        start -= 1
    serial = [loop for loop in nest[start:] if not tag_of(loop)]
    return _around([*nest[:start], *filter(tag_of, nest[start:])], sharing.statement(serial))


class _Sharing:
    """A reduction block, and how the threads around it divide its results and its terms."""

    def __init__(
        self, realize: BlockRealize, loops: Sequence[For], reduced: set[Var], spatial: set[Var]
    ) -> None:
        self._realize, self._reduced, self.spatial = realize, reduced, spatial
        name = repr(realize.block.name_hint)
        for loop in loops:
            is_fit = tag_of(loop).startswith(THREAD) and loop.loop_var not in spatial
            if loop.loop_var in reduced and not is_fit:
                raise UnsupportedError(
                    f"{name} is reduced along {tag_of(loop)}: threads share a reduction only along "
                    f"a {THREAD} that selects terms and nothing else"
                )
        if realize.block.init is None:
            raise UnsupportedError(
                f"threads share the terms of {name}, which must then keep its init: leave out "
                "decompose_reduction"
            )
        try:
            self._reduction = Reduction.of(realize.block)
        except NoReductionError as error:
            reason = str(error).format(name)
            raise UnsupportedError(f"threads cannot share a reduction, since {reason}") from None
        real = {tag_of(loop): loop for loop in loops if tag_of(loop).startswith(THREAD)}
        virtual = [loop for loop in loops if tag_of(loop).startswith(VIRTUAL)]
        self._lanes = [loop for loop in real.values() if loop.loop_var in reduced]
        self._groups = [*virtual, *(loop for loop in real.values() if loop not in self._lanes)]
        self._lane = tir.const(0)
        for loop in self._lanes:
            self._lane = self._lane * loop.extent + (loop.loop_var - loop.min)
        self._count = math.prod((loop.extent for loop in self._lanes), start=tir.const(1))
        self.buffers: list[tir.Buffer] = []
        self._partials = [b[0] for b in self._declared("partial", [tir.const(1)], LOCAL)]

    def _declared(self, name: str, shape: Sequence[PrimExpr], scope: str) -> list[tir.Buffer]:
        made = [tir.decl_buffer(shape, x.dtype, name, scope=scope) for x in self._reduction.targets]
        self.buffers += made
        return made

    def statement(self, serial: Sequence[For]) -> Stmt:
        reduction, realize = self._reduction, self._realize
        own = realize.block.replace(
            init=None, body=reduction.update(self._partials, reduction.terms)
        )
        in_order = [
            loop.replace(kind=ForKind.SERIAL) if loop.kind != ForKind.UNROLLED else loop
            for loop in serial
        ]
        parts = [reduction.init(self._partials), _around(in_order, realize.replace(block=own))]
        count = self._count
        if not isinstance(count, tir.IntImm) or count.value > _ONE_ROUND:
            width = math.isqrt(count.value) if isinstance(count, tir.IntImm) else 16
            width = 1 << (width - 1).bit_length()
            parts.append(self._round(count, self._lane, width, self._lane < width))
            count = op.minimum(count, width)
        parts += [self._round(count, tir.const(0), 1, tir.const(True)), self._result(serial)]
        return tir.sequence(parts)

    def _round(self, count: PrimExpr, first: PrimExpr, step: int, takes_part: PrimExpr) -> Stmt:
        """The first `count` lanes publish their results, and each takes in every `step`th."""
        reduction, partials, groups = self._reduction, self._partials, self._groups
        board = self._declared("partials", [*(loop.extent for loop in groups), count], SHARED)

        def at(lane: PrimExpr) -> list[BufferLoad]:
            return [b[[*(loop.loop_var - loop.min for loop in groups), lane]] for b in board]

        turn = Var("turn", count.dtype)
        lane = first + turn * step
        one = guarded(lane < count, reduction.update(partials, at(lane)))
        gather = [
            reduction.init(partials),
            For.over(turn, op.ceildiv(count, step), one, ForKind.UNROLLED),
        ]
        publish = guarded(self._lane < count, reduction.init(at(self._lane), partials))
        return tir.sequence([publish, guarded(takes_part, tir.sequence(gather))])

    def _result(self, serial: Sequence[For]) -> Stmt:
        """The block once more, at the first of the points that the total stands for."""
        reduction, realize = self._reduction, self._realize
        firsts = {loop.loop_var: loop.min for loop in (*serial, *self._lanes)}
        kept = [  # a condition on the terms alone fails for an empty sum, which still has a result
            tir.substitute(condition, firsts)
            for condition in op.conjuncts(realize.predicate)
            if (used := set(tir.variables(condition))) & self.spatial or used.isdisjoint(firsts)
        ]
        if any(scope_of(target.buffer.data) != LOCAL for target in reduction.targets):
            kept.append(op.equal(self._lane, 0))
        block = realize.block.replace(body=reduction.update(reduction.targets, self._partials))
        if self._reduced <= firsts.keys():  # these were all the terms
            block = block.replace(init=None, body=reduction.init(reduction.targets, self._partials))
        values = [tir.substitute(value, firsts) for value in realize.iter_values]
        return BlockRealize(values, op.all(*kept), block)
