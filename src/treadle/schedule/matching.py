"""Matching the body of a block with the description of a tensor intrinsic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import tir
from treadle.analysis.images import substituted
from treadle.analysis.nest import BlockSite, inside
from treadle.arith import Facts, Poly
from treadle.arith.facts import is_index, reads_state
from treadle.dtype import DataType
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import Steps, rewrite, trampoline
from treadle.schedule.legality import require
from treadle.tir import Buffer, BufferRegion, PrimExpr, Range, Var, op


def match_description(desc: tir.PrimFunc, site: BlockSite) -> list[BufferRegion]:
    """The region that each buffer of a description stands for in a block that computes the same."""
    matcher = _Matcher(site)
    body = desc.body.block.body if isinstance(desc.body, tir.BlockRealize) else desc.body
    trampoline(matcher.match(body, site.block.body))
    return [matcher.region(desc.buffer_map[param]) for param in desc.params]


def widened(kernel: tir.PrimFunc, dtype: DataType) -> tir.PrimFunc:
    """A kernel whose buffers have layouts of a type that can address those of its caller.

    Its expressions keep their types, but for the offsets that it gives to TensorIR's own builtins.
    """
    buffers = kernel.buffer_map.values()
    fields = [part for b in buffers for part in (*b.shape, *b.strides, b.elem_offset)]
    if not all(part.is_atom and part.dtype.bits < dtype.bits for part in fields):
        return kernel
    fresh = {part: Var(part.name, dtype) for part in fields if isinstance(part, Var)}
    facts, values = Facts(), {old: Poly.of(new) for old, new in fresh.items()}

    def wide(part: PrimExpr) -> PrimExpr:
        return facts.expr(substituted(facts.poly(part), values, facts), dtype)

    views = {
        b: b.replace(
            shape=list(map(wide, b.shape)),
            strides=list(map(wide, b.strides)),
            elem_offset=wide(b.elem_offset),
        )
        for b in buffers
    }

    def offsets(node: Node) -> Node | None:
        if not (isinstance(node, tir.Call) and getattr(node.op, "name", "").startswith("tir.tvm_")):
            return None
        is_offset = (
            is_index(a) and not fresh.keys().isdisjoint(tir.variables(a)) for a in node.args
        )
        return node.replace(
            args=[wide(a) if w else a for a, w in zip(node.args, is_offset, strict=True)]
        )

    narrow = {old: op.cast(new, old.dtype) for old, new in fresh.items()}
    return tir.substitute(rewrite(kernel, offsets), {**narrow, **views})  # type: ignore[no-any-return]


class _Matcher:
    def __init__(self, site: BlockSite) -> None:
        self.site, self.facts = site, site.inner_facts()
        self.variables: dict[Var, PrimExpr] = {}
        self.inner: set[Var] = set()
        self.origins: dict[Buffer, tuple[Buffer, list[Poly]]] = {}

    def _expect(self, holds: bool, what: str) -> None:
        require(holds, f"{{0}} and the intrinsic's description differ in {what}", self.site)

    def region(self, described: Buffer) -> BufferRegion:
        self._expect(described in self.origins, f"their use of {described.name}")
        buffer, origin = self.origins[described]
        extents = [1] * (len(origin) - len(described.shape)) + list(described.shape)
        dtypes = (size.dtype for size in buffer.shape)
        axes = [
            Range.from_min_extent(self.facts.expr(start, dtype), op.cast(extent, dtype))
            for start, extent, dtype in zip(origin, extents, dtypes, strict=True)
        ]
        return BufferRegion(buffer, axes)

    def match(self, ours: Any, theirs: Any) -> Steps[None]:
        if isinstance(ours, PrimExpr) and is_index(ours) and not reads_state(ours):
            same = (
                isinstance(theirs, PrimExpr) and is_index(theirs) and self._gap(ours, theirs) == 0
            )
            self._expect(same, f"an index, where the description has {ours}" if not same else "")
        elif isinstance(ours, tuple) and isinstance(theirs, tuple):
            self._expect(len(ours) == len(theirs), "the number of their parts")
            for pair in zip(ours, theirs, strict=True):
                yield self.match(*pair)
        elif not isinstance(ours, Node) or ours.is_atom:
            known = self.variables.get(ours, ours) if isinstance(ours, Var) else ours
            self._expect(structural_equal(known, theirs), "a constant, a type or an operator")
        else:
            self._expect(
                type(ours) is type(theirs), f"a {type(ours).__name__} and a {type(theirs).__name__}"
            )
            for name in self._bind(ours, theirs):
                yield self.match(getattr(ours, name), getattr(theirs, name))

    def _bind(self, ours: Node, theirs: Any) -> Sequence[str]:
        """Pair what two nodes define or touch, and return the fields that are left to compare."""
        match ours:
            case tir.For():
                self._pair(ours.loop_var, theirs.loop_var, theirs.domain)
                return "min", "extent", "step", "body"
            case tir.IterVar():
                self._pair(ours.var, theirs.var, theirs.domain)
                return "dom", "iter_type"
            case tir.LetStmt() | tir.Let():
                self._pair(ours.var, theirs.var, None)
                return "value", "body"
            case tir.Block():
                self._expect(not (theirs.alloc_buffers or theirs.match_buffers), "their buffers")
                return "iter_vars", "init", "body"
            case tir.BufferLoad() | tir.BufferStore():
                self._align(ours, theirs)
                return (
                    ("predicate", "value") if isinstance(ours, tir.BufferStore) else ("predicate",)
                )
        return ours.argument_names

    def _pair(self, ours: Var, theirs: Var, domain: Range | None) -> None:
        self.variables[ours] = (
            op.cast(theirs, ours.dtype) if theirs.dtype.bits < ours.dtype.bits else theirs
        )
        self.inner.add(theirs)
        if domain is not None:
            inside(self.facts, theirs, domain)

    def _gap(self, ours: PrimExpr, theirs: PrimExpr) -> Poly:
        values = {
            var: self.facts.poly(self.variables[var])
            for var in tir.variables(ours)
            if var in self.variables
        }
        return self.facts.recombined(
            self.facts.poly(theirs) - substituted(self.facts.poly(ours), values, self.facts)
        )

    def _align(
        self, ours: tir.BufferLoad | tir.BufferStore, theirs: tir.BufferLoad | tir.BufferStore
    ) -> None:
        """Each access of a buffer must be the description's, moved by one fixed origin."""
        described, buffer = ours.buffer, theirs.buffer
        extra = len(theirs.indices) - len(ours.indices)
        fits = (
            extra >= 0 and described.dtype is buffer.dtype and described.scope() == buffer.scope()
        )
        self._expect(fits, f"the rank, type or scope of {buffer.name}")
        wanted = [tir.const(0)] * extra + list(ours.indices)
        origin = list(map(self._gap, wanted, theirs.indices))
        is_fixed = all(start.variables.isdisjoint(self.inner) for start in origin)
        known = self.origins.setdefault(described, (buffer, origin))
        self._expect(is_fixed and known == (buffer, origin), f"how they index {buffer.name}")
