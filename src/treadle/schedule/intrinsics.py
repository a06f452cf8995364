"""Tensor intrinsics for integer dot products, and the tiling that prepares a block for one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from treadle import tir
from treadle.analysis import with_signature
from treadle.analysis.nest import Nest
from treadle.dtype import INT32
from treadle.errors import ScheduleError, UnsupportedError
from treadle.schedule import BlockRV, LoopRV, Schedule, TensorIntrin
from treadle.schedule.edits import nested
from treadle.tir import Buffer, BufferStore, ForKind, IterVar, PrimExpr, Range, Var
from treadle.tir.buffer import decl_buffer
from treadle.tir.dots import Dot, word_of


def dot_product(
    name: str,
    dtypes: tuple[str, str, str],
    rows: int | None,
    depth: int,
    scopes: tuple[str, str, str] = ("", "", ""),
) -> str:
    """Register `C[i] += A[k] * B[i, k]`, or without `rows`, `C[0] += A[k] * B[k]`, by this name.

    `depth` integers fill a word, so the kernel is one dot product of `tir/dots.py`.
    """
    desc = dot_description(dtypes, rows, depth, scopes)
    TensorIntrin.register(name, desc, _kernel(*desc.buffer_map.values()), override=True)
    return name


def dot_description(
    dtypes: Sequence[str], rows: int | None, depth: int, scopes: Sequence[str] = ("", "", "")
) -> tir.PrimFunc:
    shapes = [depth], [depth] if rows is None else [rows, depth], [rows or 1]
    fields = zip(shapes, dtypes, "ABC", scopes, strict=True)
    a, b, c = (decl_buffer(s, t, n, scope=scope, offset_factor=1) for s, t, n, scope in fields)
    i, k = Var("i", INT32), Var("k", INT32)
    axes = {k: IterVar(Range(depth), "vk", IterVar.CommReduce)}
    if rows is not None:
        axes = {i: IterVar(Range(rows), "vi", IterVar.DataPar)} | axes
    row, step = axes[i].var if rows else tir.const(0), axes[k].var
    term = a[step].astype(c.dtype) * (b[row, step] if rows else b[step]).astype(c.dtype)
    store = BufferStore(c, c[row] + term, [row])
    block = with_signature(tir.Block(list(axes.values()), (), (), "update", store))
    loops = [(var, axis.domain.extent) for var, axis in axes.items()]
    return _function([a, b, c], nested(loops, tir.BlockRealize(list(axes), tir.op.all(), block)))


def _kernel(a: Buffer, b: Buffer, c: Buffer) -> tir.PrimFunc:
    """Its words are made of their parts, which suits any layout. LLVM sees through that."""
    direct, swapped = Dot.taking(a.dtype, b.dtype), Dot.taking(b.dtype, a.dtype)
    depth, dot = INT32.bits // a.dtype.bits, direct or swapped
    if dot is None or a.shape[0] != depth:
        raise UnsupportedError(f"there is no dot product of {a.shape[0]} {a.dtype} and {b.dtype}")

    def word(buffer: Buffer, first: PrimExpr | int = 0) -> PrimExpr:
        return word_of([buffer[first + k] for k in range(depth)])

    def update(i: PrimExpr, other: PrimExpr) -> BufferStore:
        words = (word(a), other) if direct else (other, word(a))
        return BufferStore(c, dot(c[i].astype(INT32), *words).astype(c.dtype), [i])

    if len(b.shape) == 1:
        return _function([a, b, c], update(tir.const(0), word(b)))
    rows, (k, i, j) = c.shape[0], (Var(name, INT32) for name in "kij")
    terms = decl_buffer([rows * depth], b.dtype, "terms", scope="local")
    words = decl_buffer([rows], INT32, "words", scope="local")
    copy = BufferStore(terms, b[k // depth, k % depth], [k])
    loops = [
        tir.For.over(k, rows * depth, copy, ForKind.VECTORIZED),
        tir.For.over(i, rows, BufferStore(words, word(terms, i * depth), [i]), ForKind.UNROLLED),
        tir.For.over(j, rows, update(j, words[j]), ForKind.VECTORIZED),
    ]
    return _function([a, b, c], tir.sequence(loops), terms, words)


def _function(buffers: Sequence[Buffer], body: tir.Stmt, *local: Buffer) -> tir.PrimFunc:
    params = {Var(buffer.name.lower(), "handle"): buffer for buffer in buffers}
    block = with_signature(tir.Block((), (), (), "root", body, alloc_buffers=local))
    root = tir.BlockRealize((), tir.op.all(), block)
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
