import numpy as np
import pytest
from tvm.script import relax as R

import treadle
from tvm import relax, tir


class Encoder:
    """A small model with a table, a product and two inputs that share a size."""

    random = np.random.default_rng(0)
    table = random.standard_normal((11, 64)).astype("float32")
    weight = random.standard_normal((64, 96)).astype("float32")

    @classmethod
    def module(cls):
        batch, length = (tir.Var(name, "int64") for name in ("batch", "length"))
        ids = relax.Var("ids", R.Tensor((batch, length), "int64"))
        mask = relax.Var("mask", R.Tensor((batch, length, 1), "float32"))
        builder = relax.BlockBuilder()
        with builder.function("main", [ids, mask], {"output_names": ["hidden", "pooled"]}):
            rows = R.take(relax.const(cls.table), ids, axis=0)
            hidden = builder.emit(R.tanh(R.matmul(rows, relax.const(cls.weight))) * mask)
            builder.emit_func_output([hidden, R.sum(hidden * hidden, axis=1)])
        return builder.get()

    @staticmethod
    def inputs(batch=2, length=5, seed=0):
        random = np.random.default_rng(seed)
        mask = random.random((batch, length, 1), "float32")
        return random.integers(0, 11, (batch, length)), mask

    @classmethod
    def check(cls, results, ids, mask):
        hidden = np.tanh(cls.table[ids].astype("float64") @ cls.weight) * mask
        np.testing.assert_allclose(results[0], hidden, atol=1e-4)
        np.testing.assert_allclose(results[1], (hidden**2).sum(1), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="session")
def encoder():
    return Encoder


@pytest.fixture(scope="session")
def model():
    return treadle.compile(Encoder.module(), cache=False)


@pytest.fixture(scope="session")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "encoder.treadle"
    model.save(path)
    return path
