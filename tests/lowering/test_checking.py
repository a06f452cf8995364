"""Checking mode finds each bad access and each read of unwritten scratch, and nothing else."""

import subprocess
import sys

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm


def checking(func, opt_level=0):
    with tvm.transform.PassContext(opt_level, config={"tir.instrument_bound_checkers": True}):
        return tvm.compile(func)


@pytest.mark.parametrize("loop", [T.serial, T.vectorized, T.parallel, T.unroll])
def test_an_index_is_checked_against_its_own_axis(loop):
    @T.prim_func
    def shifted(A: T.Buffer((3, 8), "float32"), B: T.Buffer(4, "float32"), start: T.int32):
        for j in loop(4):
            B[j] = A[1, start + j]

    run, a, b = checking(shifted), np.arange(24, dtype="f").reshape(3, 8), np.zeros(4, "f")
    run(a, b, 4)
    np.testing.assert_array_equal(b, a[1, 4:])
    for start, index in (5, 8), (-1, -1):  # both are inside the flat buffer
        with pytest.raises(treadle.Error, match=f"index {index} .* axis 1 of A, whose extent is 8"):
            run(a, b, start)


def test_a_lane_that_is_masked_off_is_not_checked():
    @T.prim_func
    def fill(a: T.handle, count: T.int32):
        n = T.int32()
        A = T.match_buffer(a, [n], "int32")
        A.vstore([T.Ramp(0, 1, 8)], T.Broadcast(1, 8), T.Ramp(0, 1, 8) < T.Broadcast(count, 8))

    run, a = checking(fill), np.zeros(5, "int32")
    run(a, 5)
    assert a.all()
    with pytest.raises(treadle.Error, match=r"index 5 .* of A, whose extent is 5"):
        run(a, 6)


@T.prim_func
def staged(A: T.Buffer(6, "float32"), written: T.int32):
    scratch = T.alloc_buffer(6, "float32")
    for i in range(written):
        scratch[i] = 1.0
    for i in range(6):
        A[i] = scratch[i]


def test_scratch_starts_as_nan_and_keeps_its_declared_bounds():
    run, a = checking(staged), np.zeros(6, "f")
    run(a, 4)
    np.testing.assert_array_equal(a, [1, 1, 1, 1, np.nan, np.nan])
    with pytest.raises(treadle.Error, match=r"index 6 .* of scratch, whose extent is 6"):
        run(a, 7)


def test_a_test_of_an_index_guards_the_load_after_it():
    @T.prim_func
    def runs(A: T.Buffer(8, "int32"), starts: T.Buffer(8, "bool")) -> T.int32:
        for i in T.vectorized(8):
            starts[i] = i == 0 or A[i - 1] != A[i]
        length = T.decl_buffer([], "int32")
        length[()] = 0
        while length[()] < 8 and A[length[()]] > 0:
            length[()] += 1
        return length[()]

    a, starts = np.array([1, 1, 2, 3, 3, 3, 4, 4], "int32"), np.zeros(8, bool)
    assert checking(runs)(a, starts) == 8
    assert np.flatnonzero(starts).tolist() == [0, 2, 3, 6]


def test_scratch_with_a_negative_extent_is_empty():
    @T.prim_func
    def unused(n: T.int32) -> T.int32:
        data = T.allocate([n - 100], "float32")
        return T.Cast("int32", T.isnullptr(data))

    assert checking(unused)(0) == 0


def test_a_default_schedule_with_ragged_tiles_passes():
    m = tvm.te.size_var("m", "int64")
    x, w = tvm.te.placeholder((m, 19)), tvm.te.placeholder((19, 37))
    run = checking(tvm.te.create_prim_func([x, w, tvm.topi.matmul(x, w)]), opt_level=2)
    rng = np.random.default_rng(0)
    for rows in 0, 1, 13:
        a, b, c = rng.random((rows, 19), "f"), rng.random((19, 37), "f"), np.empty((rows, 37), "f")
        run(a, b, c)
        np.testing.assert_allclose(c, a.astype("d") @ b, rtol=1e-5)


def test_the_option_is_known_before_the_compiler_is_imported():
    code = "import tvm; tvm.transform.PassContext(config={'tir.instrument_bound_checkers': True})"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
