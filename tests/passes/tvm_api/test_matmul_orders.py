"""The passes that reorder and combine matrix products keep their values and dtypes."""

import numpy as np
import pytest

from treadle.passes import tvm_api
from treadle.relax import const, op
from treadle.testing.relax_nn import emit


def result_shapes(graph, mod):
    return [tuple(call.struct_info.extents) for call in graph.calls(mod)]


@pytest.mark.parametrize(
    ("body", "shapes", "first"),
    [
        (lambda a, b, c: op.matmul(op.matmul(a, b), c), [(16, 2), (2, 16), (16, 3)], (2, 3)),
        (lambda a, b, c: op.matmul(a, op.matmul(b, c)), [(3, 16), (16, 2), (2, 16)], (3, 2)),
        (lambda a, b, c: op.matmul(op.matmul(a, b), c), [(3, 16), (16, 2), (2, 16)], (3, 2)),
        (lambda a, b, c: op.matmul(op.matmul(a, b), c), [(9, 2), (2, 16), (16,)], (2,)),
        (lambda a, b, c: op.matmul(op.matmul(a, b), c), [(9, 2), (2,), (9, 3)], (9,)),
        (lambda a, b, c: op.linear(a, op.matmul(b, c)), [(3, 16), (9, 2), (2, 16)], (3, 2)),
    ],
)
def test_the_cheaper_product_comes_first(graph, body, shapes, first):
    mod = graph(body, *shapes).compiled(tvm_api.AdjustMatmulOrder())
    assert result_shapes(graph, mod)[graph.steps(mod).index("matmul")] == first


def test_a_reordered_product_keeps_its_out_dtype(graph):
    def body(a, b, c):
        return op.matmul(op.matmul(a, b), c, "float64")

    mod = graph(body, (16, 2), (2, 16), (16, 3)).compiled(tvm_api.AdjustMatmulOrder())
    assert result_shapes(graph, mod) == [(2, 3), (16, 3)]
    assert mod["main"].ret_struct_info.dtype == "float64"


@pytest.mark.parametrize(("addend", "products"), [((4, 5), 2), ((5,), 1)])
def test_a_sum_is_expanded_unless_it_broadcasts(graph, addend, products):
    model = graph(lambda x, a, b: op.matmul(x, a + b), ("n", 4), (4, 5), addend)
    assert model.rewritten(tvm_api.ExpandMatmulOfSum()).count("matmul") == products


@pytest.mark.parametrize(
    ("rows", "table", "axis"), [((2, 4), (4, 9), 1), ((3, 2, 4), (5, 4, 6), 0)]
)
def test_a_lookup_moves_behind_the_product(graph, rows, table, axis):
    picks = const(np.array([4, -1, 0]))
    model = graph(lambda x, w: op.matmul(x, op.take(w, picks, axis)), rows, table)
    steps = graph.steps(model.compiled(tvm_api.ReorderTakeAfterMatmul()))
    assert steps.index("matmul") < steps.index("take")


@pytest.mark.parametrize(("order", "permutations"), [([2, 0, 1], 1), ([2, 1, 0], 2)])
def test_only_equal_permutations_move_behind_a_concat(graph, order, permutations):
    def body(a, b):
        return op.concat([op.permute_dims(a, [2, 0, 1]), op.permute_dims(b, order)], 0)

    steps = graph(body, (3, 3, 2), (3, 3, 5)).rewritten(tvm_api.ReorderPermuteDimsAfterConcat())
    assert steps.count("permute_dims") == permutations


def test_parallel_layers_become_one(graph):
    def body(x, u, v, a, b):
        return [op.nn.relu(op.matmul(x, u) + a), op.nn.relu(b + op.matmul(x, v))]

    model = graph(body, ("n", 4), (4, 3), (4, 5), (3,), (5,))
    steps = model.rewritten(tvm_api.CombineParallelMatmul())
    assert [step for step in steps if step != "concat"] == ["matmul", "add", "relu", "split"]


def test_a_product_is_not_combined_with_one_that_it_feeds(graph):
    def body(x, w):
        first = emit(op.matmul(x, w))
        return op.matmul(x, op.tanh(first))

    assert "split" not in graph(body, (4, 4), (4, 4)).rewritten(tvm_api.CombineParallelMatmul())


@pytest.mark.parametrize(
    ("weight", "axes", "is_fused"),
    [((5, 4), None, True), ((3, 5, 4), [0, -1, 1], True), ((5, 4, 3), None, False)],
)
def test_a_swap_of_the_last_axes_is_fused_into_the_product(graph, weight, axes, is_fused):
    model = graph(lambda x, w: op.matmul(x, op.permute_dims(w, axes)), (3, "n", 4), weight)
    steps = graph.steps(model.compiled(tvm_api.FuseTransposeMatmul()))
    assert ("permute_dims" not in steps) == is_fused
