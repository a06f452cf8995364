"""`tvm.meta_schedule.tune_context`: a kernel with its space, to look at what a search would try."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from treadle.errors import BadValueError
from treadle.runtime.threads import num_threads
from treadle.schedule import Schedule
from treadle.tuning.sampled import ScheduleFunction, schedules_of


@dataclass
class TuneContext:
    mod: Any = None
    _: KW_ONLY
    target: Any = None
    space_generator: ScheduleFunction | None = None
    task_name: str = "main"
    rand_state: int | None = None
    num_threads: int = field(default_factory=num_threads)

    def generate_design_space(self) -> list[Schedule]:
        if not callable(self.space_generator):
            raise BadValueError("a design space comes from a `space_generator`, such as ScheduleFn")
        return schedules_of(self.space_generator, Schedule(self.mod, seed=self.rand_state))
