"""Axis separators survive flattening as physical dimensions, and change no result on a CPU."""

import numpy as np
import pytest
from tvm.script import tir as T

import tvm
from treadle.ir.traversal import find
from tvm import tir

SEPARATOR = tir.IndexMap.AXIS_SEPARATOR
X = np.random.default_rng(0).random((6, 10), "float32")


@T.prim_func
def staged(A: T.Buffer((6, 10), "float32"), C: T.Buffer((6, 10), "float32")):
    B = T.alloc_buffer((6, 10), "float32")
    for i, j in T.grid(6, 10):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj] * 2.0
    for i, j in T.grid(6, 10):
        with T.block("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = B[5 - vi, vj] + 1.0


@T.prim_func
def viewed(A: T.Buffer((6, 10), "float32"), C: T.Buffer((6, 10), "float32")):
    B = T.alloc_buffer((6, 10), "float32")
    for i, j in T.grid(6, 10):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj] * 2.0
    for i, j in T.grid(3, 2):
        with T.block("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            tile = T.match_buffer(B[4 - vi * 2 : 6 - vi * 2, vj * 5 : vj * 5 + 5], (2, 5))
            for y, x in T.grid(2, 5):
                C[vi * 2 + y, vj * 5 + x] = tile[1 - y, x] + 1.0


def run(mod, *inputs, shape=X.shape):
    """The result, which is the same in checking mode and after flattening by hand."""
    results = []
    for program, checking in (mod, False), (mod, True), (flattened(mod), False):
        results.append(np.full(shape, np.nan, "float32"))
        with tvm.transform.PassContext(config={"tir.instrument_bound_checkers": checking}):
            tvm.compile(program)(*inputs, results[-1])
        np.testing.assert_array_equal(results[-1], results[0])
    return results[0]


def flattened(mod):
    return tir.transform.FlattenBuffer()(tir.transform.LowerOpaqueBlock()(mod))


def physical_shape(mod, name):
    accesses = find((tir.BufferLoad, tir.BufferStore), flattened(mod)["main"].body)
    [buffer] = {access.buffer for access in accesses if access.buffer.name == name}
    return [int(extent) for extent in buffer.shape]


@pytest.mark.parametrize("func", [staged, viewed])
@pytest.mark.parametrize(("block", "name"), [("B", "A"), ("B", "B"), ("C", "C")])
def test_a_separator_keeps_two_dimensions(func, block, name):
    sch = tir.Schedule(func)
    assert physical_shape(sch.mod, name) == [60]
    sch.set_axis_separator(block, name, [1])
    assert physical_shape(sch.mod, name) == [6, 10]
    np.testing.assert_array_equal(run(sch.mod, X), X[::-1] * 2 + 1)


def test_a_tiled_and_padded_scratch_buffer():
    sch = tir.Schedule(staged)
    sch.transform_layout("B", "B", lambda i, j: [j // 4, SEPARATOR, i, j % 4], pad_value=0.0)
    sch.vectorize(sch.get_loops("C")[-1])
    assert physical_shape(sch.mod, "B") == [3, 24]
    np.testing.assert_array_equal(run(sch.mod, X), X[::-1] * 2 + 1)


def test_parameters_in_another_layout():
    sch = tir.Schedule(staged)
    sch.transform_layout("B", "A", lambda i, j: [j // 5, i, SEPARATOR, j % 5])
    sch.transform_layout("C", "C", lambda i, j: [j, SEPARATOR, i // 2, SEPARATOR, i % 2])
    assert (physical_shape(sch.mod, "A"), physical_shape(sch.mod, "C")) == ([12, 5], [10, 3, 2])
    result = run(sch.mod, X.reshape(6, 2, 5).transpose(1, 0, 2), shape=(10, 3, 2))
    np.testing.assert_array_equal(result.reshape(10, 6).T, X[::-1] * 2 + 1)


def test_an_indirect_lookup_with_a_symbolic_extent():
    @T.prim_func
    def lookup(a: T.handle, rows: T.Buffer((2, 3), "int32"), C: T.Buffer((6, 10), "float32")):
        n = T.int32()
        A = T.match_buffer(a, (n, 10))
        for i, j in T.grid(6, 10):
            with T.block("C"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = A[rows[vi // 3, vi % 3], vj]

    sch, rows = tir.Schedule(lookup), np.array([[5, 0, 0], [3, 1, 5]], "int32")
    sch.set_axis_separator("C", "rows", [1])
    sch.transform_layout("C", "A", lambda i, j: [j // 2, i, SEPARATOR, j % 2])
    assert physical_shape(sch.mod, "rows") == [2, 3]
    result = run(sch.mod, X.reshape(6, 5, 2).transpose(1, 0, 2), rows)
    np.testing.assert_array_equal(result, X[rows.ravel()])


def test_strides_leave_gaps_in_a_separated_buffer():
    @T.prim_func
    def gapped(A: T.Buffer((6, 10), "float32"), C: T.Buffer((6, 10), "float32")):
        B = T.alloc_buffer((2, 3, 10), "float32", strides=[64, 16, 1], axis_separators=[2])
        for i, j in T.grid(6, 10):
            B[i // 3, i % 3, j] = A[i, j]
        for i, j in T.grid(6, 10):
            C[i, j] = B[1 - i // 3, 2 - i % 3, j]

    np.testing.assert_array_equal(
        run(tvm.IRModule({"main": gapped.without_attr("global_symbol")}), X), X[::-1]
    )
