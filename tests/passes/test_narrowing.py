import numpy as np
import pytest

import treadle
from treadle.passes.narrowing import NarrowToUses
from treadle.relax import const, op

WEIGHT = const(np.random.default_rng(0).standard_normal((8, 8)).astype("float32") / 3)
ONES = const(np.ones(8, "float32"))
END = 2**63 - 1


def layer(x, bias, **mask):
    """Attention and a feed-forward step, each with a residual."""
    batch, length, _ = x.struct_info.shape.values
    q, k, v = (
        op.reshape(op.matmul(x * const(n, "float32"), WEIGHT), [batch, length, 2, 4])
        for n in (1, 2, 3)
    )
    mixed = op.reshape(op.nn.attention(q, k, v, bias, **mask), [batch, length, 8]) + x
    return mixed + op.nn.gelu(op.matmul(op.nn.layer_norm(mixed, ONES, ONES, [-1]), WEIGHT))


def narrowed(built):
    """How many of the graph's matrix products became smaller. Its result must not change."""
    mod, inputs = built.after(NarrowToUses()), built.inputs()
    np.testing.assert_allclose(built.run(mod, inputs), built.run(built.mod, inputs), atol=1e-5)

    def products(module):
        calls = built.calls(module)
        return [call.struct_info for call in calls if call.op.name == "relax.matmul"]

    return sum(a != b for a, b in zip(products(mod), products(built.mod), strict=True))


CUTS = {
    "first": lambda y: op.take(y, const(0, "int64"), 1),
    "last": lambda y: op.take(y, const(-1, "int64"), 1),
    "tail": lambda y: op.strided_slice(y, [-2], [-2], [END]),
    "middle": lambda y: op.strided_slice(y, [1], [1], [3], [1]),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("length", [6, "n"])
def test_a_cut_rises_to_the_queries(graph, cut, length):
    shapes = ["b", length, 8], [length if cut == "first" else 1, length]
    assert narrowed(graph(lambda x, bias: CUTS[cut](layer(x, bias)), *shapes)) == 2


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda x, b: CUTS["last"](layer(x, b, causal_mask="TopLeft")), 1),
        (lambda x, b: op.take(layer(x, b), const(3, "int64"), 2), 1),
        (lambda x, b: CUTS["first"](op.permute_dims(layer(x, b), [2, 1, 0])), 2),
        (lambda x, b: CUTS["first"](op.nn.softmax(layer(x, b), 1)), 0),
        (lambda x, b: CUTS["first"](op.reshape(layer(x, b), [2, 8, 6])), 0),
        (lambda x, b: CUTS["first"](y := layer(x, b)) + CUTS["last"](y), 0),
        (lambda x, b: CUTS["tail"](y := layer(x, b)) + op.sum(y), 0),
        (lambda x, b: op.strided_slice(layer(x, b), [1], [1], [END]), 0),
        (lambda x, b: op.strided_slice(layer(x, b), [1], [0], [3], [2]), 0),
    ],
)
def test_a_cut_stops_where_positions_mix_or_are_needed(graph, body, count):
    assert narrowed(graph(body, [2, 6, 8], [6, 6])) == count


def test_a_position_that_does_not_exist_is_still_an_error(graph):
    built = graph(lambda x: CUTS["last"](op.matmul(x, WEIGHT)), [1, "n", 8])
    with pytest.raises(treadle.Error, match="index"):
        treadle.compile(built.mod, cache=False)(np.zeros((1, 0, 8), "float32"))
