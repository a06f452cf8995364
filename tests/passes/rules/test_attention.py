import numpy as np
import pytest

import treadle
from treadle.passes import RecognizeComposites
from treadle.relax import const as c
from treadle.relax import op

QUERY, MEMORY, MASK = ["b", "q", 2, 4], ["b", "k", 2, 4], ["b", 1, 1, "k"]
matmul, softmax = op.matmul, op.nn.softmax


def heads(x):
    return op.permute_dims(x, [0, 2, 1, 3])


def keys(x):
    return op.permute_dims(x, [0, 2, 3, 1])


def keys_through_views(x):
    batch, length, count, width = x.struct_info.extents
    merged = op.reshape(heads(x), [batch * count, length, width])
    return op.reshape(op.permute_dims(merged, [0, 2, 1]), [batch, count, width, length])


def attend(scores, weigh=softmax, mask=MASK):
    """The shapes and the body of attention whose scores are `scores(q, k, mask)`."""
    return (
        lambda q, k, v, m: heads(matmul(weigh(scores(q, k, m)), heads(v))),
        *(QUERY, MEMORY, MEMORY, mask),
    )


def masked(q, k, m):
    return matmul(heads(q), keys(k)) / c(3.0) + m


SCORES = [
    masked,
    lambda q, k, m: matmul(heads(q), keys(k)),
    lambda q, k, m: m + c(0.3) * matmul(heads(q), op.permute_dims(heads(k), [0, 1, 3, 2])),
    lambda q, k, m: matmul(heads(q) * c(0.7), c(0.6) * keys(k)) + m,
    lambda q, k, m: matmul(heads(q / c(1.5)), keys(k)) * c(-2.0),
    lambda q, k, m: matmul(heads(q), keys_through_views(k) * c(0.5)) + m,
]


@pytest.mark.parametrize("scores", SCORES)
def test_spellings(graph, scores):
    assert graph(*attend(scores)).rewritten(RecognizeComposites()) == ["attention"]


@pytest.mark.parametrize("mask", [[], ["k"], ["q", "k"], [2, "q", 1], ["b", 2, "q", "k"]])
def test_any_bias_that_broadcasts(graph, mask):
    steps = graph(*attend(masked, mask=mask)).rewritten(RecognizeComposites())
    assert [step for step in steps if step != "reshape"] == ["attention"]


def test_two_biases_are_summed(graph, weights):
    built = graph(*attend(lambda q, k, m: masked(q, k, m) + weights(2, 1, 1)))
    assert built.rewritten(RecognizeComposites()) == ["add", "attention"]


def test_heads_that_are_merged_with_the_batch(graph):
    def body(q, k, v, m):
        return matmul(softmax(matmul(q, op.permute_dims(k, [0, 2, 1])) + m), v)

    built = graph(body, ["b", "q", 4], ["b", "k", 4], ["b", "k", 6], ["b", 1, "k"])
    assert set(built.rewritten(RecognizeComposites())) == {"reshape", "attention"}


def guarded_softmax(scores):
    weights = softmax(scores)
    return op.where(op.isnan(weights), c(0.0), weights)


@pytest.mark.parametrize("poisoned", [None, 0, 1, 2])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_guarded_softmax_keeps_its_meaning_on_masked_rows(graph, poisoned, poison):
    built = graph(*attend(masked, guarded_softmax))
    inputs = built.inputs()
    inputs[3][0] = inputs[3][1, ..., :2] = -np.inf
    if poisoned is not None:
        inputs[poisoned][:, 1, 0, 2] = poison
    steps = built.rewritten(RecognizeComposites(), inputs=inputs)
    assert "guarded_attention" in steps
    assert "softmax" not in steps
    plain = built.run(built.after(RecognizeComposites()), inputs)
    for result in plain, treadle.compile(built.mod, cache=False)(*inputs):
        built.assert_gives(result, inputs)


def weights_returned(q, k, v, m):
    weights = softmax(masked(q, k, m))
    return [matmul(weights, heads(v)), weights]


NEAR_MISSES = [
    attend(masked, lambda scores: softmax(scores, 2)),
    attend(masked, lambda scores: softmax(scores) * softmax(scores)),
    attend(lambda q, k, m: (matmul(heads(q), keys(k)) + m) * c(0.5)),
    attend(lambda q, k, m: matmul(heads(q), keys(k)) * m),
    attend(lambda q, k, m: c(2.0) / matmul(heads(q), keys(k))),
    (weights_returned, QUERY, MEMORY, MEMORY, MASK),
    (attend(masked)[0], QUERY, [1, "k", 2, 4], MEMORY, MASK),
    (attend(masked)[0], ["b", 1, 2, 4], MEMORY, MEMORY, ["q", "k"]),
]


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_stay(graph, case):
    assert "attention" not in graph(*case).rewritten(RecognizeComposites())
