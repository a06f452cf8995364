"""Classifies each kernel for fusion, by how its blocks index what they read and write."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.ir.module import IRModule
from treadle.ir.structural import StructuralKey
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.relax.op.definition import OpPatternKind as Kind

OP_PATTERN = "op_pattern"


def AnnotateTIROpPattern() -> Pass:
    """Give each PrimFunc that lacks it the attribute `op_pattern`, which `FuseOps` reads."""

    def annotate(func: tir.PrimFunc, mod: IRModule, ctx: PassContext) -> tir.PrimFunc:
        if OP_PATTERN in func.attrs:
            return func
        return func.with_attr(OP_PATTERN, int(kernel_kind(func)))

    return FunctionPass(tir.PrimFunc, annotate, PassInfo(0, "AnnotateTIROpPattern"))


def kernel_kind(func: tir.PrimFunc) -> Kind:
    blocks = _plain_blocks(func)
    if not blocks or func.attrs.get("tir.is_scheduled"):
        return Kind.OPAQUE
    kinds = [_block_kind(block) for block in blocks]
    # Whatever follows a reduction, as in softmax, makes it a kernel that takes an epilogue.
    if Kind.COMM_REDUCE in kinds[:-1] or _is_stencil(blocks):
        kinds.append(Kind.OUT_ELEMWISE_FUSABLE)
    return max(kinds)


def _is_stencil(blocks: list[tir.Block]) -> bool:
    """Whether a block combines several elements of an earlier one, which must then be stored."""
    earlier: set[tir.Buffer] = set()
    for block in blocks:
        loads = [load for load in find(tir.BufferLoad, block.body) if load.buffer in earlier]
        if len(set(map(StructuralKey, loads))) > 2 * len({load.buffer for load in loads}):
            return True
        earlier.update(region.buffer for region in block.writes)
    return False


def _plain_blocks(func: tir.PrimFunc) -> list[tir.Block]:
    """The blocks of a function that is a sequence of serial loop nests. Otherwise, none."""
    body = func.body
    if isinstance(body, tir.BlockRealize) and not body.block.iter_vars:
        body = body.block.body
    blocks = []
    for nest in tir.statements(body):
        while isinstance(nest, tir.For) and nest.kind == tir.ForKind.SERIAL:
            nest = nest.body
        if not isinstance(nest, tir.BlockRealize):
            return []
        # A block that only checks the operands' sizes computes nothing, and goes wherever they do.
        if (
            nest.block.iter_vars
            or not isinstance(nest.block.body, tir.AssertStmt)
            or nest.block.writes
        ):
            blocks.append(nest.block)
    return blocks


def _block_kind(block: tir.Block) -> Kind:
    body = block.body
    while isinstance(body, tir.LetStmt):
        body = body.body
    parts = tir.statements(body)
    stores = [part for part in parts if isinstance(part, tir.BufferStore)]
    if len(stores) != len(parts) or block.match_buffers:
        return Kind.OPAQUE
    spatial = {v.var for v in block.iter_vars if v.iter_type == tir.IterVar.DataPar}
    reduced = {v.var for v in block.iter_vars if v.iter_type == tir.IterVar.CommReduce}
    if len(spatial) + len(reduced) != len(block.iter_vars):
        return Kind.OPAQUE
    if not all(_only_variables(store.indices, spatial) for store in stores):
        return Kind.OPAQUE

    written = {store.buffer for store in stores}
    loads = find(tir.BufferLoad, block.body)
    if reduced:
        moving = {v.var for v in block.iter_vars if v.domain.extent != 1}
        reads_once = all(
            _only_variables(load.indices, spatial | reduced) and moving <= set(load.indices)
            for load in loads
            if load.buffer not in written
        )
        return Kind.COMM_REDUCE if reads_once else Kind.OUT_ELEMWISE_FUSABLE

    kinds = [_load_kind(load.indices, stores[0].indices) for load in loads]
    for load, kind in zip(loads, kinds, strict=True):
        if load.buffer in written and kind != Kind.ELEMWISE:
            return Kind.OPAQUE
    loosest = max(kinds, default=Kind.ELEMWISE)
    # Adding a bias is elementwise in the operand that has the result's shape.
    return Kind.ELEMWISE if loosest == Kind.BROADCAST and Kind.ELEMWISE in kinds else loosest


def _only_variables(indices: Sequence[tir.PrimExpr], allowed: set[tir.Var]) -> bool:
    return all(isinstance(index, tir.IntImm) or index in allowed for index in indices)


def _load_kind(read: Sequence[tir.PrimExpr], written: Sequence[tir.PrimExpr]) -> Kind:
    if len(read) == len(written) and all(a is b for a, b in zip(read, written, strict=True)):
        return Kind.ELEMWISE
    remaining = iter(written)
    in_order = all(
        any(index is other for other in remaining)
        for index in read
        if not isinstance(index, tir.IntImm)
    )
    return Kind.BROADCAST if in_order else Kind.INJECTIVE
