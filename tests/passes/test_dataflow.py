"""Blocks and the order of their bindings change; results and effects do not."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

import tvm
from treadle import Error, passes, relax
from treadle.driver.build import build
from treadle.driver.pipeline import get_pipeline

X = np.arange(1, 4, dtype="float32")
Vector = R.Tensor((3,), "float32")


@tvm.register_global_func("test.passes.increment", override=True)
def increment(tensor):
    tensor.copyfrom(tensor.numpy() + 1)


@I.ir_module
class Effects:
    @R.function(pure=False)
    def main(x: Vector):
        zeros = R.zeros((3,), "float32")
        first = R.exp(x)
        second = R.exp(x)
        copy = x * R.const(1.0)
        _ = R.call_packed("test.passes.increment", zeros)
        _ = R.call_packed("test.passes.increment", first)
        _ = R.call_packed("test.passes.increment", copy)
        return (zeros, first - second, copy - x)


def test_a_tensor_that_a_call_overwrites_is_not_folded_or_shared():
    main = build(Effects).function("main")
    for _ in range(2):
        assert_allclose(main([X.copy()]), np.ones((3, 3)), atol=1e-5)


def test_effects_stay_outside_the_new_blocks(after):
    blocks = after(Effects, passes.ConvertToDataflow())["main"].body.blocks
    assert [type(block) for block in blocks] == [
        relax.DataflowBlock,
        relax.BindingBlock,
        relax.DataflowBlock,
    ]
    assert len(blocks[1].bindings) == 3


def test_a_function_without_dataflow_compiles_to_the_same_kernels(graph, weights):
    built = graph(lambda x: R.nn.relu(R.matmul(x, weights(8, 32)) + weights(32)), ["n", 8])
    flat = built.after(passes.ToNonDataflow(), passes.RemovePurityChecking())
    assert not any(isinstance(block, relax.DataflowBlock) for block in flat["main"].body.blocks)
    [direct], [indirect] = (
        graph.kernels(get_pipeline("default")(mod)).values() for mod in (built.mod, flat)
    )
    tvm.ir.assert_structural_equal(direct, indirect)


@I.ir_module
class Ordered:
    @T.prim_func(private=True)
    def double(a: T.Buffer((3,), "float32")):
        for i in range(3):
            a[i] = a[i] * T.float32(2)

    @R.function
    def main(x: Vector, y: R.Tensor(ndim=1, dtype="float32")):
        n = T.int64()
        with R.dataflow():
            _ = R.match_cast(y, R.Tensor((n,), "float32"))
            ones = R.ones((n,), "float32")
            own = R.negative(x)
            before = own * R.const(1.0)
            doubled = R.call_tir_inplace(Ordered.double, own, 0, Vector)
            result = (doubled, before + x, ones)
            R.output(result)
        return result


@pytest.mark.parametrize(
    ("order", "direction"),
    list(itertools.product(["depth-first", "breadth-first"], ["from-inputs", "from-outputs"])),
)
def test_sorting_passes_no_cast_and_no_overwrite(after, run, order, direction):
    mod = after(Ordered, passes.TopologicalSort(order, direction))
    assert_allclose(run(mod, X, X, pipeline="default"), [-2 * X, 0 * X, X**0])


def test_depth_first_finishes_a_branch_before_the_next(graph):
    def body(x):
        emit = relax.BlockBuilder.current().emit
        a, b = emit(R.exp(x)), emit(R.sin(x))
        return R.tanh(a) + R.cos(b)

    steps = graph(body, [2]).rewritten(passes.TopologicalSort())
    assert steps == ["exp", "tanh", "sin", "cos", "add"]
    with pytest.raises(Error, match="`order` is one of"):
        passes.TopologicalSort("random")


def test_an_overwrite_whose_result_is_unused_still_happens(run):
    @R.function
    def main(x: Vector):
        own = R.negative(x)
        _ = R.call_tir_inplace(Ordered.get_global_var("double"), own, 0, Vector)
        return own

    mod = Ordered.clone()
    mod["main"] = main
    assert_allclose(run(mod, X, pipeline="default"), -2 * X)
