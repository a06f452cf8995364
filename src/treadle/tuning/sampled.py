"""The schedules that a user's function can give a kernel, found by drawing its samples again."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice

from treadle.errors import BadTypeError, ScheduleError
from treadle.schedule import Schedule
from treadle.tuning.records import Record, Workload

ScheduleFunction = Callable[[Schedule], Schedule | list[Schedule] | None]
"""It edits a schedule in place, or returns one or several."""

_PATIENCE = 100
"""After so many draws in a row that are refused or known, the space is taken to be exhausted."""
_MOST_STARTS = 16


def schedules_of(function: ScheduleFunction, sch: Schedule) -> list[Schedule]:
    result = function(sch)
    found = (
        list(result) if isinstance(result, list | tuple) else [sch if result is None else result]
    )
    if not found or not all(isinstance(one, Schedule) for one in found):
        raise BadTypeError(f"a schedule function gives None, a Schedule or several, not {result!r}")
    return found


class SampledSpace:
    def __init__(self, workload: Workload, function: ScheduleFunction, seed: int | None) -> None:
        self._workload, self._function, self._random = workload, function, random.Random(seed)
        self._seen: set[str] = set()

    def starts(self) -> Iterator[Record]:
        """A draw may be one that the device cannot run, so there are several."""
        return islice(self._distinct(self._afresh), _MOST_STARTS)

    def around(self, centre: Record) -> Iterator[Record]:
        """The centre; then by turns the centre with one decision drawn again, and a new draw."""
        yield centre
        trace = centre.replay().trace

        def mutated() -> Schedule:
            redrawn = self._random.choice(list(trace.decisions))
            sch = self._blank()
            trace.with_decision(redrawn, None, remove_postproc=False).apply_to_schedule(sch)
            return sch

        yield from self._distinct(mutated if trace.decisions else self._afresh, self._afresh)

    def _blank(self) -> Schedule:
        return self._workload.schedule(self._random.randrange(1, 2**31))

    def _afresh(self) -> Schedule:
        return self._random.choice(schedules_of(self._function, self._blank()))

    def _distinct(self, *draws: Callable[[], Schedule]) -> Iterator[Record]:
        """A refused draw is passed over, unless none has ever been accepted."""
        misses = 0
        for draw in cycle(draws):
            misses += 1
            try:
                steps = draw().trace.simplified(remove_postproc=False).save_json()
            except ScheduleError:
                if misses == _PATIENCE and not self._seen:
                    raise
            else:
                if steps not in self._seen:
                    self._seen.add(steps)
                    misses = 0
                    yield Record(self._workload, steps)
            if misses == _PATIENCE:
                return
