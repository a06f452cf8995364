"""Schedules: steps that change how a PrimFunc computes, and never what.

A primitive is one method, marked `@primitive`, of one of the classes that `Schedule` joins.
"""

from treadle.schedule.attributes import Attributes
from treadle.schedule.base import StmtSRef
from treadle.schedule.caches import Caches
from treadle.schedule.distribution import Distribution
from treadle.schedule.handles import BlockRV, ExprRV, LoopRV
from treadle.schedule.inlining import Inlining
from treadle.schedule.layouts import Layouts
from treadle.schedule.loops import Loops
from treadle.schedule.placement import Placement
from treadle.schedule.queries import Queries
from treadle.schedule.reductions import Reductions
from treadle.schedule.reindexing import Reindexing
from treadle.schedule.sampling import Sampling
from treadle.schedule.state import BlockScope, Dependency, DepKind, ScheduleDebugMask, ScheduleState
from treadle.schedule.tensorize import TensorIntrin, Tensorization
from treadle.schedule.trace import Instruction, InstructionKind, Trace

__all__ = [
    "BlockRV",
    "BlockScope",
    "DepKind",
    "Dependency",
    "ExprRV",
    "Instruction",
    "InstructionKind",
    "LoopRV",
    "Schedule",
    "ScheduleDebugMask",
    "ScheduleState",
    "StmtSRef",
    "TensorIntrin",
    "Trace",
]


class Schedule(
    Queries,
    Loops,
    Distribution,
    Placement,
    Inlining,
    Caches,
    Reindexing,
    Layouts,
    Reductions,
    Tensorization,
    Attributes,
    Sampling,
    ScheduleState,
):
    """A module's PrimFuncs, to be transformed step by step.

    A step that cannot be proved to keep the result raises `ScheduleError`, and changes nothing.
    """
