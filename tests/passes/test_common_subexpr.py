from treadle import relax
from treadle.passes import DeadCodeElimination, EliminateCommonSubexpr
from treadle.relax import const, op

PASSES = EliminateCommonSubexpr(), DeadCodeElimination()


def test_whole_chains_are_shared(graph):
    built = graph(lambda x: op.exp(x + const([1.0, 2.0])) * op.exp(x + const([1.0, 2.0])), [2])
    assert built.rewritten(*PASSES) == ["add", "exp", "multiply"]


def test_weights_that_differ_in_one_element_are_not(graph, weights):
    first = weights(64, 64)
    changed = first.data.numpy()
    changed[63, 63] += 1
    built = graph(lambda x: op.matmul(x, first) - op.matmul(x, const(changed)), [2, 64])
    assert built.rewritten(*PASSES) == ["matmul", "matmul", "subtract"]


def test_attributes_and_operand_order_count(graph):
    built = graph(lambda x, y: [x - y, y - x, op.sum(x, [0]), op.sum(x, [1])], [2, 2], [2, 2])
    assert built.rewritten(*PASSES) == ["subtract", "subtract", "sum", "sum"]


def test_side_effects_stay_and_nothing_is_shared_across_them(graph):
    x = relax.Var("x", relax.TensorStructInfo([2]))
    builder = relax.BlockBuilder()
    with builder.function("main", [x], pure=False):
        results = []
        for _ in range(2):
            builder.emit(op.print(x))
            results.append(builder.emit(op.exp(x)))
        builder.emit_func_output(results)
    assert graph.steps(PASSES[0](builder.finalize())) == ["print", "exp"] * 2
