"""Sizes and indices that only the run can tell: right when they fit, and an error when not."""

import numpy as np
import pytest

import treadle
import tvm
from treadle import relax, tir
from treadle.relax import TensorStructInfo as Info
from treadle.relax import op

m, n = tir.SizeVar("m", "int64"), tir.SizeVar("n", "int64")


def compiled(build, *shapes):
    """A shape may be only a rank."""
    infos = [Info(ndim=shape) if isinstance(shape, int) else Info(shape) for shape in shapes]
    params = [relax.Var("x", info) for info in infos]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(build(*params))
    return treadle.compile(builder.get(), cache=False)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def pick(x, at):
    return op.take(x, op.astype(at, "int64"))


ROWS = {
    "matmul": (
        op.matmul,
        np.matmul,
        [(2, m), (n, 3)],
        [(2, 4), (4, 3)],
        [(2, 4), (5, 3)],
        "4 and 5",
    ),
    "repeated": (op.add, np.add, [(m,), (3,)], [(1,), (3,)], [(2,), (3,)], "2 does not broadcast"),
    "either": (op.add, np.add, [(m,), (n,)], [(1,), (3,)], [(2,), (3,)], "3 does not broadcast"),
    "concat": (
        lambda *x: op.concat(x),
        lambda *x: np.vstack(x),
        [(1, m), (1, n)],
        [(1, 2), (1, 2)],
        [(1, 2), (1, 3)],
        "2, not 3",
    ),
    "reshape": (
        lambda x: op.reshape(x, [2, -1]),
        lambda x: x.reshape(2, -1),
        [(m,)],
        [(6,)],
        [(7,)],
        "7 and 6",
    ),
    "squeeze": (
        lambda x: op.squeeze(x, 0),
        lambda x: x[0],
        [(m, 2)],
        [(1, 2)],
        [(3, 2)],
        "1, not 3",
    ),
    "slice": (
        lambda x: op.strided_slice(x, [0], [1], [4], None, True),
        lambda x: x[1:4],
        [(m,)],
        [(4,)],
        [(3,)],
        "from 1 to 4",
    ),
    "take": (pick, lambda x, at: x[: len(at)], [(m,), (n,)], [(4,), (4,)], [(4,), (5,)], "4"),
    "argmax": (op.argmax, np.argmax, [(m,)], [(3,)], [(0,)], "needs an element"),
    "topk": (
        lambda x: op.topk(x, 3, ret_type="values"),
        lambda x: x[:-4:-1],
        [(m,)],
        [(5,)],
        [(2,)],
        "3 of 2",
    ),
    "median": (op.median, np.median, [(m,)], [(3,)], [(0,)], "needs an element"),
    "positions": (
        lambda x: op.argsort(x, dtype="int8"),
        np.argsort,
        [(m,)],
        [(128,)],
        [(129,)],
        "int8 cannot hold the position 128",
    ),
    "stack": (
        lambda *x: op.stack(x),
        lambda *x: np.stack(x),
        [1, 1],
        [(2,), (2,)],
        [(2,), (3,)],
        "2, not 3",
    ),
    "ranks": (
        lambda a, b: op.matmul(op.exp(a), b) + a,
        lambda a, b: np.exp(a) @ b + a,
        [2, 2],
        [(2, 1), (1, 1)],
        [(2, 3), (2, 3)],
        "3 and 2",
    ),
    "einsum": (
        lambda *x: op.einsum(x, "i,i"),
        np.dot,
        [(m,), (n,)],
        [(3,), (3,)],
        [(2,), (3,)],
        "does not broadcast",
    ),
    "slice_scatter": (
        lambda x, new: op.slice_scatter(x, new, 1, 99, 1),
        lambda x, new: np.r_[x[0], new],
        [(m,), (n,)],
        [(4,), (3,)],
        [(4,), (2,)],
        "3, not 2",
    ),
    "collapsed": (
        op.collapse_sum_like,
        lambda x, _: x.sum(1, keepdims=True),
        [(2, 3), (2, n)],
        [(2, 3), (2, 1)],
        [(2, 3), (2, 2)],
        "2 does not broadcast to 3",
    ),
    "not-collapsed": (
        op.collapse_sum_like,
        lambda x, _: x.sum(0),
        [(2, 3), (n,)],
        [(2, 3), (3,)],
        [(2, 3), (4,)],
        "4 does not broadcast to 3",
    ),
    "window": (
        lambda x: op.nn.max_pool1d(x, 4),
        lambda x: x[..., 3:],
        [(1, 1, m)],
        [(1, 1, 5)],
        [(1, 1, 1)],
        "-2",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_sizes_are_checked(name):
    build, reference, declared, fitting, unfitting, message = ROWS[name]
    model = compiled(build, *declared)
    with pytest.raises(treadle.Error, match=message):
        model(*(ramp(*shape) for shape in unfitting))
    operands = [ramp(*shape) for shape in fitting]
    np.testing.assert_allclose(model(*operands), reference(*operands), rtol=1e-6)


def test_an_empty_batch_reshapes():
    model = compiled(lambda x: op.reshape(x, [m, -1, 4]), (m, n, 8))
    assert model(ramp(0, 3, 8)).shape == (0, 6, 4)


def test_an_index_map_may_name_a_size():
    model = compiled(lambda x: op.layout_transform(x, lambda i, j: (j * m + i,)), (m, n))
    np.testing.assert_array_equal(model(ramp(2, 3)), ramp(2, 3).T.ravel())


INDEXED = {
    "gather_elements": op.gather_elements,
    "gather_nd": lambda x, at: op.gather_nd(x, op.expand_dims(at, 1)),
    "index_tensor": lambda x, at: op.index_tensor(x, [at]),
    "scatter_elements": lambda x, at: op.scatter_elements(x, at, x),
    "scatter_nd": lambda x, at: op.scatter_nd(x, op.expand_dims(at, 1), x),
    "index_put": lambda x, at: op.index_put(x, [at], x),
}


@pytest.mark.parametrize("name", INDEXED)
def test_indices_are_checked(name):
    model = compiled(lambda x, at: INDEXED[name](x, op.astype(at, "int64")), (n,), (n,))
    for outside in [3, -4, 2**40]:
        with pytest.raises(treadle.Error, match=f"between -3 and 2, but is {outside}"):
            model(ramp(3), np.float32([0, outside, 1]))
    np.testing.assert_array_equal(model(ramp(3), np.float32([2, 1, -3])), [2, 1, 0])


def test_a_stride_from_data_cannot_be_zero():
    def build(x, *bounds):
        return op.dynamic_strided_slice(x, *(op.astype(bound, "int64") for bound in bounds))

    model = compiled(build, (n,), (1,), (1,), (1,))
    with pytest.raises(treadle.Error, match="stride of a slice cannot be 0"):
        model(ramp(5), *np.float32([[0], [5], [0]]))


def test_a_size_named_in_one_branch_is_named_again_in_the_other():
    x, flag = relax.Var("x", Info(ndim=1)), relax.Var("flag", Info([], "bool"))
    choice = relax.If(flag, op.unique(op.negative(x)), op.cumsum(x))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, flag]):
        builder.emit_func_output((op.abs(builder.emit(choice)), op.flip(x, 0)))
    model, given = treadle.compile(builder.get(), cache=False), np.float32([2, 1, 2])
    for taken, expected in [(True, [2, 1]), (False, [2, 3, 5])]:
        results = model(given, np.array(taken))
        assert [result.tolist() for result in results] == [expected, [2, 1, 2]]


def test_bounds_may_be_scalar_parameters():
    x, start = relax.Var("x", Info([5])), relax.Var("start", relax.PrimStructInfo("int64"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, start]):
        builder.emit_func_output((op.strided_slice(x, [0], [start], [5]), op.arange(start, 1)))
    machine = tvm.relax.VirtualMachine(tvm.compile(builder.get()), tvm.cpu())
    sliced, counted = machine["main"](ramp(5), -2)
    assert (sliced.numpy().tolist(), counted.numpy().tolist()) == ([3, 4], [-2, -1, 0])
