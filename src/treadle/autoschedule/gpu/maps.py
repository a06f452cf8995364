"""The rule for a stage that reduces nothing: neighbouring threads take neighbouring elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle import tir
from treadle.autoschedule.choices import choose
from treadle.autoschedule.stages import Stage, extent_of, fused
from treadle.kernels.definition import known
from treadle.runtime.gpu.program import POINTER_ALIGNMENT
from treadle.schedule import LoopRV, Schedule
from treadle.target import Gpu, Target
from treadle.tir import Var

THREADS = 256
"""In a block: enough to hide latency, and few enough for several blocks to share a processor."""
_SECTOR = 32
"""The fewest bytes that a GPU reads from its memory."""
_WORTH_VECTORS = 1 << 15
"""With fewer elements than this, vectors would leave processors without threads."""


def portable(counts: Iterable[int], useful: float, gpu: Gpu) -> list[int]:
    """Those numbers of threads that find work, and that every GPU of this kind grants a block.

    A kernel that is tuned with one device's limits is often built with the default ones.
    """
    return [
        n for n in counts if n <= min(useful, gpu.max_threads, Target(gpu.kind).max_num_threads)
    ]


def block_threads(gpu: Gpu, useful: float) -> int:
    others = portable((128, 512, 64), useful - 1, gpu)
    return choose("threads of a block", [min(THREADS, gpu.max_threads), *others])


def schedule_map(stage: Stage, gpu: Gpu) -> None:
    sch, loops = stage.sch, stage.loops()
    if not stage.spatial:
        return
    order, inner = [loops[var] for var in stage.spatial], []
    lanes = POINTER_ALIGNMENT // max(x.buffer.dtype.itemsize for x in stage.accesses)
    length = known(stage.extents[stage.spatial[-1]])
    is_large, can_split = stage.work >= _WORTH_VECTORS, lanes > 1 and length and length % lanes == 0
    if can_split and choose("vectors", [is_large, not is_large]):
        order[-1], *inner = sch.split(order[-1], [None, lanes])
    if (across := _transposed_axis(stage)) in set(stage.spatial[:-1]):
        # The threads of a warp then use all of each sector that they gather from.
        count = _SECTOR // stage.store.buffer.dtype.itemsize
        if (known(stage.extents[across]) or 1) % count == 0:
            at = stage.spatial.index(across)
            order[at], rows = sch.split(order[at], [None, count])
            order.append(rows)
    stage.arrange([*order, *inner])
    spread(sch, order, block_threads(gpu, stage.work))
    for loop in inner:
        sch.vectorize(loop)


def spread(sch: Schedule, loops: Sequence[LoopRV], threads: int, axis: str = "x") -> None:
    """Deal the iterations of some loops out to blocks of so many threads."""
    whole = fused(sch, loops)
    threads = min(threads, extent_of(sch, whole) or threads)
    if threads == 1:
        sch.bind(whole, "blockIdx.x")
        return
    blocks, inner = sch.split(whole, [None, threads])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(inner, f"threadIdx.{axis}")


def _transposed_axis(stage: Stage) -> Var | None:
    """The axis along which an operand is contiguous, if the result's last axis strides over it."""
    for load in stage.loads:
        moving = [used for i in load.indices if (used := stage.extents.keys() & tir.variables(i))]
        if any(stage.spatial[-1] in used for used in moving[:-1]) and len(moving[-1]) == 1:
            return moving[-1].pop()
    return None
