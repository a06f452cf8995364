import numpy as np
import pytest

from treadle import tir
from treadle.passes import SimplifyGraph
from treadle.relax import PrimValue, op
from treadle.relax import const as c

permute = op.permute_dims

CASES = [
    ([], lambda x: op.reshape(op.expand_dims(op.flatten(x), 0), [2, 1, 3, 4])),
    (["reshape"], lambda x: op.squeeze(op.expand_dims(op.reshape(x, [6, 1, 4]), 0))),
    ([], lambda x: permute(permute(x, [2, 3, 1, 0]), [3, 2, 0, 1])),
    (["permute_dims"], lambda x: permute(permute(permute(x), [1, 0, -1, 2]), [3, 0, 1, 2])),
    (["reshape"], lambda x: permute(x, [1, 0, 2, 3])),
    ([], lambda x: op.astype(x, "float32")),
    (["astype", "astype"], lambda x: op.astype(op.astype(x, "int32"), "float32")),
    ([], lambda x: op.broadcast_to(x, [2, 1, 3, 4])),
    (["reshape"], lambda x: op.broadcast_to(x, [1, 2, 1, 3, 4])),
    (["broadcast_to"], lambda x: op.broadcast_to(x, [2, 5, 3, 4])),
    ([], lambda x: op.concat([x], axis=1)),
    (["multiply"], lambda x: x ** c(2.0)),
    (["multiply", "multiply"], lambda x: x ** c(3.0)),
    (["power"], lambda x: x ** c(4.0)),
    ([], lambda x: c(1.0) * (x / c(1.0)) * c(1.0)),
    (["divide"], lambda x: c(1.0) / x),
    (["multiply"], lambda x: x * c(np.ones([1] * 5, "float32"))),
    (
        ["permute_dims"],
        lambda x: op.reshape(permute(op.reshape(x, [2, 3, 4]), [0, 2, 1]), [2, 1, 4, 3]),
    ),
    (
        ["reshape", "permute_dims", "reshape"],
        lambda x: op.reshape(permute(op.reshape(x, [2, 6, 2]), [0, 2, 1]), [2, 1, 4, 3]),
    ),
]


@pytest.mark.parametrize(("expected", "body"), CASES)
def test_identities(graph, expected, body):
    assert graph(body, [2, 1, 3, 4]).rewritten(SimplifyGraph()) == expected


def test_what_is_not_fully_known_is_left_alone(graph):
    def body(x, y):
        return [(x + y) ** c(2.0), x * PrimValue(tir.const(1.0, "float32"))]

    assert graph.steps(graph(body, ["n"], ["m"]).after(SimplifyGraph())) == [
        "add",
        "power",
        "multiply",
    ]


def test_a_long_chain_of_views_is_one(graph):
    def body(x):
        for step in range(3000):
            x = op.reshape(x, [[6, 4], [3, 8], [2, 12]][step % 3])
        return x

    assert graph.steps(graph(body, [24]).after(SimplifyGraph())) == ["reshape"]


@pytest.mark.parametrize(
    ("bias", "result", "expected"),
    [
        ([6], [2, 3, 6], ["matmul", "add"]),
        ([6], [2, 6, 3], ["reshape", "matmul", "add", "reshape"]),
        ([6, 1], [2, 3, 6], ["reshape", "matmul", "add", "reshape"]),
    ],
)
def test_a_matmul_needs_no_flattening(graph, weights, bias, result, expected):
    def body(x):
        return op.reshape(weights(*bias) + op.matmul(op.reshape(x, [6, 4]), weights(4, 6)), result)

    assert graph(body, [2, 3, 4]).rewritten(SimplifyGraph()) == expected
