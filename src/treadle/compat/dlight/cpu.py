"""`tvm.dlight.cpu`."""

from treadle.autoschedule.gpu.dlight import ScheduleRule
from treadle.target import Target
from treadle.tir import PrimFunc


class GEMV(ScheduleRule):
    """Takes no kernel, since a build gives every unscheduled product to the GEMM driver."""

    def is_target_available(self, target: Target) -> bool:
        return target.kind.name == "llvm"

    def apply(self, func: PrimFunc, target: Target, tunable: bool) -> None:
        return None
