import math

import numpy as np
import pytest

from treadle.passes import RecognizeComposites
from treadle.relax import const as c
from treadle.relax import op

ROOT_2, SLOPE, CUBIC = math.sqrt(2), math.sqrt(2 / math.pi), 0.044715


def gate(x):
    return op.erf(x / c(ROOT_2)) + c(1.0)


def gelu(x):
    return x * gate(x) * c(0.5)


def tanh_form(x, inner):
    return c(0.5) * x * (c(1.0) + op.tanh(inner))


SPELLINGS = [
    ("gelu", gelu),
    ("gelu", lambda x: (x * c(0.5)) * gate(x)),
    ("gelu", lambda x: (gate(x) / c(2.0)) * x),
    ("gelu", lambda x: gate(x) * x / c(2.0)),
    ("gelu", lambda x: c(0.5) * ((c(1.0) + op.erf(c(1 / ROOT_2) * x)) * x)),
    ("gelu_tanh", lambda x: tanh_form(x, c(SLOPE) * (x + c(CUBIC) * op.power(x, c(3.0))))),
    ("gelu_tanh", lambda x: tanh_form(x, (x * x * x * c(CUBIC) + x) * c(SLOPE))),
    ("gelu_tanh", lambda x: tanh_form(x, x * c(SLOPE) * (c(1.0) + c(CUBIC) * x * x))),
    ("silu", lambda x: x * op.sigmoid(x)),
    ("silu", lambda x: op.sigmoid(x) * x),
]


@pytest.mark.parametrize(("name", "spelling"), SPELLINGS)
def test_spellings(graph, name, spelling):
    assert graph(spelling, ["n", 8]).rewritten(RecognizeComposites()) == [name]


def test_the_operand_may_itself_be_a_product(graph):
    steps = graph(lambda x, y: gelu(x * y), [8], [8]).rewritten(RecognizeComposites())
    assert steps == ["multiply", "gelu"]


def shared_gate(x, y):
    opened = gate(x)
    return [x * opened * c(0.5), opened]


NEAR_MISSES = [
    lambda x, y: x * gate(y) * c(0.5),
    lambda x, y: x * gate(x) * c(0.501),
    lambda x, y: x * gate(x),
    lambda x, y: x / gate(x) * c(0.5),
    lambda x, y: x * (op.erf(x / c(1.414)) + c(1.0)) * c(0.5),
    lambda x, y: x * (op.erf(c(ROOT_2) / x) + c(1.0)) * c(0.5),
    lambda x, y: x * (op.erf(x / c(ROOT_2)) + c(2.0)) * c(0.5),
    lambda x, y: x * (op.erf(x / c(ROOT_2) + c(1.0)) + c(1.0)) * c(0.5),
    lambda x, y: x * gate(x) * c(np.full((1, 1, 1), 0.5, "float32")),
    lambda x, y: tanh_form(x, c(SLOPE) * (x + c(0.04) * x * x * x)),
    lambda x, y: tanh_form(x, c(SLOPE) * (x + c(CUBIC) * x * x)),
    lambda x, y: x * op.sigmoid(x * c(1.702)),
    shared_gate,
]


@pytest.mark.parametrize("spelling", NEAR_MISSES)
def test_near_misses_stay(graph, spelling):
    steps = graph(spelling, [3, 8], [3, 8]).rewritten(RecognizeComposites())
    assert not {"gelu", "gelu_tanh", "silu"} & set(steps)


def test_constants_must_be_as_exact_as_the_dtype(graph):
    def spelled(root):
        half, one, root = (c(number, "float64") for number in (0.5, 1, root))
        return graph(lambda x: x * (op.erf(x / root) + one) * half, [8], dtype="float64")

    assert spelled(ROOT_2).rewritten(RecognizeComposites()) == ["gelu"]
    assert "gelu" not in spelled(np.float32(ROOT_2)).rewritten(RecognizeComposites())


def test_the_composite_names_every_node_that_it_replaces(graph):
    def body(x):
        x = graph.named("before", op.exp(x))
        return graph.named("product", x * graph.named("gate", op.sigmoid(x)))

    mod = graph(body, [8]).after(RecognizeComposites())
    assert graph.origins(mod) == [["before"], ["gate", "product"]]
