import numpy as np
import pytest

from treadle import Error, relax, tir
from treadle.ir.traversal import find
from treadle.passes import FuseTIR
from treadle.relax import op
from treadle.te import topi


def test_equal_groups_are_one_kernel_with_their_own_weights_and_names(graph, fusion, weights):
    def body(x):
        for layer in "ab":
            product = graph.named(f"{layer}.matmul", op.matmul(x, weights(4, 4)))
            x = graph.named(f"{layer}.add", product + weights(4))
        return x

    mod = graph(body, ["n", 4]).compiled(*fusion, FuseTIR())
    assert {var.name_hint for var in mod.functions} == {"main", "fused_matmul_add"}
    assert graph.origins(mod) == [["a.matmul", "a.add"], ["b.matmul", "b.add"]]


def test_a_kernel_that_is_inlined_twice_shares_nothing_with_itself(graph, fusion):
    mod = graph(lambda x: op.tanh(op.tanh(op.tanh(x))), ["n"]).compiled(*fusion, FuseTIR())
    [kernel] = graph.kernels(mod).values()
    assert len({block.name_hint for block in find(tir.Block, kernel)}) == 4
    assert len({loop.loop_var for loop in find(tir.For, kernel)}) == 3


def test_sizes_that_no_shape_tells_are_passed(graph, fusion):
    def body(x, y):
        return [op.tanh(op.exp(op.flatten(tensor))) for tensor in (x, y)]

    mod = graph(body, ["a", "b"], ["c", "a"]).compiled(*fusion, FuseTIR())
    assert len(graph.kernels(mod)) == 1


def test_unused_results_of_a_kernel_become_scratch(graph, fusion):
    built = graph(lambda x: op.exp(op.split(x, 3, axis=1)[1]), ["n", 6])
    assert graph.steps(built.compiled(*fusion, FuseTIR())) == ["fused_split_exp"]


def test_checks_of_sizes_survive(graph, fusion):
    mod = graph(lambda a, b: op.exp(op.matmul(a, b)), [2, "k"], ["l", 2]).after(*fusion, FuseTIR())
    assert graph.steps(mod) == ["fused_matmul_exp"]
    with pytest.raises(Error):
        graph.run(mod, [np.zeros((2, 3), "float32"), np.zeros((4, 2), "float32")])


def test_a_kernel_whose_arguments_may_not_fit_is_not_inlined(graph, fusion):
    def body(x):
        builder, four = relax.BlockBuilder.current(), relax.TensorStructInfo([4])
        kernel = builder.call_te(topi.exp, relax.Var("four", four)).args[0]
        return op.tanh(op.call_tir(kernel, [x], four))

    assert graph.steps(graph(body, ["n"]).after(*fusion, FuseTIR())) == ["exp", "tanh"]


def test_a_block_lists_each_region_that_it_reads_once(graph, fusion):
    def body(x, y):
        return op.concat([x, x, y]) * op.concat([y, x * x, x])

    [kernel] = graph.kernels(graph(body, [2], [2]).compiled(*fusion, FuseTIR())).values()
    assert [len(block.reads) for block in find(tir.Block, kernel)] == [0, 3, 1, 3, 2]
