import math

import numpy as np
import pytest

from treadle import te, tir
from treadle.driver import build
from treadle.runtime.machine import VirtualMachine

REFERENCES = {
    "exp": np.exp,
    "erf": np.vectorize(math.erf),
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}


def run(name, x):
    source = te.placeholder([tir.SizeVar("n", "int64")], "float32")
    result = te.compute(source.shape, lambda i: getattr(tir.math, name)(source[i]))
    y = np.empty_like(x)
    VirtualMachine(build(te.create_prim_func([source, result])))(x, y)
    return y


@pytest.mark.parametrize("name", REFERENCES)
def test_every_binade_is_within_the_contract(name):
    x = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(np.float32)
    x = np.concatenate([x, np.linspace(-110, 110, 100_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        expected = REFERENCES[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(name, x), expected, rtol=5e-7, atol=3e-45)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("exp", 0, np.inf), ("erf", -1, 1), ("tanh", -1, 1), ("sigmoid", 0, 1)],
)
def test_limits_are_exact_and_nan_is_kept(name, low, high):
    x = np.array([-np.inf, -3e38, -200, np.nan, 200, 3e38, np.inf], np.float32)
    np.testing.assert_array_equal(run(name, x), [low] * 3 + [np.nan] + [high] * 3)
