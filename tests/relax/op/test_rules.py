"""Struct-info rules: what they make of symbolic and unknown shapes, and what they refuse."""

import pytest

from treadle import Error, relax, tir
from treadle.ir.serialization import load_json, save_json
from treadle.ir.structural import structural_equal
from treadle.relax import TensorStructInfo as Info
from treadle.relax import op

m, n = tir.SizeVar("m", "int64"), tir.SizeVar("n", "int64")


def x(*shape, dtype="float32"):
    return relax.Var("x", Info(shape, dtype))


def at(*shape):
    return x(*shape, dtype="int64")


def ranked(ndim):
    return relax.Var("x", Info(ndim=ndim))


def infer(call):
    return relax.BlockBuilder().normalize(call).struct_info


RESULTS = [
    (op.add(x(m, 1), x(n)), Info([m, n])),
    (op.add(x(m), x(5)), Info([5])),
    (op.add(x(m), x(n)), Info(ndim=1)),
    (op.less(ranked(3), x(n)), Info(ndim=3, dtype="bool")),
    (op.add(ranked(-1), x(2, dtype="")), Info(dtype="")),
    (op.reshape(x(m, n, 12), [0, 0, -1, 4]), Info([m, n, 3, 4])),
    (op.reshape(x(3, 0), relax.ShapeExpr([0, 5])), Info([0, 5])),
    (op.concat([x(m, 2), x(m, 2)]), Info([m * 2, 2])),
    (op.strided_slice(x(n + 3), [0], [1], [2**63 - 1]), Info([n + 2])),
    (op.strided_slice(x(512), [0], [0], [n]), Info([tir.op.minimum(n, 512)])),
    (op.arange(n), Info([n], "int64")),
    (op.arange(3, 1), Info([0], "int64")),
    (op.einsum([x(m, 1), x(n, 4)], "ab,cb->ca"), Info([n, m])),
    (op.einsum([x(m), x(n)], "a,a->a"), Info(ndim=1)),
    (op.index_tensor(ranked(3), [x(m, 1, dtype="int8"), x(n, dtype="int8")]), Info(ndim=3)),
    (op.stack([x(m), ranked(1)], -1), Info(ndim=2)),
    (op.tile(x(m), [2, 3]), Info([2, m * 3])),
    (op.cumsum(x(m, n), dtype="int8", exclusive=None), Info([m * n], "int8")),
    (op.unique(x(2, 3), relax.PrimValue(0), axis=1), Info(ndim=2)),
    (op.layout_transform(x(n), lambda i: (i // 4, i % 4)), Info([(n + 3) // 4, 4])),
    (op.matmul(ranked(1), ranked(4)), Info(ndim=3)),
    (op.sum(ranked(2), keepdims=True), Info([1, 1])),
    (op.nn.conv2d(x(1, 3, n, 8), x(4, 3, 3, 3), padding=1), Info([1, 4, n, 8])),
    (
        op.nn.max_pool2d(x(1, 2, 4, 4, 8), 2, layout="NCHW8c", out_layout="NHWC"),
        Info([1, 3, 3, 16]),
    ),
]


@pytest.mark.parametrize(("call", "expected"), RESULTS, ids=range(len(RESULTS)))
def test_result(call, expected):
    assert infer(call) == expected
    assert structural_equal(call, load_json(save_json(call)), map_free_vars=True)


REFUSALS = {
    r"add: the shapes \(2, 3\) and \(4\) do not": lambda: op.add(x(2, 3), x(4)),
    "`x1` is float32, `x2` is int8": lambda: op.add(x(2), x(2, dtype="int8")),
    "exp: `x` must hold floats, not int8": lambda: op.exp(x(2, dtype="int8")),
    "missing a required argument: 'x2'": lambda: op.add(x(2)),
    "matmul: .* are 3 and 4": lambda: op.matmul(x(2, 3), x(4, 5)),
    r"matmul: .* are n and n \+ ": lambda: op.matmul(x(2, n), x(n + 1, 5)),
    "reshape: .* are 6 and 4": lambda: op.reshape(x(2, 3), [4, -1]),
    "reshape: .* needs the shape": lambda: op.reshape(ranked(2), [-1]),
    r"given x1: R.Tensor\(\(2, 3\).* x2: R.Tensor\(\(4, 5\)": lambda: op.matmul(x(2, 3), x(4, 5)),
    r"given x: .* axis=\[7\]": lambda: op.sum(x(2, 3), 7),
    "eye: `dtype` must name a dtype": lambda: op.eye(2, dtype=""),
    "`output_grad` must hold floats": lambda: op.grad.avg_pool2d_backward(at(1), x(1, 1, 1, 1)),
    "rank 2 has no axis -3": lambda: op.sum(x(2, 3), -3),
    "not distinct": lambda: op.permute_dims(x(2, 3), [1, -1]),
    r"`tensors\[1\]` must have the extent 3, not 4": lambda: op.concat([x(2, 3), x(2, 4)]),
    "stride of a slice cannot be 0": lambda: op.strided_slice(x(4), [0], [0], [4], [0]),
    "from 0 to 5 must lie within": lambda: op.strided_slice(x(4), [0], [0], [5], None, True),
    "`indices` must hold integers": lambda: op.take(x(4), x(2)),
    "gather_elements: .* extent of 5, but `data` only of 3": lambda: op.gather_elements(
        x(2, 3), at(2, 5)
    ),
    "gather_nd: .* at most 2, not 3": lambda: op.gather_nd(x(2, 3), at(4, 3)),
    "scatter_nd: .* `updates` must have the extent 3, not 2": lambda: op.scatter_nd(
        x(2, 3), at(4, 1), x(4, 2)
    ),
    "index_put: an extent of 5 does not broadcast to 3": lambda: op.index_put(
        x(2, 3), [at(4)], x(5)
    ),
    "index_tensor: .* from 1 to 1 tensors, not 2": lambda: op.index_tensor(x(2), [at(1), at(1)]),
    "einsum: 'ij,jk' takes 2 operands, not 1": lambda: op.einsum([x(2, 3)], "ij,jk"),
    "einsum: .* 3 and 4 differ": lambda: op.einsum([x(2, 3), x(4)], "ij,j"),
    "einsum: the extents of 'i' .* 2 and 3": lambda: op.einsum([x(2, 3)], "ii"),
    "einsum: .* distinct axes of the operands": lambda: op.einsum([x(2)], "i->j"),
    "einsum: .* 'i1' is not letters": lambda: op.einsum([x(2, 3)], "i1"),
    "collapse_sum_to: an extent of 2 does not broadcast to 3": lambda: op.collapse_sum_to(
        x(2, 3), [2]
    ),
    "collapse_sum_like: .* whether m collapses to n": lambda: op.collapse_sum_like(x(m), x(n)),
    "scatter_nd: `reduction` is one of .* 'sum'": lambda: op.scatter_nd(x(2), at(1), x(), "sum"),
    "tile: `repeats` must lie in": lambda: op.tile(x(2), -1),
    "topk: `ret_type` is one of": lambda: op.topk(x(2), ret_type="all"),
    "meshgrid: `indexing` is one of .* not 'yx'": lambda: op.meshgrid([x(2)], "yx"),
    "eye: `m` cannot be negative, but is -1": lambda: op.eye(2, -1),
    "slice: .* `end` must have the extent 2, not 1": lambda: op.dynamic_strided_slice(
        x(2, 3), at(2), at(1), at(2)
    ),
    "conv2d: the channels .* are 3 and 4": lambda: op.nn.conv2d(x(1, 3, 8, 8), x(4, 4, 1, 1)),
    "a window of 9 does not fit an axis of 8": lambda: op.nn.max_pool2d(x(1, 3, 8, 8), 9),
    "`strides` takes one size": lambda: op.nn.avg_pool2d(x(1, 3, 8, 8), strides=0),
    "'NCHH' is not a layout": lambda: op.nn.max_pool2d(x(1, 3, 8, 8), layout="NCHH"),
    "`gamma` must have the extent 3, not 2": lambda: op.nn.layer_norm(x(2, 3), x(2), x(3), -1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(Error, match=message):
        infer(REFUSALS[message]())
