"""TVM's `DefaultGPUSchedule`: a thread for each element of each block, and nothing more."""

from __future__ import annotations

from treadle import tir
from treadle.autoschedule.gpu.maps import fused
from treadle.autoschedule.rules import IS_SCHEDULED
from treadle.autoschedule.stages import Stage, extent_of
from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.schedule import Schedule
from treadle.target import Target
from treadle.tir import IterVar, PrimFunc

_MOST_BLOCKS = 256
"""Beyond so many blocks, a thread takes several elements."""


def target_to_schedule(func: PrimFunc, what: str) -> Target | None:
    """The function's own target, or else the current one. None if it is not to be scheduled."""
    if func.attrs.get(IS_SCHEDULED) or func.attrs.get("tir.is_host_func"):
        return None
    if (target := func.attrs.get("target") or Target.current()) is None:
        raise BadValueError(f"{what} needs a target: use `with Target('cuda'):`")
    return Target(target)


def DefaultGPUSchedule() -> Pass:
    """Bind the spatial loops of every block that has no bound loop yet."""

    def apply(func: PrimFunc, mod: IRModule, ctx: PassContext) -> PrimFunc:
        target = target_to_schedule(func, "DefaultGPUSchedule")
        if target is None or "gpu" not in target.keys:
            return func
        sch = Schedule(func)
        if isinstance(func.body, tir.BlockRealize):
            for rv in sch.get_child_blocks(sch.get_block(func.body.block.name_hint)):
                _bind(Stage.of(sch, rv), target.max_num_threads)
        scheduled: PrimFunc = sch.mod["main"]
        return scheduled.with_attr(IS_SCHEDULED, True)

    return FunctionPass(PrimFunc, apply, PassInfo(0, "DefaultGPUSchedule"))


def _bind(stage: Stage, threads: int) -> None:
    sch, loops = stage.sch, stage.sch.get_loops(stage.rv)
    nest = [*map(sch.get, loops), *find(tir.For, stage.block)]
    if any(loop.thread_binding for loop in nest) or isinstance(stage.block.body, tir.AssertStmt):
        return
    values = zip(stage.block.iter_vars, stage.realize.iter_values, strict=True)
    spatial = set(tir.variables(*(x for axis, x in values if axis.iter_type == IterVar.DataPar)))
    chosen = [loop for loop in loops if sch.get(loop).loop_var in spatial]
    whole = fused(sch, chosen or [sch.add_unit_loop(loops[0] if loops else stage.rv)])
    count = extent_of(sch, whole)
    if count is None or count > _MOST_BLOCKS * threads:
        turns, blocks, inner = sch.split(whole, [None, _MOST_BLOCKS, threads])
        sch.reorder(blocks, inner, turns)
    else:
        blocks, inner = sch.split(whole, [None, min(max(count, 1), threads)])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(inner, "threadIdx.x")
