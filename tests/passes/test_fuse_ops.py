import pytest

from treadle.ir.transform import PassContext
from treadle.passes import FuseOps
from treadle.passes.fusion_groups import Step, partition
from treadle.relax import op
from treadle.relax.op.definition import OpPatternKind as Kind


def diamond(x):
    y = op.matmul(x, x)
    return op.exp(y) + op.tanh(y)


def escaping(x):
    y = op.exp(x)
    return [op.tanh(y), y]


def around_a_matmul(x):
    y = op.exp(x)
    return op.matmul(y, x) + y


CASES = [
    (["fused_matmul_add_relu"], lambda x: op.nn.relu(op.matmul(x, x) + x)),
    (["fused_matmul_exp_tanh_add"], diamond),
    (["matmul", "fused_matmul_add"], lambda x: op.matmul(x, x) + op.matmul(x, x)),
    (["exp", "matmul", "transpose"], lambda x: op.permute_dims(op.matmul(op.exp(x), x))),
    (["transpose", "fused_matmul_add"], lambda x: op.permute_dims(x) + op.matmul(x, x)),
    (["fused_exp_sum", "tanh"], lambda x: op.tanh(op.sum(op.exp(x), [0]))),
    (["exp", "reshape", "tanh"], lambda x: op.tanh(op.reshape(op.exp(x), [16]))),
    (["fused_split_exp"], lambda x: op.exp(op.split(x, 2)[1])),
    (["exp", "tanh"], escaping),
    (["exp", "fused_matmul_add"], around_a_matmul),
]


@pytest.mark.parametrize(("expected", "body"), CASES)
def test_groups(graph, fusion, expected, body):
    assert graph.steps(graph(body, [4, 4]).after(*fusion)) == expected


def test_level_zero_fuses_nothing(graph, fusion):
    mod = graph(diamond, [4, 4]).after(*fusion[:-1], FuseOps(0))
    assert graph.steps(mod) == ["matmul", "exp", "tanh", "add"]


def test_a_long_chain_is_cut_into_groups_of_bounded_size(graph, fusion):
    def body(x):
        for _ in range(2000):
            x = op.tanh(x)
        return x

    with PassContext(config={"relax.FuseOps.max_depth": 10}):
        steps = graph.steps(graph(body, [4]).after(*fusion))
    assert steps == ["fused" + "_tanh" * 10] * 200


@pytest.mark.parametrize(("overwrites", "expected"), [(False, [2, 1, 2]), (True, [0, 1, 2])])
def test_a_read_is_not_put_off_past_a_write(overwrites, expected):
    steps = [
        Step(Kind.ELEMWISE, escapes=False, users={2}),
        Step(Kind.OPAQUE, escapes=True, overwrites=overwrites),
        Step(Kind.ELEMWISE, escapes=True),
    ]
    assert partition(steps, max_size=8) == expected
