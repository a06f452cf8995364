"""The regions of buffers that a block reads and writes, derived from its body."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from treadle import tir
from treadle.analysis.regions import Domains, hull, narrowed, relaxed, through_view
from treadle.ir.node import Node
from treadle.ir.traversal import find
from treadle.tir import Block, Buffer, BufferRegion, PrimExpr, Var, op
from treadle.tir.buffer import point
from treadle.tir.builtin import IF_THEN_ELSE

_READ, _WRITE = 1, 2
"""The bits of the mask that `tvm_access_ptr` takes."""


@dataclass(frozen=True)
class _Context:
    """What is bound between the top of the block and one of its nodes."""

    loops: Domains = field(default_factory=dict)
    values: Mapping[Var, PrimExpr] = field(default_factory=dict)

    def given(self, condition: PrimExpr) -> _Context:
        if not self.loops:
            return self
        return replace(self, loops=narrowed(self.loops, tir.substitute(condition, self.values)))

    def binding(self, pairs: Iterable[tuple[Var, PrimExpr]]) -> _Context:
        added = {var: tir.substitute(value, self.values) for var, value in pairs}
        return replace(self, values={**self.values, **added})


class _Detector:
    def __init__(self, block: Block, buffers: Mapping[Var, Buffer], everything: bool) -> None:
        self.reads: dict[Buffer, BufferRegion] = {}
        self.writes: dict[Buffer, BufferRegion] = {}
        self.opaque: dict[Buffer, BufferRegion] = {}
        self._views = {view.buffer.data: view for view in block.match_buffers}
        self._buffers, self._everything = buffers, everything
        self._local = {buffer.data for buffer in block.alloc_buffers}
        parts = [block.body] if block.init is None else [block.body, block.init]
        stack: list[tuple[Node, _Context]] = [(part, _Context()) for part in parts]
        while stack:
            stack += reversed(self._visit(*stack.pop()))
        if block.init is not None:  # a reduction's result does not depend on what was there
            self.reads = {b: region for b, region in self.reads.items() if b not in self.writes}

    def _visit(self, node: Node, context: _Context) -> list[tuple[Node, _Context]]:
        """Record the node's own accesses, and return its children with their contexts."""
        match node:
            case Var():
                self._add_whole(self.opaque, node)
                return []
            case tir.BufferLoad() | tir.BufferStore():
                found = self.reads if isinstance(node, tir.BufferLoad) else self.writes
                self._add(found, BufferRegion(node.buffer, _touched(node)), context)
            case tir.BlockRealize(block=inner):
                variables = [iter_var.var for iter_var in inner.iter_vars]
                inside = context.binding(zip(variables, node.iter_values, strict=True))
                for found, regions in (self.reads, inner.reads), (self.writes, inner.writes):
                    for region in regions:
                        self._add(found, region, inside)
                return []
            case tir.For():
                domain = tir.substitute(node.domain, context.values)
                inside = replace(context, loops={**context.loops, node.loop_var: domain})
                return [(node.min, context), (node.extent, context), (node.body, inside)]
            case tir.LetStmt() | tir.Let():
                inside = context.binding([(node.var, node.value)])
                return [(node.value, context), (node.body, inside)]
            case tir.IfThenElse():
                return _branches(node.condition, node.then_case, node.else_case, context)
            case tir.Call() if node.op is IF_THEN_ELSE:
                return _branches(node.args[0], node.args[1], node.args[2], context)
            case tir.Call() if getattr(node.op, "name", None) == "tir.tvm_access_ptr":
                _, data, *rest, mask = node.args
                bits = mask.value if isinstance(mask, tir.IntImm) else _READ | _WRITE
                self._add_whole(
                    {_READ: self.reads, _WRITE: self.writes}.get(bits, self.opaque), data
                )
                return [(arg, context) for arg in rest]
            case tir.Allocate() | tir.AllocateConst():
                self._local.add(node.buffer_var)
        return [] if node.is_atom else [(child, context) for child in node.children()]

    def _add_whole(self, found: dict[Buffer, BufferRegion], data: Any) -> None:
        view = self._views.get(data)
        buffer = view.buffer if view else self._buffers.get(data)
        if buffer is not None:
            self._add(found, BufferRegion.full(buffer), _Context())

    def _add(self, found: dict[Buffer, BufferRegion], region: BufferRegion, at: _Context) -> None:
        ranges = [tir.substitute(axis, at.values) for axis in region.region]
        region = relaxed(BufferRegion(region.buffer, ranges), at.loops)
        while region.buffer.data in self._views:
            region = through_view(self._views[region.buffer.data], region)
        buffer = region.buffer
        if buffer.data not in self._local and (self._everything or buffer.data in self._buffers):
            found[buffer] = hull([found[buffer], region]) if buffer in found else region


def _touched(access: tir.BufferLoad | tir.BufferStore) -> list[tir.Range]:
    """An index that is rounded from a float can be anywhere on its axis."""

    def is_rounded(index: PrimExpr) -> bool:
        casts = () if index.is_atom else find(tir.Cast, index)
        return any(cast.value.dtype.is_float for cast in casts)

    is_load = isinstance(access, tir.BufferLoad)
    pairs = zip(access.indices, access.buffer.shape, strict=True)
    return [tir.Range(size) if is_load and is_rounded(i) else point(i) for i, size in pairs]


def _branches(
    condition: PrimExpr, taken: Node, otherwise: Node | None, context: _Context
) -> list[tuple[Node, _Context]]:
    parts = [(condition, context), (taken, context.given(condition))]
    if otherwise is not None:
        parts.append((otherwise, context.given(op.logical_not(condition))))
    return parts


def get_block_access_region(
    block: Block, buffer_var_map: Mapping[Var, Buffer] | None = None
) -> list[list[BufferRegion]]:
    """The regions that a block reads, that it writes, and whose address it passes on.

    `buffer_var_map` holds the buffers of interest by their data. Without it, they are all that the
    block does not allocate, but then a bare address is not traced to its buffer. A nested block
    counts for what its signature says.
    """
    found = _Detector(block, buffer_var_map or {}, everything=buffer_var_map is None)
    return [list(regions.values()) for regions in (found.reads, found.writes, found.opaque)]


def get_block_read_write_region(
    block: Block, buffer_var_map: Mapping[Var, Buffer] | None = None
) -> list[list[BufferRegion]]:
    """The regions that a block reads and writes. One whose address is passed on counts as both."""
    found = _Detector(block, buffer_var_map or {}, everything=buffer_var_map is None)
    return [list({**regions, **found.opaque}.values()) for regions in (found.reads, found.writes)]


def with_signature(block: Block) -> Block:
    """The block, declaring the regions that its body reads and writes."""
    declared = {region.buffer.data: region.buffer for region in (*block.reads, *block.writes)}
    found = _Detector(block, declared, everything=True)
    return block.replace(
        reads=list({**found.reads, **found.opaque}.values()),
        writes=list({**found.writes, **found.opaque}.values()),
    )
