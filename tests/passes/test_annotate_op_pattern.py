import pytest

from treadle.passes import AnnotateTIROpPattern, LegalizeOps
from treadle.passes.annotate_op_pattern import kernel_kind
from treadle.relax import const, op
from treadle.relax.op.definition import OpPatternKind as Kind

CASES = [
    (Kind.ELEMWISE, op.exp, [["n", 4]]),
    (Kind.ELEMWISE, op.add, [["n", 4], [4]]),
    (Kind.BROADCAST, op.add, [["n", 1], [4]]),
    (Kind.INJECTIVE, op.permute_dims, [[4, 4]]),
    (Kind.INJECTIVE, lambda x: op.reshape(x, [2, 2]), [["n"]]),
    (Kind.INJECTIVE, lambda x: op.take(x, const([0, 1]), axis=0), [[4, 4]]),
    (Kind.COMM_REDUCE, lambda x: op.sum(x, [1], keepdims=True), [["n", 4]]),
    (Kind.OUT_ELEMWISE_FUSABLE, op.matmul, [[1, 4], [4, 4]]),
    (Kind.OUT_ELEMWISE_FUSABLE, op.matmul, [[2, "n"], ["m", 4]]),
    (Kind.OUT_ELEMWISE_FUSABLE, op.nn.softmax, [[4, 4]]),
    (Kind.OUT_ELEMWISE_FUSABLE, lambda x: op.nn.max_pool2d(x, (2, 2)), [[1, 1, 4, 4]]),
]


@pytest.mark.parametrize(("kind", "body", "shapes"), CASES)
def test_kinds(graph, kind, body, shapes):
    [kernel] = graph.kernels(
        graph(body, *shapes).after(LegalizeOps(), AnnotateTIROpPattern())
    ).values()
    assert kernel.attrs["op_pattern"] == kind


def test_a_scheduled_kernel_is_opaque(graph):
    kernel = graph(op.exp, [4]).after(LegalizeOps())["exp"]
    assert kernel_kind(kernel.with_attr("tir.is_scheduled", True)) == Kind.OPAQUE
