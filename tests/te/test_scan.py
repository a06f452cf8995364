"""A scan runs its recurrence in order."""

import numpy as np
import pytest

import treadle
import tvm
from tvm import te


def test_a_recurrent_cell_with_two_states():
    steps, k = te.size_var("steps"), te.reduce_axis((0, 5))
    x, w = te.placeholder((steps, 5)), te.placeholder((5, 5))
    hidden, total = te.placeholder((steps, 5)), te.placeholder((steps, 5))
    doubled = te.compute(x.shape, lambda t, i: x[t, i] * 2.0)
    mixed = te.compute(x.shape, lambda t, i: te.sum(hidden[t - 1, k] * w[k, i], axis=k))
    updates = [
        te.compute(x.shape, lambda t, i: te.tanh(mixed[t, i] + doubled[t, i])),
        te.compute(x.shape, lambda t, i: total[t - 1, i] + hidden[t - 1, i]),
    ]
    first = te.compute((1, 5), lambda t, i: te.const(0.5))
    states = te.scan([first, first], updates, [hidden, total])
    y = te.compute(x.shape, lambda t, i: states[0][t, i] - states[1][t, i])
    run, rng = tvm.compile(te.create_prim_func([x, w, y])), np.random.default_rng(0)
    for count in 0, 1, 9:
        a, b, c = (
            rng.random((count, 5), "f"),
            rng.random((5, 5), "f") - 0.5,
            np.empty((count, 5), "f"),
        )
        run(a, b, c)
        h, s = np.full((2, count, 5), 0.5)
        for t in range(1, count):
            h[t], s[t] = np.tanh(h[t - 1] @ b + 2 * a[t]), s[t - 1] + h[t - 1]
        np.testing.assert_allclose(c, h - s, atol=1e-5)


def test_an_update_has_the_shape_of_its_state():
    state = te.placeholder((4, 3))
    with pytest.raises(treadle.Error, match="does not fit the state"):
        te.scan(te.placeholder((1, 3)), te.compute((4, 2), lambda t, i: state[t - 1, i]), state)
