import numpy as np
import pytest

from treadle import Error, relax
from treadle.passes import LegalizeOps
from treadle.relax import const, op
from treadle.te import topi


def test_equal_calls_share_a_kernel_and_keep_their_own_operands(graph, weights):
    def body(x):
        return op.matmul(op.matmul(op.matmul(x, weights(4, 4)), weights(4, 4)), weights(4, 2))

    mod = graph(body, ["n", 4]).compiled(LegalizeOps())
    assert graph.steps(mod) == ["matmul", "matmul", "matmul1"]


def test_calls_that_differ_in_an_attribute_or_a_scalar_do_not(graph):
    def body(x):
        return [x * const(0.0), x * const(-0.0), op.sum(x, [0]), op.sum(x, [1])]

    assert len(graph.kernels(graph(body, [3, 3]).compiled(LegalizeOps()))) == 4


def test_a_scalar_is_part_of_the_kernel(graph):
    mod = graph(lambda x: const(2.0) - x, [4]).compiled(LegalizeOps())
    assert len(mod["subtract"].params) == 2


def test_one_operand_in_two_places(graph):
    two = const(2.0)
    graph(lambda x, y: [x * x, x * y, two * two, op.concat([x, y, x])], [4], [4]).compiled(
        LegalizeOps()
    )


def test_a_scalar_index_is_checked(graph):
    built = graph(lambda x: op.take(x, const(7, "int64"), axis=0), ["n", 2])
    with pytest.raises(Error, match="7"):
        graph.run(built.mod, built.inputs())


def test_sizes_that_no_shape_tells_are_passed(graph):
    built = graph(lambda x: op.exp(op.flatten(x)), ["b", "s"])
    view, kernel = graph.calls(built.compiled(LegalizeOps(keep_views=True)))
    assert view.op.name == "relax.flatten"
    assert set(kernel.args[2].values) == set(built.sizes.values())


def test_a_view_whose_size_is_in_doubt_is_checked(graph):
    built = graph(lambda x: op.reshape(x, [2, 2]), ["n"])
    assert graph.run(built.mod, [np.arange(4, dtype="float32")]).tolist() == [[0, 1], [2, 3]]
    with pytest.raises(Error):
        graph.run(built.mod, [np.zeros(3, "float32")])


def test_a_tuple_that_is_held_in_a_variable(graph):
    graph(lambda x: op.concat(op.split(x, 2, axis=1)), [3, 4]).compiled(LegalizeOps())


def test_unknown_extents_are_left_alone(graph):
    mod = graph(lambda x, y: x + y, ["n"], ["m"]).after(LegalizeOps())
    assert not graph.kernels(mod)


def test_a_custom_rule_may_emit_more_operators(graph):
    def by_exponentials(builder, call):
        grown = builder.emit(op.exp(call.args[0] + call.args[0]))
        return (grown - const(1.0)) / builder.emit_te(topi.add, grown, const(1.0))

    built = graph(lambda x: op.negative(op.tanh(x)), [5])
    mod = built.compiled(LegalizeOps({"relax.tanh": by_exponentials}, ["relax.negative"]))
    assert [call.op.name for call in graph.calls(mod)] == ["relax.call_tir"] * 5 + [
        "relax.negative"
    ]


def test_branches_are_lowered_too(graph):
    x = relax.Var("x", relax.TensorStructInfo([2]))
    flag = relax.Var("flag", relax.TensorStructInfo([], "bool"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, flag]):
        builder.emit_func_output(relax.If(flag, op.exp(x), op.tanh(x)))
    assert graph.kernels(LegalizeOps()(builder.finalize())).keys() == {"exp", "tanh"}
