"""The rule for a stage on its own that reduces nothing: long runs of vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.arith import Facts
from treadle.autoschedule.choices import choose
from treadle.autoschedule.stages import Stage, extent_of, fused, share_out
from treadle.dtype import FLOAT32
from treadle.kernels.definition import joined
from treadle.kernels.transpose import SQUARE, Transpose
from treadle.target import Cpu

_MOST_DIFFERENCES = 2
"""Of extents like `n - 2` in one fused loop. With more, no proof shows that it can be parallel."""


def schedule_elementwise(stage: Stage, cpu: Cpu) -> None:
    sch, loops = stage.sch, stage.loops()
    if not stage.spatial:
        return
    dtypes = [x.buffer.dtype for x in stage.accesses]
    if Transpose.of(stage):
        side = min(map(cpu.lanes, [FLOAT32, *dtypes]))
        sch.annotate(stage.rv, SQUARE, choose("square", (side, max(side // 2, 2))))
        return
    widest = max(dtypes, key=lambda dtype: min(dtype.bits, 32))
    order = [loops[var] for var in stage.spatial]
    stage.arrange(order)
    values = [stage.store.buffer[stage.store.indices], stage.store.value]
    count = _provable(joined(stage, stage.spatial, values)[-1].extents)
    outer, run = order[:-count], fused(sch, order[-count:])
    lanes, extent = cpu.lanes(widest), extent_of(sch, run) or math.inf
    if extent < lanes:
        sch.unroll(run)
    else:
        # The steps of a long formula wait for each other, so a long run interleaves several.
        counts = (4, 2, 1) if stage.has_long_formula and not outer else (1, 2, 4)
        widths = (n * lanes for n in counts if n * lanes <= extent)
        vectors, run = sch.split(run, [None, choose("vector width", widths)])
        sch.vectorize(run)
        outer.append(vectors)
    share_out(sch, outer, stage.work, guess=64)  # the loop over vectors is best left unfused


def _provable(extents: Sequence[tir.PrimExpr]) -> int:
    """How many of the last axes of a run can be fused."""
    doubtful = [k for k, extent in enumerate(extents) if not Facts().prove(extent >= 0)]
    return len(extents) - 1 - max(doubtful[:-_MOST_DIFFERENCES], default=-1)
