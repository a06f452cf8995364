"""Filling the gaps that a change of layout leaves in a buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

from treadle import tir
from treadle.analysis import with_signature
from treadle.analysis.dependence import Access, is_single_assignment
from treadle.analysis.nest import BlockSite, Nest, Site
from treadle.arith.facts import reads_state
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite, walk
from treadle.schedule.domains import applied, in_own_loops, over_new_axes, own_nest, spatial_axes
from treadle.schedule.edits import Edit, followed_by, nested, preceded_by
from treadle.schedule.legality import require
from treadle.tir import Buffer, IndexMap, IterVar, PrimExpr, Var, builtin, op

PadLike: TypeAlias = int | float | PrimExpr | IndexMap | tir.PrimFunc | Callable[..., Any] | None
"""A trace keeps a function of the indices as a PrimFunc that evaluates it."""


class Padding:
    """The value of a buffer where `gaps` holds of the variables that `inverse` takes."""

    def __init__(
        self,
        old: Buffer,
        buffer: Buffer,
        inverse: IndexMap,
        gaps: PrimExpr | None,
        value: PadLike,
        site: Site,
    ) -> None:
        self.old_shape, self.buffer, self.inverse = old.shape, buffer, inverse
        self.gaps = tir.const(False) if gaps is None else gaps
        variables = inverse.initial_indices
        given: Any = value
        if isinstance(value, IndexMap):
            [given] = value.map_indices(variables)
        elif isinstance(value, tir.PrimFunc) and isinstance(value.body, tir.Evaluate):
            given = tir.substitute(
                value.body.value, dict(zip(value.params, variables, strict=True))
            )
        elif callable(value):
            given = value(*variables)
        if isinstance(given, float if buffer.dtype.is_float else int):
            given = tir.const(given, buffer.dtype)
        self.value = tir.convert(given)
        reason = f"the pad value is {self.value.dtype}, but {buffer.name} holds {buffer.dtype}"
        require(self.value.dtype is buffer.dtype, reason, site)
        require(not reads_state(self.value), "the pad value loads from a buffer", site)
        self.recorded = tir.PrimFunc(variables, tir.Evaluate(self.value))

    def _at(self, expr: PrimExpr, point: Sequence[PrimExpr]) -> PrimExpr:
        return tir.substitute(expr, dict(zip(self.inverse.initial_indices, point, strict=True)))  # type: ignore[no-any-return]

    def edits(self, nest: Nest) -> tuple[dict[Site, Edit], dict[Site, tir.Block], list[tir.Block]]:
        """The edits that fill the gaps, with the `heirs` and the `partial` blocks among them."""
        scope = next((site for site in nest.blocks if site.allocates(self.buffer)), nest.root)
        writers = scope.writers(self.buffer)
        axes = spatial_axes(self.buffer.shape)
        point = [axis.var for axis in axes]
        if (edit := self._widened(scope)) is not None:
            return edit, {}, []
        if not writers and not any(
            s.buffer is self.buffer for s in find(tir.BufferStore, scope.stmt)
        ):
            holds = op.equal(tir.BufferLoad(self.buffer, point), self._at(self.value, point))
            claim = op.any(op.logical_not(self._at(self.gaps, point)), holds)
            body = tir.Evaluate(builtin.call_intrin("bool", "tir.assume", claim))
            block = with_signature(tir.Block(axes, (), (), f"{self.buffer.name}_assumption", body))
            return {scope.children[0]: preceded_by(in_own_loops(block))}, {}, []
        require(bool(writers), f"{self.buffer.name} is written outside every block", scope)
        top = own_nest(writers[0])
        if top is not None and len(writers) == 1 and (merged := self._merged(writers[0], axes)):
            return {top: in_own_loops(merged)}, {writers[0]: merged}, []
        store = tir.BufferStore(self.buffer, self._at(self.value, point), point)
        block = with_signature(tir.Block(axes, (), (), f"{self.buffer.name}_padding", store))
        fill = in_own_loops(block, lambda *loops: self._at(self.gaps, loops))
        return {scope.child_toward(writers[-1]): followed_by(fill)}, {}, [block]

    def _merged(self, site: BlockSite, axes: Sequence[IterVar]) -> tir.Block | None:
        """The only writer, run over the new shape, if it can store the pad value itself."""
        block, point = site.block, [axis.var for axis in axes]
        stores = [block.body] if block.init is None else [block.body, block.init]
        if not all(isinstance(s, tir.BufferStore) and s.buffer is self.buffer for s in stores):
            return None
        if not is_single_assignment(site) or block.match_buffers:
            return None
        written = Access.of(site, block.writes[0])
        original = list(map(written.facts.poly, self._original(block.writes[0])))
        spatial = [a for a in block.iter_vars if a.iter_type == IterVar.DataPar]
        if original != [written.facts.poly(axis.var) for axis in spatial]:
            return None
        values = dict(zip((a.var for a in spatial), applied(self.inverse, point), strict=True))
        facts = site.nest.facts
        if not all(
            facts.equal(a.domain.extent, size)
            for a, size in zip(spatial, self.old_shape, strict=True)
        ):
            return None

        others = [axis for axis in block.iter_vars if axis.iter_type != IterVar.DataPar]
        return self._storing_padding(over_new_axes(site, [*axes, *others], values), point)  # type: ignore[no-any-return]

    def _widened(self, scope: BlockSite) -> dict[Site, Edit] | None:
        """Likewise for loops that index the buffer directly, and store to nothing else."""
        stores = [s for s in find(tir.BufferStore, scope.stmt) if s.buffer is self.buffer]
        tops = [
            top for top in scope.children if stores and find(tir.BufferStore, top.stmt) == stores
        ]
        if not tops:
            return None
        facts, body, variables = scope.inner_facts(), tops[0].stmt, []
        for size in self.old_shape:
            if not (_is_counted(body) and facts.equal(body.extent, size)):
                return None
            variables.append(body.loop_var)
            facts.bind(body.loop_var, body.domain)
            body = body.body
        for part in walk(body):
            if isinstance(part, tir.BufferLoad | tir.BufferStore) and part.buffer is self.buffer:
                if not all(map(facts.equal, applied(self.inverse, part.indices), variables)):
                    return None
            elif isinstance(part, tir.Stmt) and not _always_runs(part):
                return None
        loops = [(Var(f"ax{k}", size.dtype), size) for k, size in enumerate(self.buffer.shape)]
        point = [var for var, _ in loops]
        values = zip(variables, applied(self.inverse, point), strict=True)
        body = tir.substitute(body, {var: op.cast(value, var.dtype) for var, value in values})
        return {tops[0]: nested(loops, self._storing_padding(body, point))}

    def _storing_padding(self, writer: tir.Stmt, point: Sequence[PrimExpr]) -> Any:
        def padded(node: Node) -> Node | None:
            if isinstance(node, tir.BufferLoad | tir.BufferStore) and node.buffer is self.buffer:
                node = node.replace(indices=point)
            if not isinstance(node, tir.BufferStore):
                return with_signature(node) if isinstance(node, tir.Block) else node
            gap, value = self._at(self.gaps, point), self._at(self.value, point)
            return node.replace(value=op.if_then_else(gap, value, node.value))

        return rewrite(writer, padded)

    def _original(self, region: tir.BufferRegion) -> list[PrimExpr]:
        return applied(self.inverse, [axis.min for axis in region.region])


def _is_counted(stmt: tir.Stmt) -> TypeGuard[tir.For]:
    is_serial = isinstance(stmt, tir.For) and stmt.kind is tir.ForKind.SERIAL
    return is_serial and bool(stmt.min == 0) and stmt.step is None  # type: ignore[attr-defined]


def _always_runs(stmt: tir.Stmt) -> bool:
    """Whether a statement does nothing but run all that it holds, at least once."""
    match stmt:
        case tir.For(extent=tir.IntImm(value=count)):
            return _is_counted(stmt) and count > 0
        case tir.BlockRealize():
            return not (stmt.iter_values or op.conjuncts(stmt.predicate))
        case tir.Block():
            return not (stmt.init or stmt.match_buffers)
    return isinstance(stmt, tir.SeqStmt)
