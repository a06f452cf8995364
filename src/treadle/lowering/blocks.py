"""Replaces each block by what it means: a guard, a conditional `init`, and its body.

In the result each loop has a variable of its own, and none has an extent of one. A block's
allocations become `BufferRealize`, for `allocations.py` to place.
"""

from __future__ import annotations

from typing import Any

from treadle import tir
from treadle.arith.facts import reads_state
from treadle.errors import UnsupportedError
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, rewrite, trampoline, walk
from treadle.lowering.jumps import remove_jumps
from treadle.tir import Buffer, BufferRegion, IntImm, PrimExpr, Stmt, Var, op
from treadle.tir.stmt import no_op


def remove_blocks(body: Stmt) -> Stmt:
    # Jumps go first: each needs its loop, and a loop of one iteration is removed here.
    return trampoline(_BlockRemover().stmt(remove_jumps(body)))


def flat_offset(buffer: Buffer, indices: Any) -> PrimExpr:
    """Where an element lies, counted in elements from the buffer's data pointer."""
    offset = tir.index(0)
    for axis, position in enumerate(indices):
        if buffer.strides:
            offset += position * buffer.strides[axis].astype("int64")
        else:
            offset = offset * buffer.shape[axis] + position
    return offset + buffer.elem_offset


class _BlockRemover:
    def __init__(self) -> None:
        self._values: dict[Any, PrimExpr | Buffer] = {}
        self._views: dict[Buffer, BufferRegion] = {}

    def plain(self, node: Node) -> Any:
        """Rewrite something that holds no statement."""
        return rewrite(node, self._through_view, before=self._value_of)

    def _value_of(self, node: Node) -> Node | None:
        if isinstance(node, Buffer) and node not in self._values and node not in self._views:
            self._values[node] = node.map_children(self.plain)
        return self._values.get(node) if isinstance(node, Var | Buffer) else None

    def _through_view(self, node: Node) -> Node | None:
        if isinstance(node, tir.BufferLoad | tir.BufferStore) and node.buffer in self._views:
            source = self._views[node.buffer]
            indices = self._in_source(source, list(node.indices))
            return node.replace(buffer=source.buffer, indices=indices)
        return None

    @staticmethod
    def _in_source(source: BufferRegion, indices: list[PrimExpr]) -> list[PrimExpr]:
        """A view may lack the leading axes of its source, along which it has one element."""
        leading = len(source.region) - len(indices)
        starts = [span.min for span in source.region]
        return starts[:leading] + [a + b for a, b in zip(starts[leading:], indices, strict=True)]

    def stmt(self, stmt: Stmt) -> Steps[Stmt]:
        if isinstance(stmt, tir.BlockRealize):
            return (yield from self._block(stmt))
        if isinstance(stmt, tir.For):
            return (yield from self._loop(stmt))
        if isinstance(stmt, tir.BufferStore):
            return self.plain(stmt)  # type: ignore[no-any-return]
        inner = {}
        for child in stmt.children():
            inner[id(child)] = (
                (yield self.stmt(child)) if isinstance(child, Stmt) else self.plain(child)
            )
        return stmt.map_children(lambda child: inner[id(child)])

    def _loop(self, loop: tir.For) -> Steps[Stmt]:
        if loop.kind == tir.ForKind.THREAD_BINDING:
            raise UnsupportedError(f"the loop {loop.loop_var.name} is bound to a GPU thread")
        start, extent = self.plain(loop.min), self.plain(loop.extent)
        step = 1 if loop.step is None else self.plain(loop.step)
        extent = op.ceildiv(extent, step) if loop.step is not None else extent
        once = isinstance(extent, IntImm) and extent.value == 1
        var = Var(loop.loop_var.name, loop.loop_var.dtype)
        # The start is evaluated once: the body may change what it reads.
        pinned = Var("start", start.dtype) if reads_state(start) else start
        self._values[loop.loop_var] = pinned if once else pinned + var * step
        body: Stmt = yield self.stmt(loop.body)
        if not once:
            body = tir.For.over(var, extent, body, loop.kind).replace(annotations=loop.annotations)
        if (
            not (isinstance(extent, IntImm) and extent.value > 0)
            and (inits := _inits_alone(loop)) is not None
        ):
            self._values[loop.loop_var] = pinned
            body = tir.sequence([guarded(extent <= 0, (yield self.stmt(inits))), body])
        return body if pinned is start else tir.LetStmt(pinned, start, body)

    def _block(self, realize: tir.BlockRealize) -> Steps[Stmt]:
        block = realize.block
        guard = self.plain(realize.predicate)
        values = [self.plain(value) for value in realize.iter_values]
        for iter_var, value in zip(block.iter_vars, values, strict=True):
            self._values[iter_var.var] = value.astype(iter_var.dtype)
        for match in block.match_buffers:
            self._match(match)
        body: Stmt = yield self.stmt(block.body)
        if block.init is not None:
            reductions = [v for v in block.iter_vars if v.iter_type == tir.IterVar.CommReduce]
            at_start = op.all(*(self.plain(op.equal(v.var, v.domain.min)) for v in reductions))
            body = tir.sequence([guarded(at_start, (yield self.stmt(block.init))), body])
        for buffer in map(self.plain, reversed(block.alloc_buffers)):
            body = tir.BufferRealize(
                buffer, BufferRegion.full(buffer).region, tir.const(True), body
            )
        return guarded(guard, body)

    def _match(self, match: tir.MatchBufferRegion) -> None:
        view, source = match.buffer, self.plain(match.source)
        if source.buffer in self._views:
            outer = self._views[source.buffer]
            starts = self._in_source(outer, [span.min for span in source.region])
            extents = [1] * (len(starts) - len(source.region)) + [s.extent for s in source.region]
            source = BufferRegion(
                outer.buffer, list(map(tir.Range.from_min_extent, starts, extents))
            )
        self._views[view] = source
        whole, rank = source.buffer, len(source.region)
        origin = flat_offset(whole, [tir.index(0)] * rank)
        strides = [
            flat_offset(whole, [tir.index(int(axis == step)) for axis in range(rank)]) - origin
            for step in range(rank)
        ]
        described = [
            (view.data, whole.data),
            (view.elem_offset, flat_offset(whole, [span.min for span in source.region])),
            *zip(reversed(view.shape), (s.extent for s in reversed(source.region)), strict=False),
            *zip(reversed(view.strides), reversed(strides), strict=False),
        ]
        for part, value in described:
            if isinstance(part, Var) and not _mentions(value, part):
                self._values[part] = value.astype(part.dtype)


