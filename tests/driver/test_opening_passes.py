"""What a build accepts because TVM's does: kernels called by name, and escaping variables."""

import numpy as np
import pytest
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

import tvm
from tvm import relax

pytestmark = pytest.mark.parametrize("pipeline", ["default", None])
X = np.arange(4, dtype="float32")


def built(mod, pipeline):
    return relax.VirtualMachine(tvm.compile(mod, relax_pipeline=pipeline), tvm.cpu())


def test_a_name_means_a_kernel_before_a_registered_function(pipeline):
    @I.ir_module
    class Module:
        @T.prim_func(private=True)
        def test_twice(a: T.handle, b: T.handle):
            n = T.int64()
            A, B = T.match_buffer(a, (n,)), T.match_buffer(b, (n,))
            for i in range(n):
                B[i] = A[i] * 2

        @R.function
        def allocating(x: R.Tensor(("n",), "float32")):
            n = T.int64()
            return R.call_dps_packed("test_twice", (x,), R.Tensor((n,), "float32"))

        @T.prim_func
        def test_last(A: T.Buffer(4, "float32")) -> T.float32:
            return A[3]

        @R.function
        def reading(x: R.Tensor((4,), "float32")):
            return R.call_pure_packed("test_last", x, sinfo_args=R.Prim("float32"))

        @R.function(pure=False)
        def writing(x: R.Tensor((4,), "float32"), y: R.Tensor((4,), "float32")):
            R.call_packed("test_twice", x, y, sinfo_args=R.Tuple())
            return y

    tvm.register_global_func("test_twice", lambda x, out: 1 / 0)
    try:
        vm = built(Module, pipeline)
        assert vm["allocating"](X).numpy().tolist() == [0, 2, 4, 6]
        assert vm["writing"](X, np.zeros_like(X)).numpy().tolist() == [0, 2, 4, 6]
        assert vm["reading"](X) == 3
    finally:
        tvm.remove_global_func("test_twice")


@pytest.mark.parametrize("is_returned", [True, False])
def test_a_dataflow_variable_is_used_outside_its_block(pipeline, is_returned):
    builder, x = relax.BlockBuilder(), relax.Var("x", R.Tensor((4,), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            square = builder.emit(x * x)
            output = builder.emit_output(square + x)
        builder.emit_func_output(square if is_returned else output - square + square - x)
    assert built(builder.get(), pipeline)["main"](X).numpy().tolist() == [0, 1, 4, 9]
