"""The `Gradient` pass: what flows where, checkpoints, users' rules, and what it refuses."""

import numpy as np
import pytest

from treadle import Error, relax, te
from treadle.autodiff import Gradient, register_te_gradient
from treadle.driver.build import build
from treadle.relax import op
from treadle.relax.well_formed import problems
from treadle.testing.relax_nn import emit, emit_checkpoint

X, Y = np.array([0.5, -1.0, 2.0]), np.array([3.0, 0.25, -2.0])


def module(body, dtype="float64"):
    params = [relax.Var(name, relax.TensorStructInfo([3], dtype)) for name in "xy"]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


def adjoint(body):
    mod = Gradient("main")(module(body))
    assert problems(mod) == []
    return mod


def gradients(body):
    return build(adjoint(body)).function("main_adjoint")([X, Y])[1:]


def test_uses_add_up_through_tuples_and_casts():
    def body(x, y):
        pair = emit((x, emit(x * y)))
        again = relax.BlockBuilder.current().match_cast(pair[1], x.struct_info)
        return op.sum(pair[0] * again + pair[1])

    np.testing.assert_allclose(gradients(body), [2 * X * Y + Y, X * X + X])


def test_a_parameter_that_only_chooses_has_a_gradient_of_zero():
    found = gradients(lambda x, y: op.take(x, op.argmax(y), 0))
    np.testing.assert_array_equal(found, [[1, 0, 0], [0, 0, 0]])


def test_a_checkpoint_is_computed_again_and_changes_no_gradient():
    def body(x, y):
        return op.sum(emit_checkpoint(lambda x: op.sin(op.exp(x)), x) * y)

    assert str(adjoint(body)["main_adjoint"]).count("R.exp(") == 2
    wanted = [Y * np.cos(np.exp(X)) * np.exp(X), np.sin(np.exp(X))]
    np.testing.assert_allclose(gradients(body), wanted)


def test_a_kernel_takes_the_gradient_that_is_registered_for_it():
    @register_te_gradient("scaled_square")
    def _(g, x, by):
        return te.compute(x.shape, lambda i: 2 * by * x[i] * g[i])

    def body(x, y):
        builder = relax.BlockBuilder.current()
        call = builder.call_te_with_grad(
            lambda x: 3 * x * x, x, te_grad_name="scaled_square", te_grad_kwargs={"by": 3}
        )
        return op.sum(call * y)

    np.testing.assert_allclose(gradients(body), [6 * X * Y, 3 * X * X])


def _kernel(x, y):
    return op.sum(relax.BlockBuilder.current().emit_te(lambda x: x * x, x))


@pytest.mark.parametrize(
    ("message", "step", "mod"),
    [
        ("no function 'other'", Gradient("other"), module(op.add)),
        ("holds a float scalar, but is", Gradient("main"), module(op.add)),
        ("`target_index` is 1", Gradient("main", None, 1), module(op.add)),
        ("x is .*int32", Gradient("main"), module(op.add, "int32")),
        ("no variable of the function", Gradient("main", relax.Var("z")), module(op.add)),
        ("call_tir, which gives .* has no gradient", Gradient("main"), module(_kernel)),
        ("ignore its rate", Gradient("main"), module(lambda x, y: op.sum(op.nn.dropout(x)[0]))),
    ],
)
def test_refusals(message, step, mod):
    with pytest.raises(Error, match=message):
        step(mod)
