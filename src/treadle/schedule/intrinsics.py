"""Tensor intrinsics for integer dot products, and the tiling that prepares a block for one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from treadle import tir
from treadle.analysis import with_signature
from treadle.analysis.nest import Nest
from treadle.errors import ScheduleError
from treadle.schedule import BlockRV, LoopRV, Schedule, TensorIntrin
from treadle.schedule.edits import nested
from treadle.tir import Buffer, BufferLoad, BufferStore, ForKind, IterVar, PrimExpr, Range, Var
from treadle.tir.buffer import decl_buffer


def dot_product(
    name: str,
    dtypes: tuple[str, str, str],
    rows: int | None,
    depth: int,
    scopes: tuple[str, str, str] = ("", "", ""),
) -> str:
    """Register `C[i] += A[k] * B[i, k]`, or without `rows`, `C[0] += A[k] * B[k]`, by this name.

    The kernel is vector code for any CPU, from which LLVM chooses the instructions.
    """
    shapes = [depth], [depth] if rows is None else [rows, depth], [rows or 1]

    def buffers() -> list[Buffer]:
        fields = zip(shapes, dtypes, "ABC", scopes, strict=True)
        return [decl_buffer(s, t, n, scope=scope, offset_factor=1) for s, t, n, scope in fields]

    def update(operands: Sequence[Buffer], i: PrimExpr, k: PrimExpr) -> BufferStore:
        a, b, c = operands
        factors = BufferLoad(a, [k]), BufferLoad(b, [k] if rows is None else [i, k])
        term = factors[0].astype(c.dtype) * factors[1].astype(c.dtype)
        return BufferStore(c, BufferLoad(c, [i]) + term, [i])

    described, i, k = buffers(), Var("i", "int32"), Var("k", "int32")
    axes = {k: IterVar(Range(depth), "vk", IterVar.CommReduce)}
    if rows is not None:
        axes = {i: IterVar(Range(rows), "vi", IterVar.DataPar)} | axes
    store = update(described, axes[i].var if rows else tir.const(0), axes[k].var)
    block = with_signature(tir.Block(list(axes.values()), (), (), "update", store))
    loops = [(var, axis.domain.extent) for var, axis in axes.items()]
    desc = _function(described, nested(loops, tir.BlockRealize(list(axes), tir.op.all(), block)))

    operands, i, k = buffers(), i.renamed(), k.renamed()
    lanes = tir.For.over(i, tir.const(rows or 1), update(operands, i, k), ForKind.VECTORIZED)
    impl = _function(operands, tir.For.over(k, tir.const(depth), lanes, ForKind.UNROLLED))
    TensorIntrin.register(name, desc, impl, override=True)
    return name


def _function(buffers: Sequence[Buffer], body: tir.Stmt) -> tir.PrimFunc:
    params = {Var(buffer.name.lower(), "handle"): buffer for buffer in buffers}
    root = tir.BlockRealize((), tir.op.all(), with_signature(tir.Block((), (), (), "root", body)))
    return tir.PrimFunc(list(params), root, buffer_map=params)


def tile_with_tensor_intrin(
    sch: Schedule, block: BlockRV, intrin_name: str, allow_padding: bool = False
) -> LoopRV | None:
    """Split and reorder a block's loops so that the innermost match an intrinsic's description.

    Return the outermost of those, for `tensorize`; or None, with no step taken, if none would.
    With `allow_padding`, an extent that the intrinsic does not divide gets `pad_einsum`.
    """
    intrinsic = TensorIntrin.get(intrin_name)
    assert intrinsic is not None
    wanted = Nest(intrinsic.desc).blocks[-1].block.iter_vars
    axes = sch.get(block).iter_vars
    choices = (
        [k for k in reversed(range(len(axes))) if axes[k].iter_type == axis.iter_type]
        for axis in wanted
    )
    for chosen in itertools.product(*choices):
        tile = {k: axis.domain.extent for k, axis in zip(chosen, wanted, strict=True)}
        if len(tile) == len(wanted) and _fits(sch.copy(), block, tile, intrin_name, allow_padding):
            return _tile(sch, block, tile, allow_padding)
    return None


def _tile(sch: Schedule, block: BlockRV, tile: dict[int, PrimExpr], pads: bool) -> LoopRV:
    """Cut the loops of some of a block's variables, and move their inner parts innermost."""
    count = len(sch.get(block).iter_vars)
    if pads:
        sch.pad_einsum(block, [getattr(tile.get(k), "value", 1) for k in range(count)])
    loops = sch.get_loops(block)[-count:]
    if len(loops) < count:
        raise ScheduleError("the block does not have a loop for each variable")
    inner = []
    for position, extent in tile.items():
        loops[position], part = sch.split(loops[position], [None, extent])
        inner.append(part)
    sch.reorder(*loops, *inner)
    return inner[0]


def _fits(
    trial: Schedule, block: BlockRV, tile: dict[int, PrimExpr], name: str, pads: bool
) -> bool:
    try:
        loop = _tile(trial, block, tile, pads)
        if trial.get(block).init is not None:
            trial.decompose_reduction(block, trial.get_loops(block)[0])
        trial.tensorize(loop, name)
    except ScheduleError:
        return False
    return True
