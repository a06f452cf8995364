"""The default rules under the names of `tvm.dlight`.

Here one set of rules schedules any kernel. So a name only says which kernels it takes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle import tir
from treadle.autoschedule.gpu.products import product_in
from treadle.autoschedule.gpu.rules import scheduled
from treadle.autoschedule.gpu.simple import target_to_schedule
from treadle.autoschedule.rules import IS_SCHEDULED, is_unscheduled
from treadle.autoschedule.stages import Stage
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.kernels.contraction import Term
from treadle.schedule import Schedule
from treadle.target import Gpu, Target
from treadle.tir import PrimFunc

_Result = Schedule | list[Schedule] | None


class ScheduleRule:
    """A user's rule overrides `apply`, or is made of a function by `from_callable`."""

    def apply(self, func: PrimFunc, target: Target, tunable: bool) -> _Result:
        """The function's schedule, or None if this rule does not take it."""
        raise UnsupportedError(f"the rule {type(self).__name__} must define `apply`")

    def is_target_available(self, target: Target) -> bool:
        return True

    @staticmethod
    def from_callable(name: str) -> Callable[[Callable[..., _Result]], ScheduleRule]:
        def rule(function: Callable[..., _Result]) -> ScheduleRule:
            made: ScheduleRule = type(name, (ScheduleRule,), {"apply": staticmethod(function)})()
            return made

        return rule


def ApplyDefaultSchedule(*rules: ScheduleRule) -> Pass:
    """Give each kernel that is not scheduled yet the schedule of the first rule that takes it."""

    def apply(func: PrimFunc, mod: IRModule, ctx: PassContext) -> PrimFunc:
        if (target := target_to_schedule(func, "ApplyDefaultSchedule")) is None:
            return func
        for rule in rules:
            if found := rule.apply(func, target, False):
                [done] = (found[0] if isinstance(found, list) else found).mod.functions.values()
                return done.with_attr(IS_SCHEDULED, True)  # type: ignore[return-value]
        return func

    return FunctionPass(PrimFunc, apply, PassInfo(0, "ApplyDefaultSchedule"))


class Fallback(ScheduleRule):
    """Takes any row of blocks in plain loops."""

    def is_target_available(self, target: Target) -> bool:
        return Gpu.of(target) is not None

    def apply(self, func: PrimFunc, target: Target, tunable: bool) -> _Result:
        if (gpu := Gpu.of(target)) is None or not is_unscheduled(func, with_predicates=True):
            return None
        assert isinstance(func.body, tir.BlockRealize)
        sch = Schedule(func)
        blocks = sch.get_child_blocks(sch.get_block(func.body.block.name_hint))
        is_taken = self.takes([Stage.of(sch, rv) for rv in blocks])
        return Schedule(scheduled(func, gpu)) if is_taken else None

    def takes(self, stages: list[Stage]) -> bool:
        return True


class Matmul(Fallback):
    def takes(self, stages: list[Stage]) -> bool:
        return any(stage.is_regular and product_in(stage) for stage in stages)


class GEMV(Fallback):
    def takes(self, stages: list[Stage]) -> bool:
        products = (x for x in stages if x.is_regular and x.reduced and Term.of(x))
        return any(not product_in(stage) for stage in products)


class LowBatchGEMV(GEMV):
    def __init__(self, bucket: Any = 4) -> None:
        """`bucket` has no effect."""


class Reduction(Fallback):
    def takes(self, stages: list[Stage]) -> bool:
        return any(stage.is_reduction for stage in stages)


class Transpose(Fallback):
    def takes(self, stages: list[Stage]) -> bool:
        return not any(stage.is_reduction for stage in stages)