def _inits_alone(loop: tir.For) -> Stmt | None:
    """What an empty loop still has to do: start the reductions that it would have run."""
    if all(block.init is None for block in _blocks_under(loop)):
        return None

    def strip(node: Node) -> Node | None:
        if not isinstance(node, tir.BlockRealize):
            return (
                None
                if isinstance(node, tir.For | tir.SeqStmt) or not isinstance(node, Stmt)
                else no_op()
            )
        bindings = zip(node.block.iter_vars, node.iter_values, strict=True)
        kinds = {v.iter_type for v, value in bindings if _mentions(value, loop.loop_var)}
        if node.block.init is None or kinds != {tir.IterVar.CommReduce}:
            return no_op()
        kept = [c for c in op.conjuncts(node.predicate) if not _mentions(c, loop.loop_var)]
        return node.replace(predicate=op.all(*kept), block=node.block.replace(body=no_op()))

    stripped: Stmt = rewrite(loop.body, before=strip)
    return stripped if _blocks_under(stripped) else None


def _blocks_under(stmt: Stmt) -> list[tir.Block]:
    nodes = walk(stmt, enter=lambda node: isinstance(node, tir.For | tir.SeqStmt))
    return [node.block for node in nodes if isinstance(node, tir.BlockRealize)]


def _mentions(expr: PrimExpr, var: Var) -> bool:
    return var in set(tir.variables(expr))


def guarded(condition: PrimExpr, body: Stmt) -> Stmt:
    """`if condition: body`, or just `body` where there is nothing to test."""
    return tir.IfThenElse(condition, body) if op.conjuncts(condition) else body
