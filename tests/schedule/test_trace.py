"""Traces print as Python, save as JSON, and replay."""

import json

import programs
import pytest

import treadle
from treadle import tir
from treadle.ir.structural import assert_structural_equal, structural_equal
from treadle.schedule import Schedule, Trace


def scheduled(seed=0):
    program = programs.affine("m", 12, "n")
    sch, n = Schedule(program.func, seed=seed), program.sizes["n"]
    sch.transform_block_layout("C", lambda i, j, r: (i * n + j, r))
    _, r = sch.get_loops("C")
    outer, _ = sch.split(r, sch.sample_perfect_tile(r, 2))
    sch.get_block("Out")
    sch.enter_postproc()
    sch.annotate(outer, "note", ["b0", tir.const(0.5, "float16"), float("inf")])
    return sch


def fresh():
    """An equal function, whose sizes are other variables."""
    return Schedule(programs.affine("m", 12, "n").func, seed=99)


def test_a_trace_prints_as_the_calls_that_made_it():
    sch = Schedule(programs.matmul(4, 6, 8).func)
    i, j, _ = sch.get_loops("C")
    sch.split(sch.fuse(i, j), [None, sch.sample_categorical([2, 4], [0.0, 1.0])])
    assert sch.trace.as_python() == [
        'b0 = sch.get_block(name="C", func_name="main")',
        "l1, l2, l3 = sch.get_loops(block=b0)",
        "l4 = sch.fuse(l1, l2, preserve_unit_iters=True)",
        "v5 = sch.sample_categorical(candidates=[2, 4], probs=[0, 1], decision=1)",
        "l6, l7 = sch.split(loop=l4, factors=[None, v5], preserve_unit_iters=True, "
        "disable_predication=False)",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_a_replay_repeats_the_steps_and_the_decisions(seed):
    sch, direct, loaded = scheduled(seed), fresh(), fresh()
    sch.trace.apply_to_schedule(direct)
    Trace.apply_json_to_schedule(sch.trace.save_json(), loaded)
    assert_structural_equal(direct.mod, sch.mod)
    assert_structural_equal(loaded.mod, sch.mod)


def test_a_decision_can_be_changed_and_the_rest_trimmed():
    trace, sch = scheduled().trace, fresh()
    [draw] = trace.decisions
    trace = trace.with_decision(draw, [3, 4], remove_postproc=True).simplified(False)
    trace.apply_to_schedule(sch)
    assert [sch.get(loop).extent for loop in sch.get_loops("C")[1:]] == [3, 4]
    assert "Out" not in str(trace)
    assert "note" not in sch.mod.script()


def test_a_copy_goes_its_own_way():
    sch = scheduled()
    loop = sch.get_loops("Out")[0]
    other, length = sch.copy(), len(sch.trace.insts)
    other.parallel(loop)
    assert sch.get(loop).kind is tir.ForKind.SERIAL
    assert len(sch.trace.insts) == length
    assert not structural_equal(other.mod, sch.mod)


def saved(**fields):
    return json.dumps(json.loads(scheduled().trace.save_json()) | fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (saved(version=2), "'version': 1.*not.*'version': 2"),
        (saved()[:-9], "not a trace"),
        ("[]", "not a trace"),
        (saved(trace=None), "not a trace"),
        (saved(trace=[[["Exec", [], [], []]], []]), "no schedule primitive 'Exec'"),
        (saved(trace=[[["Unroll", ["l3"], [], []]], []]), "no earlier step returns"),
        (saved(trace=[[["Unroll", [], [], []]], []]), "takes the inputs"),
        (saved(trace=[[["GetBlock", [], [7, "main"], ["b0"]]], []]), "takes name: str"),
    ],
    ids=range(8),
)
def test_a_damaged_trace_is_an_error(text, message):
    with pytest.raises(treadle.Error, match=message):
        Trace.apply_json_to_schedule(text, fresh())
