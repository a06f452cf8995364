"""Replaces each annotated block by the loops of its kernel, such as a GEMM or a transpose.

Until then the block keeps its plain loops and its meaning, so a trace can hold what was decided.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle import tir
from treadle.dtype import INT32
from treadle.ir.traversal import find
from treadle.kernels.blend import BLEND, Blend
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import Definition
from treadle.kernels.gemm import gemm
from treadle.kernels.index_types import widened
from treadle.kernels.lookup import LOOKUP, Lookup
from treadle.kernels.plan import PLANS, Plan
from treadle.kernels.reductions.driver import CHAIN, LANES, chain_loops
from treadle.kernels.reductions.recognition import chain_of
from treadle.kernels.sliding import FILTERS, TILES, sliding
from treadle.kernels.transpose import SQUARE, Transpose
from treadle.kernels.window import Window
from treadle.lowering.statements import finished
from treadle.lowering.wraparound import protect_values
from treadle.tir import PrimFunc, Stmt

_LONE_KERNELS: dict[str, type[Transpose | Lookup | Blend]] = {
    SQUARE: Transpose,
    LOOKUP: Lookup,
    BLEND: Blend,
}
"""By their annotations, those that take in no other stage."""


def expand_kernels(func: PrimFunc) -> PrimFunc:
    """A block that is no longer in plain loops, under the root, stays as it is."""
    if not isinstance(func.body, tir.BlockRealize):
        return func
    root = func.body.block
    nests, local = list(tir.statements(root.body)), list(root.alloc_buffers)
    for position in reversed(range(len(nests))):
        if (stage := _annotated(nests[position])) is None:
            continue
        if LANES in stage.block.annotations:
            _expand_chain(stage, nests, position, local)
        for key, kind in _LONE_KERNELS.items():
            if (lanes := stage.block.annotations.get(key)) and (kernel := kind.of(stage)):
                nests[position] = finished(kernel.loops(int(lanes)))
        if TILES in stage.block.annotations and (window := Window.of(stage)):
            _expand_window(window, nests, position, local)
        product = Contraction.of(stage) if PLANS in stage.block.annotations else None
        if (product := product and product.along_last_axis()) is None:
            continue
        plans = list(map(Plan.read, product.stage.block.annotations[PLANS]))
        reader = _epilogue_among(nests, position, product.stage, local)
        if reader is not None:
            product = replace(product, epilogue=_protected(nests[reader]))
            local.remove(product.stage.store.buffer)
            nests[position] = tir.sequence([])
        nests[position if reader is None else reader] = finished(gemm(product, plans))
    if all(a is b for a, b in zip(nests, tir.statements(root.body), strict=True)):
        return func
    root = root.replace(body=tir.sequence(nests), alloc_buffers=local)
    return func.replace(body=func.body.replace(block=root))


def _expand_window(
    window: Window, nests: list[Stmt], position: int, local: list[tir.Buffer]
) -> None:
    """It takes in the stage that pads its image, and the one that finishes its result."""
    stage, image, end = window.stage, window.image.buffer, position
    if (reader := _epilogue_among(nests, position, stage, local)) is not None:
        window, end = replace(window, epilogue=_protected(nests[reader])), reader
        local.remove(stage.store.buffer)
    users = _others_using(image, nests, position)
    if image in local and len(users) == 1 and (first := users[0]) < position:
        padding = _read(nests[first])
        padded = padding and window.padded_by(padding)
        if padding and padded and _can_wait(padding, nests[first + 1 : end + 1]):
            window, nests[first] = padded, tir.sequence([])
            local.remove(image)
    lanes, *tiles = map(int, stage.block.annotations[TILES])
    nests[position] = tir.sequence([])
    filters = int(stage.block.annotations.get(FILTERS, 1))
    nests[end] = finished(sliding(window, lanes, tiles, filters))


def _expand_chain(last: Definition, nests: list[Stmt], end: int, local: list[tir.Buffer]) -> None:
    """It takes in all the stages that name it, if they are still a chain in plain loops."""
    name = last.block.annotations.get(CHAIN)
    members = [k for k in range(end) if name and _notes(nests[k]).get(CHAIN) == name]
    earlier = {k: stage for k in members if (stage := _protected(nests[k]))}
    for position, stage in earlier.items():
        passed = [nests[k] for k in range(position, end) if k not in earlier]
        users = _others_using(stage.store.buffer, nests, end)
        is_private = stage.store.buffer in local and set(users) <= earlier.keys()
        if not (is_private and _can_wait(stage, passed)):
            return
    if len(earlier) == len(members) and (chain := chain_of([*earlier.values(), last])):
        for position, stage in earlier.items():
            nests[position] = tir.sequence([])
            local.remove(stage.store.buffer)
        nests[end] = finished(chain_loops(chain, int(last.block.annotations[LANES])))


def _protected(nest: Stmt) -> Definition | None:
    """Lowering could not tell a value's integers from the driver's, which do not overflow."""
    return _read(protect_values(nest))


def _read(nest: Stmt) -> Definition | None:
    """With int64 axes, as the driver's are: a narrowed index would be no run of elements."""
    stage = Definition.of_nest(nest)
    is_narrow = stage and any(axis.var.dtype is INT32 for axis in stage.block.iter_vars)
    return Definition.of_nest(widened(nest)) if is_narrow else stage


def _annotated(nest: Stmt) -> Definition | None:
    is_plain = _notes(nest).keys().isdisjoint([LANES, PLANS, TILES, *_LONE_KERNELS])
    return None if is_plain else _protected(nest)


def _notes(nest: Stmt) -> Mapping[str, Any]:
    while isinstance(nest, tir.For):
        nest = nest.body
    return nest.block.annotations if isinstance(nest, tir.BlockRealize) else {}


def _epilogue_among(
    nests: Sequence[Stmt], position: int, stage: Definition, local: Sequence[tir.Buffer]
) -> int | None:
    """The one other nest that sees the stage's result, if the stage can be put off until then."""
    result = stage.store.buffer
    users = _others_using(result, nests, position)
    if result not in local or len(users) != 1 or users[0] < position:
        return None
    epilogue = Definition.of_nest(nests[users[0]])
    if epilogue is None or epilogue.store.buffer is result or not epilogue.finishes(stage):
        return None
    return users[0] if _can_wait(stage, nests[position + 1 : users[0] + 1]) else None


def _others_using(buffer: tir.Buffer, nests: Sequence[Stmt], position: int) -> list[int]:
    return [k for k, x in enumerate(nests) if k != position and buffer in find(tir.Buffer, x)]


def _can_wait(stage: Definition, passed: Sequence[Stmt]) -> bool:
    """Whether these nests leave the stage's operands as they are."""
    written = {region.buffer for block in find(tir.Block, *passed) for region in block.writes}
    written |= {store.buffer for store in find(tir.BufferStore, *passed)}
    operands = {load.buffer for load in find(tir.BufferLoad, stage.block)} - {stage.store.buffer}
    return written.isdisjoint(operands)
