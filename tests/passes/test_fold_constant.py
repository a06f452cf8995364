import numpy as np
import pytest

from treadle import relax
from treadle.passes import FoldConstant, LegalizeOps, fold_constant
from treadle.relax import const, op


@pytest.fixture
def evaluations(monkeypatch):
    """For each module that is compiled, the shapes of the tensors that it gives."""
    shapes, evaluate = [], fold_constant.evaluate

    def record(mod, names):
        tensors = evaluate(mod, names)
        shapes.append([tensor.shape for tensor in tensors])
        return tensors

    monkeypatch.setattr(fold_constant, "evaluate", record)
    return shapes


def test_one_module_gives_only_what_is_used(graph, weights, evaluations):
    def body(x):
        weight = op.permute_dims(op.exp(weights(2, 4)) * weights(4))
        return op.matmul(x, weight) + op.sum(op.reshape(weight, [2, 4]), [1])

    assert graph(body, ["n", 4]).rewritten(FoldConstant()) == ["matmul", "add"]
    assert [sorted(shapes) for shapes in evaluations] == [[(2,), (4, 2)]]


def test_threads_share_out_the_values(graph, weights, monkeypatch):
    monkeypatch.setattr(fold_constant, "_SHARE", 1)
    monkeypatch.setattr(fold_constant.host, "usable_cores", lambda: 3)

    def body(x):
        common = op.exp(weights(6, 4))
        halves = op.split(common, 2)
        folded = [halves[1], op.sum(common, [0]), -common, halves[0], op.max(common)]
        return [x + value for value in folded]

    assert graph(body, [4]).rewritten(FoldConstant()) == ["add"] * 5


def test_permutations_of_every_size_share_a_kernel(graph, weights, monkeypatch):
    kernels, evaluate = [], fold_constant.evaluate

    def record(mod, names):
        kernels.extend(mod.global_var_map.keys() - names)
        return evaluate(mod, names)

    def body(x):
        shapes = (2, 3, 4), (1, 5, 1), (3, 0, 2), (4, 4, 4)
        return [x + op.permute_dims(weights(*shape), [2, 0, 1]) for shape in shapes]

    monkeypatch.setattr(fold_constant, "evaluate", record)
    assert graph(body, [1]).rewritten(FoldConstant()) == ["add"] * 4
    assert set(kernels) == {"permute_dims"}


def test_views_need_no_kernel_and_no_copy(graph, weights, evaluations):
    weight = weights(2, 3)
    built = graph(lambda x: x + op.expand_dims(op.flatten(weight), 0), [1, 6])
    [call] = graph.calls(built.compiled(FoldConstant()))
    assert np.shares_memory(call.args[1].data.array, weight.data.array)
    assert not evaluations


def test_nothing_to_fold_is_nothing_changed(graph, weights, evaluations):
    built = graph(lambda x: x + weights(3), [3])
    assert built.after(FoldConstant())["main"] is built.mod["main"]
    assert not evaluations


def test_a_tuple_of_constants_needs_no_kernel(graph, weights, evaluations):
    assert (
        graph(lambda x: [weights(2), op.flatten(weights(2, 2))], [1]).rewritten(FoldConstant())
        == []
    )
    assert not evaluations


def test_tuples_and_kernels(graph, weights):
    def body(x):
        halves = op.split(weights(4, 2), 2)
        return [x * halves[1], op.concat(halves, axis=1)]

    built = graph(body, [2, 2])
    assert built.rewritten(FoldConstant()) == ["multiply"]
    assert graph.steps(built.compiled(LegalizeOps(), FoldConstant())) == ["multiply"]


def test_a_small_constant_is_not_blown_up_for_a_consumer_that_fuses(graph, weights):
    def big():
        return op.exp(op.broadcast_to(op.tanh(weights(128)), [128, 128]))

    steps = graph(lambda x: x + big(), [128, 128]).rewritten(FoldConstant())
    assert steps == ["broadcast_to", "exp", "add"]
    assert graph(lambda x: op.matmul(x, big()), [2, 128]).rewritten(FoldConstant()) == ["matmul"]
    assert graph(lambda x: x + op.sum(big(), [0]), [128]).rewritten(FoldConstant()) == ["add"]


def test_symbolic_sizes_are_not_folded(graph, weights):
    built = graph(lambda x: x + op.broadcast_to(weights(1), x.struct_info.shape), ["n"])
    assert built.rewritten(FoldConstant()) == ["broadcast_to", "add"]


def test_a_folded_shape_lets_more_be_folded(graph, weights):
    weight = weights(6)

    def body(x):
        shape = op.tensor_to_shape(const([1, 2], "int64") + const(1, "int64"))
        return op.negative(op.reshape(weight, shape))

    result = graph(body, [1]).after(FoldConstant())["main"].body.body
    assert isinstance(result, relax.Constant)
    assert (result.data.array == -weight.data.array.reshape(2, 3)).all()
