import pytest

from treadle.passes import RecognizeComposites
from treadle.relax import const as c
from treadle.relax import op

EPSILON = c(1e-2)
SHAPE = ["n", 4, 4]


def mean(x, axis=(-1,)):
    return op.mean(x, axis, keepdims=True)


def standardised(x, axis=(-1,), second=None):
    centred = x - mean(x, axis)
    return centred / op.sqrt(mean(op.power(centred, c(2.0)), second or axis) + EPSILON)


def scaled_first(x, gamma, beta):
    centred = x - mean(x)
    return beta + gamma * centred * op.rsqrt(EPSILON + mean(op.square(centred)))


def centred_twice(x, gamma, beta):
    again = x - mean(x)
    return (x - mean(x)) / op.sqrt(mean(again * again) + EPSILON) * gamma + beta


SPELLINGS = [
    ("layer_norm", lambda x, gamma, beta: standardised(x) * gamma + beta),
    ("layer_norm", lambda x, gamma, beta: beta + gamma * standardised(x, [2])),
    ("layer_norm", lambda x, gamma, beta: standardised(x)),
    ("layer_norm", lambda x, gamma, beta: standardised(x) + beta),
    ("layer_norm", lambda x, gamma, beta: standardised(x, [-1, 1])),
    ("layer_norm", scaled_first),
    ("layer_norm", centred_twice),
    ("layer_norm", lambda x, *_: (x - mean(x)) / op.sqrt(op.variance(x, [-1], True) + EPSILON)),
    ("rms_norm", lambda x, gamma, beta: gamma * (x * op.rsqrt(mean(x * x) + EPSILON))),
    ("rms_norm", lambda x, gamma, _: x * (c(1.0) / op.sqrt(mean(x ** c(2.0)) + EPSILON)) * gamma),
    ("rms_norm", lambda x, gamma, beta: (mean(x * x) + EPSILON) ** c(-0.5) * x),
]


@pytest.mark.parametrize(("name", "spelling"), SPELLINGS)
def test_spellings(graph, name, spelling):
    assert graph(spelling, SHAPE, [4], [4]).rewritten(RecognizeComposites()) == [name]


def test_constant_parameters_may_have_leading_unit_axes(graph, weights):
    built = graph(lambda x: standardised(x) * weights(1, 1, 4) + weights(1, 4), SHAPE)
    assert built.rewritten(RecognizeComposites()) == ["layer_norm"]


@pytest.mark.parametrize("shape", [[4, 1], [4, 4], [1], [1, 1, 1, 4]])
def test_a_scale_along_other_axes_stays_outside(graph, weights, shape):
    built = graph(lambda x: standardised(x) * weights(*shape), SHAPE)
    assert built.rewritten(RecognizeComposites()) == ["layer_norm", "multiply"]


def test_a_scale_after_the_shift_stays_outside(graph, weights):
    built = graph(lambda x: (standardised(x) + weights(4)) * weights(4), SHAPE)
    assert built.rewritten(RecognizeComposites()) == ["layer_norm", "multiply"]


def shared_centre(x, y):
    centred = x - mean(x)
    return [centred / op.sqrt(op.variance(x, [-1], True) + EPSILON), centred]


NEAR_MISSES = [
    lambda x, y: standardised(x, [1]),
    lambda x, y: standardised(x, [-1], second=[1]),
    lambda x, y: x / op.sqrt(mean(y * y) + EPSILON),
    lambda x, y: x / op.sqrt(op.abs(mean(x * y)) + EPSILON),
    lambda x, y: x * op.sqrt(mean(x * x) + EPSILON),
    lambda x, y: x / (op.sqrt(mean(x * x)) + EPSILON),
    lambda x, y: x / op.sqrt(op.mean(x * x, [-1]) + EPSILON),
    lambda x, y: x / op.sqrt(op.variance(x, [-1], True) + EPSILON),
    lambda x, y: (x - mean(x)) / op.sqrt(mean(x * x) + EPSILON),
    shared_centre,
]


@pytest.mark.parametrize("spelling", NEAR_MISSES)
def test_near_misses_stay(graph, spelling):
    steps = graph(spelling, [4, 4, 4], [4, 4, 4]).rewritten(RecognizeComposites())
    assert not {"layer_norm", "rms_norm"} & set(steps)


def test_centring_on_another_mean_is_only_an_rms_norm(graph):
    def body(x, y):
        centred = x - mean(y)
        return centred / op.sqrt(mean(centred * centred) + EPSILON)

    steps = graph(body, SHAPE, SHAPE).rewritten(RecognizeComposites())
    assert steps == ["mean", "subtract", "rms_norm"]
