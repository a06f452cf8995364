import numpy as np
import pytest

from treadle.passes import SimplifyGraph
from treadle.relax import const, op

IMAGE = ["n", 3, 5, 5]


@pytest.fixture
def norm(weights):
    def apply(x, axis=1, training=False, **attrs):
        statistics = weights(3), weights(3), weights(3), const([0.5, 1.0, 2.0])
        return op.nn.batch_norm(x, *statistics, axis=axis, training=training, **attrs)[0]

    return apply


@pytest.fixture
def conv(weights):
    return lambda x, **attrs: op.nn.conv2d(x, weights(3, 3, 3, 3), **attrs)


@pytest.mark.parametrize("attrs", [{}, {"center": False}, {"scale": False}, {"epsilon": 0.5}])
def test_folds_into_a_convolution_and_its_bias(graph, weights, conv, norm, attrs):
    built = graph(lambda x: norm(conv(x) + weights(3, 1, 1), **attrs), IMAGE)
    assert built.rewritten(SimplifyGraph()) == ["conv2d", "add"]


def test_follows_the_layouts(graph, conv, norm):
    built = graph(lambda x: norm(conv(x, kernel_layout="HWIO", out_layout="NHWC"), -1), IMAGE)
    assert built.rewritten(SimplifyGraph()) == ["conv2d", "add"]


def test_spelled_out(graph, weights, conv):
    def body(x):
        a, b, c, d = (weights(1, 3, 1, 1) for _ in range(4))
        return d + c * ((conv(x) - a) / b)

    assert graph(body, IMAGE).rewritten(SimplifyGraph()) == ["conv2d", "add"]


def test_is_otherwise_a_scale_and_a_shift(graph, conv, norm):
    def shared(x):
        y = conv(x)
        return [norm(y), y]

    for body in (shared, lambda x: norm(conv(x), axis=3)):
        assert graph(body, IMAGE).rewritten(SimplifyGraph()) == ["conv2d", "multiply", "add"]


def test_training_is_left_alone(graph, conv, norm):
    built = graph(lambda x: norm(conv(x), training=True), IMAGE)
    assert built.rewritten(SimplifyGraph()) == ["conv2d", "batch_norm"]


def test_weights_stay_finite(graph, conv):
    divisor = const(np.array([1, 0, 2], "float32").reshape(3, 1, 1))
    built = graph(lambda x: conv(x) / divisor, IMAGE)
    assert built.rewritten(SimplifyGraph()) == ["conv2d", "divide"]
