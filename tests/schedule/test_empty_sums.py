"""A reduction over nothing gives its init, however its loops were cut."""

import programs
import pytest

from treadle.schedule import Schedule

STEPS = {
    "rfactor-outer": lambda sch, i, outer, inner: sch.rfactor(outer, 0),
    "rfactor-inner": lambda sch, i, outer, inner: sch.rfactor(inner, 0),
    "blockize": lambda sch, i, outer, inner: (sch.split(inner, [None, 1]), sch.blockize(i)),
    "reindex": lambda sch, i, outer, inner: (
        sch.reverse_compute_at(sch.cache_write("C", 0, "local"), i),
        sch.reindex("C", ("write", 0)),
    ),
}


@pytest.mark.parametrize("factors", [[None, 4], [4, None]], ids=str)
@pytest.mark.parametrize("steps", STEPS)
def test_a_ragged_sum_may_be_empty(steps, factors):
    program = programs.matmul(3, "k", 5)
    sch = Schedule(program.func)
    i, _, r = sch.get_loops("C")
    STEPS[steps](sch, i, *sch.split(r, factors))
    program.check(sch, {"k": 0}, {"k": 1}, {"k": 6})
