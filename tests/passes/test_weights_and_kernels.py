"""The passes that fetch weights one at a time, merge reshapes, and replace or inline kernels."""

import numpy as np
import pytest
from tvm.relax import transform
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

import tvm
from tvm import relax, te, tir

A, B = np.arange(3, dtype="float32"), np.arange(6, dtype="float32")


def machine(mod):
    assert relax.analysis.well_formed(mod)
    return relax.VirtualMachine(tvm.compile(mod), tvm.cpu())


@I.ir_module
class Convert:
    """`b` is used first, but only `a` tells its size."""

    @R.function
    def transform_params(a: R.Tensor(("n",), "float32"), b: R.Tensor(("n * 2",), "float32")):
        with R.dataflow():
            twice = R.add(b, b)
            square = R.multiply(a, a)
            R.output(twice, square)
        return (square, twice, a)


def check(results):
    assert {k: x.numpy().tolist() for k, x in results.items()} == {
        0: [0, 1, 4],
        1: (2 * B).tolist(),
        2: [0, 1, 2],
    }


def test_callbacks_give_the_weights_and_take_the_results():
    asked, results = [], {}

    def get(position, name):
        asked.append(name)
        return tvm.runtime.tensor([A, B][position])

    lazy = transform.LazySetOutput()(transform.LazyGetInput()(Convert))
    machine(lazy)["transform_params"](get, results.__setitem__)
    assert asked == ["a", "b"]
    check(results)


@pytest.mark.parametrize("is_bundled", [False, True])
def test_registered_functions_do_the_same(is_bundled):
    mod, results = Convert.clone(), {}
    if is_bundled:
        mod["transform_params"] = mod["transform_params"].with_attr("num_input", 0)
        mod = transform.BundleModelParams()(mod)
    tvm.register_global_func("test.get", lambda k: tvm.runtime.tensor([A, B][k]), override=True)
    tvm.register_global_func("test.set", results.__setitem__, override=True)
    machine(transform.LazyTransformParams("test.get", "test.set")(mod))["transform_params"]()
    check(results)


def test_a_replacement_gets_padded_operands_and_its_result_is_cut_back():
    def kernel(shape, factor):
        x = te.placeholder(shape)
        return te.create_prim_func([x, te.compute(shape, lambda *i: x[i] * factor)])

    builder, x = relax.BlockBuilder(), relax.Var("x", R.Tensor((6,), "float32"))
    with builder.function("main", [x]):
        old = kernel((6,), 2).with_attr("operator_name", "scale").without_attr("global_symbol")
        builder.emit_func_output(relax.call_tir(builder.add_func(old, "old"), x, x.struct_info))
    tiled = [lambda i: (i // 4, i % 4)] * 2
    mod = transform.AlterOpImpl({"scale": kernel((2, 4), 3)}, {"scale": tiled})(builder.get())
    assert machine(mod)["main"](B).numpy().tolist() == (3 * B).tolist()


def test_reshapes_in_a_row_become_one():
    @R.function
    def main(x: R.Tensor(("n", 6), "float32")):
        n = T.int64()
        with R.dataflow():
            flat = R.reshape(R.reshape(x, (n, 2, 3)), (n * 6,))
            R.output(flat)
        return flat

    mod = transform.RemoveRedundantReshape()(tvm.IRModule({"main": main}))
    assert mod.script().count("R.reshape") == 1
    assert machine(mod)["main"](B[None]).numpy().tolist() == B.tolist()


def test_a_private_kernel_is_inlined_and_its_arguments_are_read_once():
    @I.ir_module
    class Calls:
        @T.prim_func
        def main(X: T.Buffer(3, "float32")):
            Calls.add_twice(T.address_of(X[0]), X[1])
            Calls.add_twice(T.address_of(X[1]), X[1])

        @T.prim_func(private=True)
        def add_twice(data: T.handle("float32"), term: T.float32):
            X = T.decl_buffer(1, "float32", data=data)
            X[0] = X[0] + term
            X[0] = X[0] + term

    mod = tir.transform.InlinePrivateFunctions()(Calls)
    assert len(mod.functions) == 1
    tvm.compile(mod)(x := A.copy())
    assert x.tolist() == [2, 3, 2]
