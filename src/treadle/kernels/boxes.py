"""Cuts the points of a stage into boxes of about equal work, which are a parallel loop's tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from treadle import tir
from treadle.dtype import INT64
from treadle.kernels.definition import Axes, Definition, known
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, Var, op

_TASKS, _LEAST_STEPS, _MOST_STEPS = 128, 1 << 15, 1 << 18
"""So many tasks are wanted, unless each would then hardly pay for its start, or leave the cache."""
_BAND = 16


@dataclass(frozen=True)
class Box:
    code: Procedure
    first: Mapping[Var, PrimExpr]
    count: Mapping[Var, PrimExpr]

    @contextmanager
    def points(self, axes: Sequence[Var]) -> Iterator[dict[Var, PrimExpr]]:
        """Loops over some of its axes."""
        with ExitStack() as loops:
            point = {}
            for var in axes:
                step = loops.enter_context(self.code.loop(self.count[var]))
                point[var] = self.code.named(var.name, self.first[var] + step)
            yield point


def extents_of(stage: Definition, run: Axes | None = None) -> dict[Var, PrimExpr]:
    """Of the result's axes, in their order. The last one stands for all of a `run` that it ends."""
    extents = {var: stage.extents[var].astype(INT64) for var in stage.spatial}
    if run is None:
        return extents
    return dict(list(extents.items())[: -len(run.variables)]) | {run.variables[-1]: run.count}


@contextmanager
def boxes(
    code: Procedure,
    extents: Mapping[Var, PrimExpr],
    steps: int,
    units: Mapping[Var, int],
    band: Var | None = None,
) -> Iterator[Box]:
    """Over boxes that are as long as they can be along the last axes, but for a `band` of rows.

    A point takes so many `steps`. An axis that has a unit is cut only at multiples of it.
    """
    share = math.prod(extents.values(), start=tir.index(steps)) // _TASKS
    share = op.maximum(op.minimum(share, _MOST_STEPS), _LEAST_STEPS)
    room = code.named("room", op.maximum(share // (steps * math.prod(units.values())), 1))
    sides, pieces, rows = (
        {},
        {},
        1 if band is None else op.minimum(op.ceildiv(extents[band], 2), _BAND),
    )
    for var in reversed(list(extents)):
        unit, rows = units.get(var, 1), 1 if var is band else rows
        length = op.ceildiv(extents[var], unit)
        cuts = op.ceildiv(length, op.maximum(room // op.maximum(rows, 1), 1))
        if var is band:  # two threads then part the rows, as they do in the kernels around this
            cuts = op.if_then_else(length >= _BAND // 2, op.ceildiv(cuts, 2) * 2, cuts)
        pieces[var] = code.named("pieces", cuts)
        side = code.named("side", op.maximum(op.ceildiv(length, op.maximum(pieces[var], 1)), 1))
        sides[var], room = side * unit, code.named("room", op.maximum(room // side, 1))
    with code.grid([pieces[var] for var in extents], _LEAST_STEPS) as place:
        first, count = {}, {}
        for var, at in zip(extents, place, strict=True):
            if known(pieces[var]) == 1:
                first[var], count[var] = tir.index(0), extents[var]
            else:
                first[var] = code.named("first", at * sides[var])
                count[var] = code.named("count", op.minimum(extents[var] - first[var], sides[var]))
        yield Box(code, first, count)
