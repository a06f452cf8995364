"""Vectors of any width reach memory densely, with strides, by index and under masks."""

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [("float32", 3), ("bool", 8), ("uint8", 67), ("bfloat16", 5), ("float16", 16), ("int64", 2)],
)
def test_each_way_of_addressing_under_a_mask(dtype, lanes):
    @T.prim_func
    def move(
        A: T.Buffer(2 * lanes, dtype),
        order: T.Buffer(lanes, "int32"),
        B: T.Buffer((5, lanes), dtype),
        count: T.int32,
    ):
        for i in T.vectorized(lanes):
            B[0, i] = A[2 * i + 1]
            if i < count:
                B[1, i] = A[i + 1]
                B[2, i] = A[order[i]]
                B[3, order[i]] = A[i]
                B[4, lanes - 1 - i] = A[2 * i]

    run, rng = tvm.compile(move), np.random.default_rng(0)
    a = rng.integers(0, 2 if dtype == "bool" else 100, 2 * lanes).astype(dtype)
    for count in 0, lanes - 1, lanes:
        order, i = rng.permutation(lanes).astype("int32"), np.arange(count)
        order[count:] = 2**30  # a lane that is off reads and writes nothing
        b, expected = np.ones((2, 5, lanes), dtype)
        run(a, order, b, count)
        expected[0], expected[1, i], expected[2, i] = a[1::2], a[i + 1], a[order[i]]
        expected[3, order[i]], expected[4, lanes - 1 - i] = a[i], a[2 * i]
        np.testing.assert_array_equal(b, expected)


@pytest.mark.parametrize("lanes", [3, 4])
def test_a_buffer_of_vectors_is_an_array_with_one_more_axis(lanes):
    @T.prim_func
    def reverse(A: T.Buffer(5, f"float32x{lanes}"), B: T.Buffer(5, f"float32x{lanes}")):
        for i in range(5):
            B[i] = T.Shuffle([A[4 - i]], list(range(lanes))[::-1]) + T.Broadcast(1.0, lanes)

    a, b = np.random.default_rng(0).random((2, 5, lanes), "f")
    tvm.compile(reverse)(a, b)
    np.testing.assert_array_equal(b, a[::-1, ::-1] + 1)


def test_two_types_may_view_the_same_bytes():
    @T.prim_func
    def punned(A: T.Buffer(2, "float32"), B: T.Buffer(3, "uint16")):
        halves = T.decl_buffer([3], "uint16", data=A.data, elem_offset=1)
        A[1] = 1.0
        B[0:3] = halves[0:3]

    a, b = np.array([-2, 0], "f"), np.zeros(3, "uint16")
    tvm.compile(punned)(a, b)
    assert b.tolist() == [0xC000, 0, 0x3F80]


def test_a_constant_table_is_read_but_not_written():
    def lookup(writes):
        @T.prim_func
        def func(i: T.int32) -> T.int32:
            data = T.allocate_const([4, 5, 6], "int32", [3])
            table = T.Buffer([3], "int32", data=data)
            if writes:
                table[i] = 0
            return table[i]

        return tvm.compile(func)

    assert lookup(False)(2) == 6
    with pytest.raises(treadle.Error, match="table is constant"):
        lookup(True)


def test_scratch_of_any_size_and_a_failure_to_get_it():
    @T.prim_func
    def total(rows: T.int64, columns: T.int64) -> T.int64:
        data = T.allocate([rows, columns], "int64")
        scratch = T.decl_buffer([rows * columns], "int64", data=data)
        T.call_extern("handle", "memset", data, 1, T.min(rows, 100) * T.min(columns, 10**4) * 8)
        return scratch[0]

    run = tvm.compile(total)
    assert run(100, 10**4) == 0x0101010101010101
    for rows, columns in (2**30, 2**27), (2**31, 2**30), (2**32, 2**32):  # the last two wrap around
        with pytest.raises(treadle.Error, match="cannot allocate"):
            run(rows, columns)


def test_indices_past_two_to_the_31_do_not_wrap():
    @T.prim_func
    def distance(data: T.handle("int8"), i: T.int32) -> T.int64:
        A = T.decl_buffer([2**20, 2**20], "int8", data=data)
        return T.reinterpret("int64", T.address_of(A[i, 5])) - T.reinterpret("int64", data)

    assert tvm.compile(distance)(64, 2**20 - 1) == 2**40 - 2**20 + 5


def test_nested_parallel_loops_and_an_assertion_in_one():
    @T.prim_func
    def nested(A: T.Buffer((7, 9), "int32")):
        for i in T.parallel(7):
            for j in T.parallel(9):
                assert A[i, j] >= 0, "negative"
                A[i, j] += i * 9 + j

    run, a = tvm.compile(nested), np.zeros((7, 9), "int32")
    run(a)
    np.testing.assert_array_equal(a.ravel(), np.arange(63))
    a[6, 8] = -1
    with pytest.raises(treadle.Error, match="negative"):
        run(a)
