"""Removes `match_buffer`: an access to a view becomes an access to the buffer that it views."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, rewrite, trampoline, walk
from treadle.lowering.addresses import flat_offset, shifted
from treadle.lowering.statements import walk_statements, with_parts
from treadle.tir import Block, Buffer, BufferRegion, IntImm, PrimExpr, Stmt, Var, builtin


def remove_views(body: Stmt) -> Stmt:
    if any(isinstance(stmt, Block) and stmt.match_buffers for stmt in walk_statements(body)):
        return trampoline(_without_views(body))
    return body


def _without_views(stmt: Stmt) -> Steps[Stmt]:
    # Outer views go first, so that the source of each is a buffer with true strides.
    while isinstance(stmt, Block) and stmt.match_buffers:
        first, *rest = stmt.match_buffers
        stmt = _seen_through(stmt.replace(match_buffers=rest), first.buffer, first.source)
    return (yield from with_parts(stmt, _without_views))


def _seen_through(block: Block, view: Buffer, source: BufferRegion) -> Block:
    whole, starts = source.buffer, [span.min for span in source.region]
    leading = len(starts) - len(view.shape)  # the axes that the view lacks have one element
    if leading < 0 or view.dtype is not whole.dtype:
        raise BadValueError(
            f"{view.name} is {view.dtype} of rank {len(view.shape)}, so it cannot view "
            f"{whole.name}, which is {whole.dtype} of rank {len(starts)}"
        )

    def in_source(indices: Sequence[PrimExpr]) -> list[PrimExpr]:
        return [*starts[:leading], *map(shifted, indices, starts[leading:])]

    def redirect(node: Node) -> Node | None:
        if isinstance(node, tir.BufferLoad | tir.BufferStore) and node.buffer is view:
            return node.replace(buffer=whole, indices=in_source(node.indices))
        if isinstance(node, BufferRegion) and node.buffer is view:
            firsts = in_source([span.min for span in node.region])
            extents = [1] * leading + [span.extent for span in node.region]
            return BufferRegion(whole, list(map(tir.Range.from_min_extent, firsts, extents)))
        return None

    block = rewrite(block, redirect)
    strides = _strides(whole)[leading:]
    described = [
        *zip(view.shape, (span.extent for span in source.region[leading:]), strict=True),
        *zip(view.strides, strides, strict=False),
    ]
    if any(view.data is (n.data if isinstance(n, Buffer) else n) for n in walk(block)):
        _require_strides(view, strides)
        if not isinstance(view.elem_offset, Var):  # then the pointer has to carry the offset
            first = builtin.address_of(whole[starts])
            if view.elem_offset != 0:
                raise BadValueError(f"the offset of the view {view.name} must be 0 or a variable")
            block = block.replace(body=tir.LetStmt(view.data, first, block.body))
    if isinstance(view.elem_offset, Var):
        described += [(view.data, whole.data), (view.elem_offset, flat_offset(whole, starts))]
    values = {
        part: value.astype(part.dtype)
        for part, value in described
        if isinstance(part, Var) and part not in set(tir.variables(value))
    }
    return tir.substitute(block, values)  # type: ignore[no-any-return]


def _strides(buffer: Buffer) -> list[PrimExpr]:
    dense = [tir.index(1)]
    for extent in reversed(buffer.shape[1:]):
        dense.insert(0, dense[0] * extent)
    return list(buffer.strides) or dense[: len(buffer.shape)]


def _require_strides(view: Buffer, actual: Sequence[PrimExpr]) -> None:
    """Whoever is handed the view's pointer counts on the strides that it declares."""
    for axis, (said, true) in enumerate(zip(view.strides, actual, strict=False)):
        if isinstance(said, IntImm) and isinstance(true, IntImm) and said.value != true.value:
            raise BadValueError(
                f"the view {view.name} declares the stride {said.value} for axis {axis}, but what "
                f"it views has {true.value}"
            )
