"""`tvm.meta_schedule.space_generator`: search spaces that a user writes as functions."""

from collections.abc import Sequence
from typing import Any

from treadle.errors import UnsupportedError
from treadle.schedule import Schedule
from treadle.tuning.sampled import ScheduleFunction, schedules_of


class ScheduleFn:
    """The function's steps are the whole schedule: no rule or postprocessor adds to them."""

    def __init__(
        self,
        sch_fn: ScheduleFunction,
        sch_rules: Any = "from-target",
        postprocs: Any = "from-target",
        mutator_probs: Any = "from-target",
    ) -> None:
        if any(x and not isinstance(x, str) for x in (sch_rules, postprocs, mutator_probs)):
            raise UnsupportedError("Treadle's search takes no rules, postprocessors or mutators")
        self._function = sch_fn

    def __call__(self, sch: Schedule) -> list[Schedule]:
        return schedules_of(self._function, sch)

    def generate_design_space(self, mod: Any) -> list[Schedule]:
        return self(Schedule(mod))


class SpaceGeneratorUnion(ScheduleFn):
    def __init__(self, space_generators: Sequence[ScheduleFn], *args: Any, **kwargs: Any) -> None:
        def each(sch: Schedule) -> list[Schedule]:
            return [found for space in space_generators for found in space(sch.copy())]

        super().__init__(each, *args, **kwargs)
