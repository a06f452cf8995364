"""Whatever the rules can be steered to must replay from its trace, and be right at every size."""

import itertools

import numpy as np
import pytest

import tvm
from treadle import te, tir
from treadle.autoschedule.choices import Decision, choices_of, choose, steered
from treadle.ir.structural import structural_equal
from treadle.target import Gpu, Target
from treadle.tuning.records import Record, Workload
from treadle.tuning.space import Space

N = tir.Var("n", "int64")


def test_a_choice_is_its_first_option_unless_it_is_steered():
    assert choose("width", [4, 2]) == 4
    with steered(choices_of({Decision("width", (4, 2)): 2})) as taken:
        assert [choose("width", options) for options in ([4, 4, 2], [8, 2], [4, 2])] == [2, 8, 2]
    assert taken == {Decision("width", (4, 2)): 2, Decision("width", (8, 2)): 8}
    assert choose("width", [4, 2]) == 4


def product():
    a, b, k = te.placeholder((N, 24)), te.placeholder((24, 40)), te.reduce_axis((0, 24))
    c = te.compute((N, 40), lambda i, j: te.sum(a[i, k] * b[k, j], k))
    return [a, b, c], np.matmul


def centred():
    x, k = te.placeholder((N, 200)), te.reduce_axis((0, 200))
    total = te.compute((N,), lambda i: te.sum(x[i, k], k))
    y = te.compute((N, 200), lambda i, j: x[i, j] - total[i] / 200)
    return [x, y], lambda x: x - x.mean(1, keepdims=True)


def doubled():
    x = te.placeholder((N, 7))
    return [x, te.compute((N, 7), lambda i, j: x[i, j] * 2)], lambda x: 2 * x


def check_candidates(program, device, target, count):
    tensors, reference = program()
    workload, random = Workload.of(te.create_prim_func(tensors)), np.random.default_rng(0)
    candidates = Space(workload, device).around(Record(workload))
    records = {r.key: r for r in itertools.islice(candidates, count)}
    assert len(records) > 2
    for record in records.values():
        function = tvm.compile(record.scheduled(device), target)
        for n in 0, 1, 29:
            shapes = ([n if x is N else int(x) for x in t.shape] for t in tensors)
            *inputs, output = (random.random(shape, np.float32) for shape in shapes)
            function(*inputs, output)
            np.testing.assert_allclose(output, reference(*inputs), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("program", [product, centred, doubled])
def test_candidates_are_right_at_every_size(program, cpu):
    check_candidates(program, cpu, "llvm", 14)


@pytest.mark.parametrize("program", [product, centred, doubled])
def test_a_gpus_candidates_are_right_at_every_size(program, gpu):
    check_candidates(program, Gpu.of(Target(gpu.type)), gpu.type, 3)


def test_a_gpus_candidates_fit_the_default_limits():
    workload = Workload.of(te.create_prim_func(doubled()[0]))
    space = Space(workload, Gpu.of(Target("opencl -max_num_threads=1024")))
    assert {x for r in space.around(Record(workload)) for x in r.choices.values()} == {"64", "128"}


def test_the_centre_is_the_default_and_stored_choices_lead_back_to_their_trace(matmul, cpu):
    space = Space(workload := Workload.of(matmul), cpu)
    centre, *others = itertools.islice(space.around(Record(workload)), 4)
    assert centre.choices == {}
    assert structural_equal(centre.scheduled(cpu), Record(workload).scheduled(cpu))
    for record in others:
        assert len(record.choices) == 1
        assert next(space.around(record)).steps == record.steps
