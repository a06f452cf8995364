"""Sizes and indices that only the run can tell: right when they fit, and an error when not."""

import numpy as np
import pytest

import treadle
from treadle import relax, tir
from treadle.relax import op
from treadle.te import topi

m, n = tir.SizeVar("m", "int64"), tir.SizeVar("n", "int64")


def compiled(build, *shapes, through_te=False):
    params = [relax.Var(f"x{i}", relax.TensorStructInfo(shape)) for i, shape in enumerate(shapes)]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(
            builder.emit_te(build, *params) if through_te else builder.emit(build(*params))
        )
    return treadle.compile(builder.get(), cache=False)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def pick(x, at):
    return op.take(x, op.astype(at, "int64"))


ROWS = {
    "matmul": (
        op.matmul,
        np.matmul,
        [(2, m), (n, 3)],
        [(2, 4), (4, 3)],
        [(2, 4), (5, 3)],
        "4 and 5",
    ),
    "repeated": (op.add, np.add, [(m,), (3,)], [(1,), (3,)], [(2,), (3,)], "2 does not broadcast"),
    "either": (topi.add, np.add, [(m,), (n,)], [(1,), (3,)], [(2,), (3,)], "3 does not broadcast"),
    "concat": (
        lambda *x: topi.concatenate(x),
        lambda *x: np.vstack(x),
        [(1, m), (1, n)],
        [(1, 2), (1, 2)],
        [(1, 2), (1, 3)],
        "2, not 3",
    ),
    "reshape": (
        lambda x: op.reshape(x, [2, -1]),
        lambda x: x.reshape(2, -1),
        [(m,)],
        [(6,)],
        [(7,)],
        "7 and 6",
    ),
    "squeeze": (
        lambda x: op.squeeze(x, 0),
        lambda x: x[0],
        [(m, 2)],
        [(1, 2)],
        [(3, 2)],
        "1, not 3",
    ),
    "slice": (
        lambda x: op.strided_slice(x, [0], [1], [4], None, True),
        lambda x: x[1:4],
        [(m,)],
        [(4,)],
        [(3,)],
        "from 1 to 4",
    ),
    "take": (pick, lambda x, at: x[: len(at)], [(m,), (n,)], [(4,), (4,)], [(4,), (5,)], "4"),
    "argmax": (op.argmax, np.argmax, [(m,)], [(3,)], [(0,)], "needs an element"),
    "window": (
        lambda x: op.nn.max_pool1d(x, 4),
        lambda x: x[..., 3:],
        [(1, 1, m)],
        [(1, 1, 5)],
        [(1, 1, 1)],
        "-2",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_sizes_are_checked(name):
    build, reference, declared, fitting, unfitting, message = ROWS[name]
    # The operators leave the shapes of these two results unknown, but their lowerings do not.
    model = compiled(build, *declared, through_te=name in ("either", "concat"))
    with pytest.raises(treadle.Error, match=message):
        model(*(ramp(*shape) for shape in unfitting))
    operands = [ramp(*shape) for shape in fitting]
    np.testing.assert_array_equal(model(*operands), reference(*operands))


def test_an_empty_batch_reshapes():
    model = compiled(lambda x: op.reshape(x, [m, -1, 4]), (m, n, 8))
    assert model(ramp(0, 3, 8)).shape == (0, 6, 4)
