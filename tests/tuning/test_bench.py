"""The worker, with real processes: it times what is right, and what is not ends nothing but it."""

import sys
from contextlib import closing

import pytest

from treadle.schedule import Trace
from treadle.script import from_source
from treadle.target import Cpu, Target
from treadle.tuning.bench import Bench, Subject, TrialError
from treadle.tuning.records import Record, Workload

KERNEL = """
@T.prim_func
def f(a: T.handle, b: T.handle):
    n = T.int64()
    A, B = T.match_buffer(a, (n,), "float32"), T.match_buffer(b, (n,), "float32")
    for i in range(%s):
        with T.block("B"):
            v = T.axis.spatial(n, i)
            %s
"""
RIGHT = "B[v] = T.log(A[v])"
SLEEP = "Sleep" if sys.platform == "win32" else "sleep"


def record(statement, extent="n"):
    """A schedule with a fault in it, which no real trace can give, is played by another kernel."""
    return Record(Workload.of(from_source(KERNEL % (extent, statement))), Trace([], {}).save_json())


@pytest.fixture(scope="module")
def race():
    subject = Subject(record(RIGHT).workload, Cpu.of(Target("cpu")), (100,), (0,), 4000)
    with closing(Bench()) as bench:
        yield lambda *records: bench.race(subject, [Record(subject.workload), *records], 3)


@pytest.mark.parametrize(
    ("statement", "extent", "message"),
    [
        ("B[v] = T.log(A[v]) * 1.001", "n", "result differs"),
        (RIGHT, "n - 1", "result differs"),
        ('T.call_extern("int32", "abort")', "n", r"crashed \((Abort|status)"),
        (f'T.call_extern("int32", "{SLEEP}", -1)', "n", "hung"),
    ],
)
def test_a_faulty_candidate_fails_and_the_next_is_timed(race, statement, extent, message):
    with pytest.raises(TrialError, match=message):
        race(record(statement, extent))
    times = race(record(RIGHT))
    assert [len(row) for row in times] == [3, 3]
    assert min(map(min, times)) > 0
