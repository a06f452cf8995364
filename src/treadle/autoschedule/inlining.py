"""Decides which stages are cheaper to recompute where they are read than to store."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

from treadle import tir
from treadle.autoschedule.contractions import contraction_in
from treadle.autoschedule.stages import Stage
from treadle.errors import ScheduleError
from treadle.ir.structural import StructuralKey
from treadle.ir.traversal import find, walk
from treadle.kernels.definition import known
from treadle.kernels.window import Window
from treadle.tir import builtin

_MAX_NODES = 4000
"""No value is copied into its readers beyond this size: a chain of reuses would explode."""


def inline_stages(
    stages: list[Stage], local: set[tir.Buffer], is_wanted: Callable[[Stage, list[Stage]], bool]
) -> list[Stage]:
    """Inline what should be, last stage first, and return the rest. Only `local` results can go."""
    kept: list[Stage] = []
    for stage in reversed(stages):
        readers = [other for other in kept if other.loads_of(stage)]
        if not stage.is_reduction and stage.store.buffer in local and is_wanted(stage, readers):
            with suppress(ScheduleError):
                stage.sch.compute_inline(stage.rv)
                kept = [other.now() if other in readers else other for other in kept]
                continue
        kept.insert(0, stage)
    return kept


def is_small_enough(stage: Stage, readers: list[Stage]) -> bool:
    """All that matters on a GPU, where arithmetic is cheaper than a pass over memory."""
    copies = sum(len(reader.loads_of(stage)) for reader in readers)
    return copies * len(list(walk(stage.store.value))) <= _MAX_NODES


def decoders_among(stages: list[Stage]) -> set[tir.Buffer]:
    """The results that plain arithmetic makes of integers in fewer bits, as in dequantising."""
    found: set[tir.Buffer] = set()
    for stage in stages:
        if stage.is_reduction or not stage.loads or not _is_arithmetic(stage.store.value):
            continue
        shares = {load: _share_of(stage, load) for load in stage.loads}
        bits = sum(x.dtype.bits * share for x, share in shares.items() if x.buffer not in found)
        has_steps = any(x.buffer in found or (x.dtype.is_int and shares[x]) for x in shares)
        if has_steps and bits < stage.store.buffer.dtype.bits:
            found.add(stage.store.buffer)
    return found


def _share_of(stage: Stage, load: tir.BufferLoad) -> float:
    """How many of a load's elements there are for each result. A broadcast counts as none."""
    if not stage.extents.keys() <= set(tir.variables(*load.indices)):
        return 0
    return 1 / math.prod(known(x.b) or 1 for x in load.indices if isinstance(x, tir.FloorDiv))


def _is_arithmetic(value: tir.PrimExpr) -> bool:
    """It has no branch and no function of floats."""
    return all(
        x.op is builtin.REINTERPRET or (x.dtype.is_int and x.op is not builtin.IF_THEN_ELSE)
        for x in find(tir.Call, value)
    )


def _decodes_for(stage: Stage, reader: Stage) -> bool:
    """Whether the GEMM driver would do this stage's work as it reads weights or makes words."""
    if (product := contraction_in(reader)) is None or Window.of(reader):
        return False
    loads = reader.loads_of(stage)
    if product.dtype.is_int:
        return True
    is_matrix = all(index.is_atom for load in loads for index in load.indices)
    return is_matrix and set(loads).isdisjoint(find(tir.BufferLoad, product.a.value))


def is_worth_inlining(stage: Stage, readers: list[Stage], decoders: set[tir.Buffer]) -> bool:
    value = stage.store.value
    if isinstance(value, tir.BufferLoad) or value.is_atom:
        return True
    if isinstance(value, tir.Cast) and isinstance(value.value, tir.BufferLoad):  # noqa: SIM102
        if value.value.dtype.bits < value.dtype.bits and all(map(contraction_in, readers)):
            return True  # the driver widens what it reads
    if stage.store.buffer in decoders and all(_decodes_for(stage, x) for x in readers):
        return is_small_enough(stage, readers)
    reads = [(reader, load) for reader in readers for load in reader.loads_of(stage)]
    if any(
        not reader.extents.keys() <= set(tir.variables(*load.indices)) for reader, load in reads
    ):
        return False  # an element is read at many points, as a matrix product's operands are
    if any(map(Window.of, readers)):
        return False  # its tiles read the image as whole vectors, and see to its padding
    nodes = list(walk(value))
    distinct = {(reader, StructuralKey(load.indices)) for reader, load in reads}
    is_cheap = (
        all(
            builtin.is_call(node, builtin.IF_THEN_ELSE)
            for node in nodes
            if isinstance(node, tir.Call)
        )
        and sum(isinstance(node, tir.BinaryOpExpr) and node.dtype.is_float for node in nodes) <= 2
    )
    return len(distinct) <= (2 if is_cheap else 1) and is_small_enough(stage, readers)
